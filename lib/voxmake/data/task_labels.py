"""Tokenizes a multitask manifest, and finds the utterances that do not fit the model's window."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from voxmake.config.model import PREFIX_FRAMES, Framing
from voxmake.data.labels import LABELS_TYPE, count_min_ctc_frames
from voxmake.data.manifest import ROW_CHUNK_SIZE, Rejection
from voxmake.text.symbols import format_symbol
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer

# This fraction of a window may be truncated from an utterance's end, as for OWSM's, whose times are rounded.
MAX_TRUNCATED_FRACTION = 1 / 60


def add_task_labels(manifest: pa.Table, tokenizer: Tokenizer) -> pa.Table:
    """Replace the columns `transcript` and `prompt` with `transcript_labels` and `prompt_labels`.

    The language and task tokens are prepended to `labels`, and to `transcript_labels` unless it is empty.
    """
    columns: dict[str, list[pa.Array]] = {"labels": [], "transcript_labels": [], "prompt_labels": []}
    symbols = tokenizer.symbols
    for chunk in manifest.to_batches(ROW_CHUNK_SIZE):
        prefixes = [
            [symbols.get(format_symbol(language), UNKNOWN_ID), symbols.get(format_symbol(task), UNKNOWN_ID)]
            for language, task in zip(chunk["lang"].to_pylist(), chunk["task"].to_pylist(), strict=True)
        ]
        targets = chunk["labels"].to_pylist()
        transcripts = tokenizer.encode(chunk["transcript"].to_pylist())
        labels_by_column = {
            "labels": [prefix + labels for prefix, labels in zip(prefixes, targets, strict=True)],
            "transcript_labels": [
                prefix + labels if labels else []
                for prefix, labels in zip(prefixes, transcripts, strict=True)
            ],
            "prompt_labels": tokenizer.encode(chunk["prompt"].to_pylist()),
        }
        for name, label_lists in labels_by_column.items():
            columns[name].append(pa.array(label_lists, LABELS_TYPE))
    manifest = manifest.drop_columns(["labels", "transcript", "prompt"])
    for name, arrays in columns.items():
        manifest = manifest.append_column(name, pa.chunked_array(arrays, LABELS_TYPE))
    return manifest


def find_symbols_in_text(manifest: pa.Table, tokenizer: Tokenizer) -> list[Rejection]:
    """Find the rows whose text contains a special symbol. Call it before `add_task_labels`."""
    symbol_ids = pa.array(tokenizer.symbols.values(), pa.int32())
    rejections = []
    for chunk in manifest.to_batches(ROW_CHUNK_SIZE):
        is_symbol = pc.is_in(pc.list_flatten(chunk["labels"]), symbol_ids)
        for row in chunk.take(pc.list_parent_indices(chunk["labels"]).filter(is_symbol).unique()).to_pylist():
            symbol = next(
                token for token in tokenizer.encode_as_pieces(row["text"]) if token in tokenizer.symbols
            )
            reason = f"its text contains the special symbol {symbol}"
            rejections.append(Rejection(row["id"], row["where"], reason, "Remove the symbol."))
    return rejections


def find_too_long_for_window(
    manifest: pa.Table, framing: Framing, window_samples: int, min_speed: float
) -> list[Rejection]:
    """Find the rows whose labels, or whose audio at `min_speed`, exceed one window."""
    available = PREFIX_FRAMES + framing.count_encoder_frames(window_samples)
    rejections = []
    for chunk in manifest.to_batches(ROW_CHUNK_SIZE):
        window_counts = chunk["samples"].to_numpy() / min_speed / window_samples
        required = np.maximum(
            count_min_ctc_frames(chunk["labels"]), count_min_ctc_frames(chunk["transcript_labels"])
        )
        for row in np.flatnonzero((window_counts > 1 + MAX_TRUNCATED_FRACTION) | (required > available)):
            if required[row] > available:
                reason = f"its labels need {required[row]} frames, and a window gives {available}"
                hint = "Use larger tokens."
            else:
                reason = f"at speed {min_speed:g} its duration is {window_counts[row]:.2f} windows"
                hint = "Split it, or lengthen the window."
            rejections.append(Rejection(chunk["id"][row].as_py(), chunk["where"][row].as_py(), reason, hint))
    return rejections
