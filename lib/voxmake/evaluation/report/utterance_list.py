"""Encodes every utterance's alignment, and the audio of those with most errors, for templates/list.js."""

import base64
import gzip
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from voxmake.data.shards import AUDIO_FILE, read_byte_ranges
from voxmake.evaluation.report.breakdown import read_alignments

# With base64's overhead of one third, these keep a page under 20 MB.
MAX_TEXT_BYTES = 10_000_000
MAX_AUDIO_BYTES = 4_000_000
MAX_AUDIO_COUNT = 50


class UtteranceList(NamedTuple):
    encoded_rows: str  # base64 of gzipped JSON, in descending order of errors
    encoded_audio: dict[int, str]  # base64 of FLAC, by row index
    included_count: int
    total_count: int

    @classmethod
    def from_tables(
        cls, tables: Mapping[str, pd.DataFrame], shard_directories: Mapping[str, Sequence[Path]]
    ) -> Self:
        """Encode per-utterance score tables. Both arguments are keyed by test set."""
        if not tables:
            return cls("", {}, 0, 0)
        table = pd.concat(scores.assign(test_set=test_set) for test_set, scores in tables.items())
        table = table.sort_values(["word_errors", "words"], ascending=[False, True], ignore_index=True)
        rows = _build_rows(table)
        compressed = _compress_rows(rows)
        while len(compressed) > MAX_TEXT_BYTES:
            del rows[int(0.95 * len(rows) * MAX_TEXT_BYTES / len(compressed)) :]
            compressed = _compress_rows(rows)
        return cls(_encode_base64(compressed), _encode_audio(table, shard_directories), len(rows), len(table))


def _build_rows(table: pd.DataFrame) -> list[tuple[object, ...]]:
    """Return the FIELDS of list.js. The script restores a hypothesis's correct words from the reference."""
    column_names = ("test_set", "id", "speaker", "seconds", "word_errors", "words", "is_unspaced")
    records = zip(*(table[name].tolist() for name in column_names), strict=True)
    rows: list[tuple[object, ...]] = []
    for record, alignment in zip(records, read_alignments(table), strict=True):
        *labels, seconds, error_count, word_count, is_unspaced = record
        incorrect_words = " ".join(word for _, word, step in alignment.get_columns() if step in "SI")
        texts = alignment.steps, " ".join(alignment.reference), incorrect_words
        rows.append((*labels, round(seconds, 1), error_count, word_count, int(is_unspaced), *texts))
    return rows


def _compress_rows(rows: list[tuple[object, ...]]) -> bytes:
    """Serialize in column-major order, which compresses better."""
    text = json.dumps(list(zip(*rows, strict=True)), ensure_ascii=False, separators=(",", ":"))
    return gzip.compress(text.encode(), 5, mtime=0)


def _encode_audio(table: pd.DataFrame, shard_directories: Mapping[str, Sequence[Path]]) -> dict[int, str]:
    encoded_audio = {}
    remaining_bytes = MAX_AUDIO_BYTES
    candidates = table[(table["word_errors"] > 0) & (table["samples"] > 0)]
    for row in candidates[:MAX_AUDIO_COUNT].itertuples():
        shard_directory = shard_directories[row.test_set][row.shard]
        # The shard may have been deleted to free disk space.
        if row.size <= remaining_bytes and (shard_directory / AUDIO_FILE).exists():
            (flac,) = read_byte_ranges(shard_directory, [(row.offset, row.size)])
            encoded_audio[row.Index] = _encode_base64(flac)
            remaining_bytes -= row.size
    return encoded_audio


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
