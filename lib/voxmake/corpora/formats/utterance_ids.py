"""Generates ids for rows that have none."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from voxmake.corpora.formats.row import InputRow, normalize_unicode
from voxmake.utils.errors import make_printable


class SegmentKey(NamedTuple):
    """Rows with equal keys have the same audio."""

    path: str
    start: float
    end: float | None
    channels: tuple[int, ...]  # empty for all
    embedded_row: int | None


def assign_missing_ids(read_rows: Callable[[], Iterator[InputRow]]) -> Iterator[InputRow]:
    """Name each row that has no id after its audio file's stem, or after its path if the stem is not unique.

    `read_rows` is called a second time to find collisions, which takes less memory than keeping the rows.
    """
    qualified_ids = None
    for row in read_rows():
        if row.audio and not row.id:
            if qualified_ids is None:
                qualified_ids = _resolve_collisions(read_rows())
            qualified_id = qualified_ids.get(_get_segment_key(row)) if qualified_ids else None
            row = row._replace(id=qualified_id or _format_short_id(row))
        yield row


def normalize_id(utterance_id: str) -> str:
    """Replace white space, which ends an id in Kaldi's files and therefore in hyp.txt and ref.txt."""
    return make_printable("_".join(normalize_unicode(utterance_id).split()))


def _format_short_id(row: InputRow) -> str:
    assert row.audio
    stem = row.audio.stem
    if row.embedded:
        stem = PurePath(row.embedded_name).stem or f"{stem}-{row.embedded.row_index + 1}"
    return stem if row.is_whole_recording else f"{stem}-{round(1000 * row.start):08d}"


def _get_segment_key(row: InputRow) -> SegmentKey:
    channels = (
        () if row.channel is None else (row.channel, *(item.channel or 0 for item in row.other_channels))
    )
    embedded_row = row.embedded.row_index if row.embedded else None
    return SegmentKey(str(row.audio), row.start, row.end, channels, embedded_row)


def _resolve_collisions(rows: Iterable[InputRow]) -> dict[SegmentKey, str]:
    """Return ids for distinct segments whose short ids collide: their paths below the common directory."""
    # A key of None stands for a row with an explicit id. The inner dictionaries are ordered sets.
    owners: dict[str, SegmentKey | None] = {}
    collisions: dict[str, dict[SegmentKey | None, None]] = {}
    for row in rows:
        if row.id or row.audio:
            short_id = normalize_id(row.id or _format_short_id(row))
            key = None if row.id else _get_segment_key(row)
            owner = owners.setdefault(short_id, key)
            if owner != key:
                collisions.setdefault(short_id, {owner: None})[key] = None
    qualified_ids: dict[SegmentKey, str] = {}
    for keys in collisions.values():
        paths = {key: os.path.abspath(key.path) for key in keys if key}  # noqa: PTH100
        common_directory = os.path.commonpath([os.path.split(path)[0] for path in paths.values()])
        for number, (key, path) in enumerate(paths.items(), start=1):
            qualified_id = os.path.relpath(path, common_directory)
            if key.embedded_row is not None:
                qualified_id += f"-{key.embedded_row + 1}"
            if key.start or key.end is not None:
                qualified_id += f"-{round(1000 * key.start):08d}-{round(1000 * (key.end or 0)):08d}"
            qualified_id += "".join(f"-ch{channel}" for channel in key.channels)
            while normalize_id(qualified_id) in owners:
                qualified_id += f"-{number}"
            owners[normalize_id(qualified_id)] = key
            qualified_ids[key] = qualified_id
    return qualified_ids
