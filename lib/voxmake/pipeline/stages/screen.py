"""The screen stage: chooses the segments of one part of `corpus.unlabeled` that may be labelled."""

import logging
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from voxmake.config.data import DurationSettings
from voxmake.data.fingerprint_table import locate_utterances, read_locations
from voxmake.data.leakage import find_overlapping_segments
from voxmake.data.manifest import (
    MANIFEST_FILE,
    NO_AUDIO,
    REJECTED_FILE,
    Rejection,
    TableRow,
    build_rejection_table,
    reject_duration,
)
from voxmake.data.pseudo_labels import UNLABELED_SPLIT
from voxmake.data.shards import UTTERANCES_FILE
from voxmake.pipeline.stages._corpus import log_rejections
from voxmake.utils.tables import read_table, write_table

log = logging.getLogger(__name__)

# A shorter overlap is within the silent margins of two adjacent utterances.
MIN_OVERLAP_S = 0.1


def run(
    segments: Path,
    train_manifest: Path,
    valid_manifest: Path,
    train_fingerprints: list[Path],
    valid_fingerprints: list[Path],
    test_fingerprints: list[Path],
    test_sets: list[str],
    durations: DurationSettings,
    sample_rate: int,
    output_directory: Path,
) -> None:
    """Write a manifest without text, of the segments that share no audio with a split, and reject the others.

    `test_sets` has the name of the test set of each of `test_fingerprints`. Their manifests are not read, so
    that a corrected test transcript labels nothing again.
    """
    rows = read_table(segments / UTTERANCES_FILE).rename(columns={"file": "where"})
    rejections = [Rejection(row.id, row.where, row.fault, row.fix) for row in rows.itertuples() if row.fault]
    rows = rows[rows["fault"] == ""]

    selections = [
        *(
            (path, read_locations(path).assign(split=name))
            for path, name in zip(test_fingerprints, test_sets, strict=True)
        ),
        *_select_utterances(valid_fingerprints, valid_manifest, "valid"),
        *_select_utterances(train_fingerprints, train_manifest, "train"),
    ]
    # The splits are in the order of `selections`, so a segment that is in several is reported for the first.
    for split, locations in locate_utterances(selections, segments, sample_rate).groupby("split", sort=False):
        shared = find_overlapping_segments(rows, locations, MIN_OVERLAP_S)
        rejections += (_reject_shared(row, split) for row in shared.itertuples())
        rows = rows[~rows["id"].isin(shared["id"])]
        if len(shared):
            level = logging.INFO if split == "train" else logging.WARNING
            log.log(
                level,
                "%d segments of corpus.unlabeled share audio with %s, and are left out.",
                len(shared),
                split,
            )

    is_within_limits = (rows["samples"] / sample_rate).between(durations.min_s, durations.max_s, "neither")
    rejections += (
        reject_duration(row, sample_rate, durations) for row in rows[~is_within_limits].itertuples()
    )
    manifest = rows[is_within_limits].assign(shard=0).sort_values("offset")
    write_table(manifest[["id", "where", "start", "end", *NO_AUDIO]], output_directory / MANIFEST_FILE)
    rejected = build_rejection_table(rejections)
    log_rejections(rejected, UNLABELED_SPLIT)
    write_table(rejected, output_directory / REJECTED_FILE)


def _select_utterances(
    fingerprints: list[Path], manifest: Path, split: str
) -> Iterator[tuple[Path, pd.DataFrame]]:
    """A shard also has rejected utterances, which may be labelled, and possibly those of the other split."""
    digests = read_table(manifest / MANIFEST_FILE, ["digest"])["digest"]
    for directory in fingerprints:
        locations = read_locations(directory)
        yield directory, locations[locations["digest"].isin(digests)].assign(split=split)


def _reject_shared(row: TableRow, split: str) -> Rejection:
    reason = f"from {row.start:.2f} to {row.end:.2f} s, it shares audio with {row.id_other} of {split}"
    purpose = "it has a transcript" if split == "train" else "training on it would make the scores optimistic"
    return Rejection(row.id, row.where, reason, f"None is needed: {purpose}.", is_fault=False)
