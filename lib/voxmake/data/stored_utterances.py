"""Opens the utterances of a stored table, whose audio is in shards."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from voxmake.data.arrow_dataset import ORIGINS, WEIGHT, MappedColumn
from voxmake.data.shards import ShardReader
from voxmake.data.utterances import MultitaskAnnotations, UtteranceSet
from voxmake.text.symbols import NO_LANGUAGE, NO_TEXT, format_symbol, get_language_code
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError, format_unknown_name

# The columns that `open_utterances` needs.
UTTERANCE_COLUMNS = ["id", "samples", "shard", "offset", "size"]
MAX_SAMPLING_WEIGHT = 10_000


def open_utterances(table: pa.Table, shards: list[Path]) -> UtteranceSet:
    """Return the utterances of a manifest or a table of examples, with labels if it has that column."""
    reader = ShardReader(shards, *(table[name].to_numpy() for name in ("shard", "offset", "size")))
    ids, sample_counts = MappedColumn(table["id"]), table["samples"].to_numpy().astype(np.int64, copy=False)
    if "labels" not in table.column_names:
        return UtteranceSet(ids, sample_counts, reader)
    label_counts = pc.list_value_length(table["labels"]).to_numpy()
    weights = _read_weights(table) if WEIGHT in table.column_names else None
    return UtteranceSet(
        ids, sample_counts, reader, MappedColumn(table["labels"]), label_counts, weights=weights
    )


def read_multitask_annotations(examples: pa.Table, tokenizer: Tokenizer) -> MultitaskAnnotations:
    """Utterances form a group if they have the same language and task, and all or none have a transcript."""
    language_indices, _ = _read_dictionary_column(examples, "lang")
    task_indices, task_names = _read_dictionary_column(examples, "task")
    is_transcribed = pc.list_value_length(examples["transcript_labels"]).to_numpy() > 0
    return MultitaskAnnotations(
        transcripts=MappedColumn(examples["transcript_labels"]),
        prompts=MappedColumn(examples["prompt_labels"]),
        group_ids=(language_indices * len(task_names) + task_indices) * 2 + is_transcribed,
        transcribed_fraction=float(is_transcribed.mean()),
        no_text_token=tokenizer.symbols[format_symbol(NO_TEXT)],
        no_language_token=tokenizer.symbols[format_symbol(NO_LANGUAGE)],
    )


def compute_sampling_weights(examples: pa.Table, weights: Iterable[tuple[str, float]]) -> NDArray[np.float32]:
    """Return each utterance's own weight, times the `weights` of its corpus, language and task."""
    columns = [_read_dictionary_column(examples, name) for name in ORIGINS if name in examples.column_names]
    known_names = {name for _, names in columns for name in names}
    weights_by_name = {
        name if name in known_names else get_language_code(name): weight for name, weight in weights
    }
    unknown_names = weights_by_name.keys() - known_names
    if unknown_names:
        problem = format_unknown_name("corpus, language or task", min(unknown_names), known_names)
        raise UserError(f"train.weights: {problem}")
    factors = [
        np.array([weights_by_name.get(name, 1.0) for name in names], np.float32)[indices]
        for indices, names in columns
    ]
    if WEIGHT in examples.column_names:
        factors.append(_read_weights(examples))
    return np.prod(factors, axis=0).clip(max=MAX_SAMPLING_WEIGHT)


def _read_weights(examples: pa.Table) -> NDArray[np.float32]:
    return examples[WEIGHT].to_numpy().astype(np.float32)


def _read_dictionary_column(examples: pa.Table, name: str) -> tuple[NDArray[np.int32], list[str]]:
    """Return each row's index into the column's distinct values, and those values."""
    column = examples[name].chunk(0)
    return column.indices.to_numpy(), column.dictionary.to_pylist()
