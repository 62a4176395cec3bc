"""Finds utterances in existing shards, so that editing an input manifest converts only the new audio."""

from collections.abc import Collection, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from voxmake.data.shards import ORIGINS_FILE, read_byte_ranges


def iter_cached_audio(shards_directory: Path, origins: Collection[str]) -> Iterator[tuple[str, str, bytes]]:
    """Yield the origin, sample digest and FLAC for each of `origins` that a shard has, newest first."""
    remaining = set(origins)
    for directory in sorted(shards_directory.glob("[!.]*"), key=_get_modification_time, reverse=True):
        if not remaining:
            return
        try:
            table = pq.ParquetFile(directory / ORIGINS_FILE).read(use_threads=False)
            is_requested = pc.is_in(table["origin"], pa.array(list(remaining), table["origin"].type))
            # One row for each origin, in the order of the file.
            rows = {row["origin"]: row for row in table.filter(is_requested).sort_by("offset").to_pylist()}
            flacs = read_byte_ranges(directory, ((row["offset"], row["size"]) for row in rows.values()))
            for (origin, row), flac in zip(rows.items(), flacs, strict=True):
                remaining.remove(origin)
                yield origin, row["digest"], flac
        except (OSError, pa.ArrowInvalid):
            continue  # The shard is of a built-in corpus, is corrupt, or is being deleted.


def _get_modification_time(directory: Path) -> float:
    try:
        return directory.stat().st_mtime
    except OSError:
        return 0.0
