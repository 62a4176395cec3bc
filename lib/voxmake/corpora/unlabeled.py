"""Lists the recordings that `corpus.unlabeled` names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from voxmake.audio.extensions import MEDIA_SUFFIXES
from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.detection import get_table_suffix, open_input_manifest
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import get_manifest_directory, is_glob, list_corpus_files
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.formats.splits import format_row_errors, is_split
from voxmake.corpora.formats.utterance_ids import assign_missing_ids, normalize_id
from voxmake.utils.errors import UserError, make_printable

SETTING_KEY = "corpus.unlabeled"


class UnlabeledListing(NamedTuple):
    # Each has a unique id, and a `location` that does not depend on where the data is. Invalid rows have no
    # `audio`.
    rows: list[InputRow]
    source_paths: list[Path]  # the tables and the directories whose content determines the rows

    @classmethod
    def from_paths(cls, paths: Sequence[str], options: ManifestOptions) -> Self:
        """Each path is an audio file, a directory, an input manifest, or a glob of any of those."""
        rows: list[InputRow] = []
        source_paths: set[Path] = set()
        for path in map(Path, paths):
            matches = _expand_glob(path)
            if is_glob(path):
                source_paths.update(match.parent for match in matches)
            path_rows = [row for match in matches for row in _read_rows(match, options, source_paths)]
            if not any(row.audio for row in path_rows):
                message = f"{SETTING_KEY} names {path}, which has no recordings. Correct the path."
                raise UserError(f"{message}\n{format_row_errors(path_rows, len(path_rows))}".strip())
            prefix = f"{path if path.is_dir() else get_manifest_directory(path)}/"
            rows += (
                row._replace(location=make_printable(row.location.removeprefix(prefix))) for row in path_rows
            )
        # Snakemake creates files in the working directory.
        return cls(list(_assign_unique_ids(_drop_repeated_audio(rows))), sorted(source_paths - {Path.cwd()}))


def _expand_glob(path: Path) -> list[Path]:
    """A pattern such as `*` also matches notes, so it selects tables only if it matches no audio file."""
    if not is_glob(path):
        if not path.exists():
            raise UserError(f"{SETTING_KEY} names {path}, which does not exist. Correct the path.")
        return [path]
    directory = get_manifest_directory(path)
    matches = [
        match
        for match in sorted(directory.glob(str(path.relative_to(directory))))
        if not any(part.startswith(".") for part in match.relative_to(directory).parts if part != "..")
        and not match.is_relative_to(Path.cwd() / "results")
    ]
    is_selected = _is_media_file if any(map(_is_media_file, matches)) else get_table_suffix
    return [match for match in matches if match.is_dir() or is_selected(match)]


def _read_rows(path: Path, options: ManifestOptions, source_paths: set[Path]) -> Iterator[InputRow]:
    """Adds to `source_paths`. A file in a directory needs a known suffix, and one that is named does not."""
    if is_split(path):
        manifest = open_input_manifest(path)
        source_paths.update(manifest.files)
        return manifest.read_rows(options)
    files = [path]
    if path.is_dir():
        files = list(filter(_is_media_file, list_corpus_files(path)))
        source_paths.update([path, *(file.parent for file in files)])
    return (InputRow("", str(file), file) for file in files)


def _is_media_file(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


def _drop_repeated_audio(rows: list[InputRow]) -> list[InputRow]:
    """Keep the first row of audio that several paths list, and every invalid row."""
    first_rows: dict[AudioSegment | int, InputRow] = {}
    for index, row in enumerate(rows):
        key = row.to_segment()._replace(id="", path=Path(os.path.normpath(row.audio))) if row.audio else index
        first_rows.setdefault(key, row)
    return list(first_rows.values())


def _assign_unique_ids(rows: list[InputRow]) -> Iterator[InputRow]:
    """Equal ids, as different tables may have, get a numeric suffix."""
    id_counts: dict[str, int] = {}
    for row in assign_missing_ids(lambda: iter(rows)):
        unique_id = base_id = normalize_id(row.id)
        while unique_id in id_counts:
            id_counts[base_id] += 1
            unique_id = f"{base_id}-{id_counts[base_id]}"
        id_counts[unique_id] = 1
        yield row._replace(id=unique_id)
