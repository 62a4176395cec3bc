"""Measures what another split shares with the training set, which inflates or limits its scores."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import soundfile

from voxmake.audio.convert import hash_bytes
from voxmake.data.manifest import MANIFEST_FILE, ROW_CHUNK_SIZE
from voxmake.data.shards import AUDIO_FILE, UTTERANCES_FILE, compute_recording_digest, read_byte_ranges
from voxmake.utils.tables import read_table

LOCATION_DTYPES = {"digest": str, "sample_digest": str, "recording": str, "start": float, "end": float}


class OverlapCounter:
    def __init__(self, train_manifest: pd.DataFrame) -> None:
        self._train = train_manifest
        self._train_characters = _collect_characters(train_manifest["text"])

    def count(self, manifest: pd.DataFrame, recovered_digests: Mapping[str, str]) -> dict[str, int]:
        """Return the columns of data.tsv that compare `manifest` with the training set.

        `recovered_digests` comes from `recover_sample_digests`.
        """
        speakers = manifest["speaker"].drop_duplicates()
        return {
            "shared_speakers": int(_is_in(speakers, self._train["speaker"]).sum()),
            "shared_sentences": int(_is_in(manifest["text"], self._train["text"]).sum()),
            "shared_audio": count_shared_audio(
                *(fill_sample_digests(table, recovered_digests) for table in (manifest, self._train))
            ),
            "unseen_characters": len(_collect_characters(manifest["text"]) - self._train_characters),
        }


def count_shared_audio(manifest: pd.DataFrame, other: pd.DataFrame) -> int:
    """Count the rows of `manifest` whose audio is also in the manifest `other`."""
    has_same_samples = _is_in(_get_sample_digests(manifest), _get_sample_digests(other))
    # If only one of two built-in splits has sample digests, their file digests still match.
    has_same_digest = _is_in(manifest["digest"], other["digest"])
    return int((has_same_samples | has_same_digest).sum())


def read_audio_locations(manifests: Sequence[Path], shards: Sequence[Path]) -> pd.DataFrame:
    """Return the utterances that have audio, with the columns that `find_leaked_utterances` needs.

    These are `id`, `where`, `digest`, `sample_digest`, and the `start` and `end` within `recording`. Audio
    that occurs at several locations has a row for each.
    """
    rows = pd.concat(
        read_table(directory / MANIFEST_FILE, columns=["id", "where", "digest"]) for directory in manifests
    )
    locations = pd.concat(
        read_shard_locations(shard)[list(LOCATION_DTYPES)] for shard in shards
    ).drop_duplicates()
    return rows[rows["digest"] != ""].merge(locations, on="digest")


def find_leaked_utterances(train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """Return each `test` row that a `train` row duplicates or overlaps, with `id_train` and `where_train`.

    Both tables come from `read_audio_locations`. An overlap must include the test utterance's midpoint.
    """
    suffixes = ("", "_train")
    duplicates = test.merge(train.drop_duplicates("sample_digest"), on="sample_digest", suffixes=suffixes)
    midpoints = (test["start"] + test["end"]) / 2
    overlaps = _join_overlapping(test.assign(core_start=midpoints, core_end=midpoints), train, "_train")
    return pd.concat((duplicates, overlaps)).drop_duplicates("id")


def find_overlapping_segments(segments: pd.DataFrame, others: pd.DataFrame, margin_s: float) -> pd.DataFrame:
    """Return the `segments` that a row of `others` overlaps beyond their margins, with its `id_other`.

    Both tables have `id`, and the `start` and `end` within `recording`.
    """
    cores = segments.assign(core_start=segments["start"] + margin_s, core_end=segments["end"] - margin_s)
    return _join_overlapping(cores, others, "_other")


def recover_sample_digests(shards: Sequence[Path], other_shards: Sequence[Path]) -> dict[str, str]:
    """Map file digests to sample digests, for those older shards of built-in corpora that lack the latter.

    An utterance is decoded only if the other list has an utterance of its length with a sample digest.
    """
    digests = {}
    for directories, other_directories in ((shards, other_shards), (other_shards, shards)):
        older_directories = [directory for directory in directories if _has_only_file_digests(directory)]
        if not older_directories:
            continue
        lengths = {
            length
            for directory in other_directories
            if (directory / UTTERANCES_FILE).exists() and not _has_only_file_digests(directory)
            for length in read_table(directory / UTTERANCES_FILE, ["samples"])["samples"]
        }
        for directory in older_directories:
            table = read_table(directory / UTTERANCES_FILE)
            rows = table[table["samples"].isin(lengths - {0})]
            flacs = read_byte_ranges(directory, zip(rows["offset"], rows["size"], strict=True))
            for file_digest, flac in zip(rows["digest"], flacs, strict=True):
                digests[file_digest] = hash_bytes(
                    soundfile.read(io.BytesIO(flac), dtype="int16")[0].tobytes()
                )
    return digests


def fill_sample_digests(table: pd.DataFrame, recovered_digests: Mapping[str, str]) -> pd.DataFrame:
    """Return `table` with the result of `recover_sample_digests` in its `sample_digest` column."""
    if not recovered_digests:
        return table
    return table.assign(
        sample_digest=table["digest"].map(recovered_digests).fillna(_get_sample_digests(table))
    )


def _join_overlapping(rows: pd.DataFrame, others: pd.DataFrame, suffix: str) -> pd.DataFrame:
    """Join each row to one of `others` that overlaps its `core_start` to `core_end`. Drop it if none does."""
    # Among those that start before a row's core ends, take the one that ends last.
    candidates = others[others["recording"].isin(rows["recording"])].sort_values("start")
    candidates = candidates[candidates["end"] == candidates.groupby("recording")["end"].cummax()]
    nearest = pd.merge_asof(
        rows.sort_values("core_end"),
        candidates,
        left_on="core_end",
        right_on="start",
        by="recording",
        suffixes=("", suffix),
    )
    return nearest[nearest[f"end{suffix}"] > nearest["core_start"]]


def _has_only_file_digests(shard_directory: Path) -> bool:
    """False for a shard whose audio has been deleted."""
    if not (shard_directory / AUDIO_FILE).exists():
        return False
    return "recording" not in pq.read_schema(shard_directory / UTTERANCES_FILE).names


def read_shard_locations(shard_directory: Path) -> pd.DataFrame:
    """Return the shard's table of utterances, with the columns of LOCATION_DTYPES even for an older shard."""
    table = read_table(shard_directory / UTTERANCES_FILE)
    if "recording" not in table:
        # An older shard of a built-in corpus: each utterance is an entire file, and `digest` is that file's.
        recordings = [compute_recording_digest([file_digest]) for file_digest in table["digest"]]
        table = table.assign(recording=recordings, start=0.0, end=math.inf)
    return table.assign(sample_digest=_get_sample_digests(table)).astype(LOCATION_DTYPES)


def _get_sample_digests(table: pd.DataFrame) -> pd.Series:
    """Rows from older shards have none, and get `digest`, which for a custom corpus has the same value."""
    if "sample_digest" not in table:
        return table["digest"]
    return table["sample_digest"].where(table["sample_digest"] != "", table["digest"])


def _is_in(values: pd.Series, reference: pd.Series) -> pd.Series:
    """Like `values.isin(reference)`, but without hashing the larger `reference`, and "" never matches."""
    return values.isin(reference[reference.isin(values)]) & (values != "")


def _collect_characters(texts: pd.Series) -> set[str]:
    starts = range(0, len(texts), ROW_CHUNK_SIZE)
    return {" "}.union(*(set(texts.iloc[start : start + ROW_CHUNK_SIZE].str.cat()) for start in starts))
