"""Expands the inputs of a command, which are files, directories or splits, into audio segments."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from voxmake.audio.extensions import MEDIA_SUFFIXES
from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.splits import is_split, read_split
from voxmake.utils.directory_tree import list_visible_files
from voxmake.utils.errors import UserError, make_printable


def find_segments(inputs: Sequence[str | Path | AudioSegment]) -> list[AudioSegment]:
    """Return the segments in input order. A file's id is its stem, or its path if the stem is not unique."""
    segments = [
        segment
        for item in inputs
        for segment in ([item] if isinstance(item, AudioSegment) else _expand_path(Path(item)))
    ]
    id_counts = Counter(segment.id for segment in set(segments))
    segments = [
        segment._replace(
            id=make_printable(segment.id if id_counts[segment.id] == 1 else _qualify_id(segment))
        )
        for segment in segments
    ]
    for segment_id, count in Counter(segment.id for segment in set(segments)).items():
        if count > 1:
            raise UserError(f"Several segments of one file have the id {segment_id}. Give each a unique id.")
    return segments


def _expand_path(path: Path) -> Iterator[AudioSegment]:
    if is_split(path):
        yield from read_split(path)
    elif path.is_dir():
        files = [file for file in list_visible_files(path) if file.suffix.lower() in MEDIA_SUFFIXES]
        if not files:
            raise UserError(
                f"{path} contains no audio files. Name the files explicitly if their suffix is unusual."
            )
        yield from (AudioSegment(file.stem, file) for file in files)
    else:
        yield AudioSegment(path.stem, path)


def _qualify_id(segment: AudioSegment) -> str:
    return str(segment.path) if segment.id == segment.path.stem else f"{segment.path}:{segment.id}"
