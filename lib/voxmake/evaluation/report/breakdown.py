"""A test set's word errors by speaker, by duration and by confusion pair."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from voxmake.evaluation.scoring.errors import EditAlignment, align_sequences
from voxmake.evaluation.scoring.units import remove_spaces
from voxmake.text.scripts import split_graphemes

DURATION_BIN_EDGES_S = (0, 1, 2, 4, 6, 8, 12, 16, 24, 32)
MAX_SPEAKERS = 30
MAX_CONFUSIONS = 15


class GroupScore(NamedTuple):
    name: str
    utterance_count: int
    word_count: int
    wer: float


class Breakdown(NamedTuple):
    speakers: list[GroupScore]  # those with the highest WER
    speaker_count: int
    durations: list[GroupScore]
    # ((reference word, hypothesis word), count). One word is empty for an insertion or a deletion.
    confusions: list[tuple[tuple[str, str], int]]
    is_unspaced: bool  # whether the counts and rates are of characters

    @classmethod
    def from_utterances(cls, table: pd.DataFrame) -> Self:
        """Summarize a per-utterance score table that also has a `seconds` column."""
        with_speaker = table[table["speaker"] != ""]
        speakers = sorted(_score_groups(with_speaker, with_speaker["speaker"]), key=lambda group: -group.wer)
        bin_labels = [f"{low} to {high} s" for low, high in pairwise(DURATION_BIN_EDGES_S)]
        duration_bins = pd.cut(
            table["seconds"],
            [-1, *DURATION_BIN_EDGES_S, np.inf],
            labels=["no audio", *bin_labels, f"over {DURATION_BIN_EDGES_S[-1]} s"],
        )
        confusions = Counter(
            (reference_word, hypothesis_word)
            for alignment in read_alignments(table[table["word_errors"] > 0])
            for reference_word, hypothesis_word, step in alignment.get_columns()
            if step != "C"
        )
        return cls(
            speakers=speakers[:MAX_SPEAKERS],
            speaker_count=len(speakers),
            durations=_score_groups(table, duration_bins),
            confusions=confusions.most_common(MAX_CONFUSIONS),
            is_unspaced=bool(table["is_unspaced"].all()),
        )


def read_alignments(table: pd.DataFrame) -> Iterator[EditAlignment]:
    """Yield each row's alignment as scored. Text without spaces is realigned by grapheme cluster."""
    columns = (table[name].tolist() for name in ("text", "hypothesis", "steps", "is_unspaced"))
    for reference, hypothesis, steps, is_unspaced in zip(*columns, strict=True):
        if is_unspaced:
            yield align_sequences(*(split_graphemes(remove_spaces(text)) for text in (reference, hypothesis)))
        else:
            yield EditAlignment(reference.split(), hypothesis.split(), steps)


def _score_groups(table: pd.DataFrame, keys: pd.Series) -> list[GroupScore]:
    totals = table.groupby(keys, observed=True).agg(
        utterances=("id", "size"), words=("words", "sum"), errors=("word_errors", "sum")
    )
    return [
        GroupScore(name, utterance_count, word_count, 100 * error_count / word_count)
        for name, utterance_count, word_count, error_count in totals.itertuples()
        if word_count
    ]
