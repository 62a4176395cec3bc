"""Stores the acoustic fingerprints of utterances or recordings, and finds one kind in the other."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from voxmake.audio.fingerprint import Fingerprint, get_hop_length
from voxmake.audio.fingerprint_index import FingerprintIndex
from voxmake.utils.tables import read_arrow_table, read_table, write_arrow_table

FINGERPRINTS_FILE = "fingerprints.parquet"
# They have the meanings that `UtteranceRecord` gives them.
LOCATION_TYPES = {"id": str, "digest": str, "recording": str, "start": float, "end": float}


def write_fingerprints(locations: pd.DataFrame, fingerprints: Sequence[Fingerprint], directory: Path) -> None:
    """`locations` has the columns of LOCATION_TYPES, and one row for each of `fingerprints`."""
    table = pa.Table.from_pandas(locations[list(LOCATION_TYPES)].astype(LOCATION_TYPES), preserve_index=False)
    for name in Fingerprint._fields:
        arrays = [getattr(fingerprint, name) for fingerprint in fingerprints]
        table = table.append_column(name, pa.array(arrays, pa.large_list(pa.uint32())))
    write_arrow_table(table, directory / FINGERPRINTS_FILE)


def read_locations(directory: Path) -> pd.DataFrame:
    return read_table(directory / FINGERPRINTS_FILE, list(LOCATION_TYPES))


def locate_utterances(
    selections: Sequence[tuple[Path, pd.DataFrame]], recordings_directory: Path, sample_rate: int
) -> pd.DataFrame:
    """Return where each selected utterance is: in its own recording, and in each one that has a copy of it.

    Args:
        selections: Pairs of a directory of fingerprints and some rows of its `read_locations`, with their
            index. If many utterances share a sound, only the first ones are found by it.
        recordings_directory: Has the fingerprints of the recordings that are searched.
        sample_rate: That of all the fingerprinted audio.

    Returns:
        The selected rows, followed by a row for each copy with that copy's `recording`, `start` and `end`.
    """
    utterances = pd.concat([rows for _, rows in selections], ignore_index=True)
    index = FingerprintIndex(*(list(_iter_selected(selections, name)) for name in ("codes", "anchors")))
    recordings = read_locations(recordings_directory)
    fingerprints = map(
        Fingerprint, *(_read_arrays(recordings_directory, name) for name in Fingerprint._fields)
    )
    hop_s = get_hop_length(sample_rate) / sample_rate
    copies = [
        (
            match.utterance_index,
            row.recording,
            max(row.start, row.start + match.start_hop * hop_s),
            min(row.end, row.start + match.end_hop * hop_s),
        )
        for row, fingerprint in zip(recordings.itertuples(), fingerprints, strict=True)
        for match in index.find_matches(fingerprint)
    ]
    if not copies:
        return utterances
    utterance_indices, digests, starts, ends = map(list, zip(*copies, strict=True))
    return pd.concat(
        [utterances, utterances.iloc[utterance_indices].assign(recording=digests, start=starts, end=ends)]
    )


def _iter_selected(
    selections: Sequence[tuple[Path, pd.DataFrame]], column: str
) -> Iterator[NDArray[np.uint32]]:
    for directory, rows in selections:
        arrays = _read_arrays(directory, column)
        yield from (arrays[index] for index in rows.index)


def _read_arrays(directory: Path, column: str) -> list[NDArray[np.uint32]]:
    return list(read_arrow_table(directory / FINGERPRINTS_FILE, [column])[column].to_numpy())
