"""The kinds of data that a stage reads from outside the store.

Planning hashes a stage by a snapshot's fingerprint. The job takes a snapshot again before and after it runs.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from voxmake.config.base import compute_hash
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import list_source_files
from voxmake.corpora.members import iter_directory_members, select_audio_files, select_transcript_files
from voxmake.corpora.readers import READERS
from voxmake.corpora.unlabeled import UnlabeledListing
from voxmake.models.importers.loading import list_model_files
from voxmake.pipeline.planning.audio_index import CACHE_DIRECTORY, AudioIndex, list_manifest_directories
from voxmake.pipeline.planning.stage import Source
from voxmake.utils.errors import UnreadableFileError, UserError
from voxmake.utils.file_monitor import FileMonitor, SourceChangedError
from voxmake.utils.fingerprint import compute_cached_digests


class Snapshot(NamedTuple):
    fingerprint: str  # of the content, and not of the location
    total_bytes: int
    paths: list[Path]  # the files that a job reads, and the directories that it lists


class ExternalData(BaseModel, ABC):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # Not a `Path`, whose JSON cannot represent a name that is not UTF-8.
    location: str

    @abstractmethod
    def take_snapshot(self) -> Snapshot:
        """Raises UserError if the data is missing or invalid."""


class ArchiveFile(ExternalData):
    kind: Literal["archive"] = "archive"
    cache_name: str

    def take_snapshot(self) -> Snapshot:
        paths = [Path(self.location)]
        (digest,), total_bytes = _compute_digests(paths, self.cache_name)
        return Snapshot(digest, total_bytes, paths)


class UnpackedSplit(ExternalData):
    """The audio files or the transcript files of one split, in the unpacked corpus at `location`."""

    kind: Literal["unpacked"] = "unpacked"
    content: Literal["audio", "transcripts"]
    reader: str
    language: str
    split: str
    cache_name: str

    def take_snapshot(self) -> Snapshot:
        reader, root, subset = READERS[self.reader], Path(self.location), (self.language, self.split)
        split_location = (reader.audio if self.content == "audio" else reader.transcripts)(*subset)
        members = iter_directory_members(root, split_location, reader)
        if self.content == "audio":
            paths = [member.container for _, member in select_audio_files(members, reader, *subset, root)]
        else:
            paths = [member.container for member in select_transcript_files(members, reader, *subset, root)]
        digests, total_bytes = _compute_digests(paths, self.cache_name)
        fingerprint = compute_hash([(path.name, digest) for path, digest in zip(paths, digests, strict=True)])
        directories = {
            directory
            for parent in {path.parent for path in paths}
            for directory in (parent, *parent.parents)
            if directory.is_relative_to(root)
            and any(f"/{path}/" in f"/{directory.relative_to(root)}/" for path in split_location.paths)
        }
        return Snapshot(fingerprint, total_bytes, [*paths, *sorted(directories)])


class ManifestAudio(ExternalData):
    """The audio that the input manifest at `location` lists."""

    kind: Literal["manifest_audio"] = "manifest_audio"
    options: ManifestOptions

    def take_snapshot(self) -> Snapshot:
        path = Path(self.location)
        index = AudioIndex.from_manifest(path, self.options)
        files = list(map(Path, index.files))
        # A cache keeps only the files of its last use, so each selection of rows has its own.
        selection = (
            self.options.skipped_splits + self.options.skipped_languages + self.options.unlisted_languages
        )
        cache_name = f"audio-{compute_hash(str(path), self.options.sheet, *selection)}"
        digests, total_bytes = _compute_digests(files, cache_name)
        digests_by_file = dict(zip(files, digests, strict=True))
        # `index.files` also has each command's working directory.
        files = [file for file in files if digests_by_file[file] or not os.path.isdir(file)]  # noqa: PTH112
        # A stored error names its file, so replacing one wrong path with another must change the fingerprint.
        missing_files = [os.path.relpath(file, path.parent) for file in files if not digests_by_file[file]]
        fingerprint = compute_hash(index.segments_digest, digests, missing_files)
        return Snapshot(fingerprint, total_bytes, [*files, *_list_manifest_paths(path, index)])


class ManifestText(ExternalData):
    """The transcripts and the other annotations in the input manifest at `location`."""

    kind: Literal["manifest_text"] = "manifest_text"
    options: ManifestOptions

    def take_snapshot(self) -> Snapshot:
        path = Path(self.location)
        index = AudioIndex.from_manifest(path, self.options)
        return Snapshot(index.supervisions_digest, index.manifest_bytes, _list_manifest_paths(path, index))


class UnlabeledAudio(ExternalData):
    """The recordings that `paths` name. `location` is the key of the setting that has them."""

    kind: Literal["unlabeled_audio"] = "unlabeled_audio"
    paths: tuple[str, ...]
    options: ManifestOptions

    def take_snapshot(self) -> Snapshot:
        rows, source_paths = UnlabeledListing.from_paths(self.paths, self.options)
        files_by_row = [list_source_files(row.to_segment()) if row.audio else [] for row in rows]
        files = list(dict.fromkeys(file for row_files in files_by_row for file in row_files))
        digests, total_bytes = _compute_digests(files, f"unlabeled-{compute_hash(self.paths)}")
        # A stored error names its file, so a missing file is identified by its name.
        file_ids = {file: digest or file.name for file, digest in zip(files, digests, strict=True)}
        descriptions = [
            (
                (row.id, row.location, [file_ids[file] for file in row_files]),
                (row.start, row.end, row.nominal_duration_s, row.ark_offset, row.embedded),
                (row.channel, row.command, [(other.channel, other.command) for other in row.other_channels]),
                row.error.reason if row.error and not row.audio else None,
            )
            for row, row_files in zip(rows, files_by_row, strict=True)
        ]
        return Snapshot(compute_hash(descriptions), total_bytes, [*files, *source_paths])


class LocalModel(ExternalData):
    kind: Literal["model"] = "model"

    def take_snapshot(self) -> Snapshot:
        paths = list_model_files(self.location)
        digests, total_bytes = _compute_digests(paths, f"model-{compute_hash(self.location)}")
        return Snapshot(compute_hash(digests), total_bytes, paths)


class SettingFiles(ExternalData):
    """The files `names`. `location` is the key of the setting that has them, such as lm.text."""

    kind: Literal["files"] = "files"
    names: tuple[str, ...]
    extra_values: tuple[str, ...] = ()  # They are part of the fingerprint.

    def take_snapshot(self) -> Snapshot:
        paths = [Path(name).expanduser() for name in self.names]
        digests, total_bytes = _compute_digests(paths, f"files-{compute_hash(self.names)}")
        for path, digest in zip(paths, digests, strict=True):
            if not digest:
                raise UserError(
                    f"{self.location} names {path.absolute()}, which is not a file. Correct the path."
                )
        return Snapshot(compute_hash(digests, self.extra_values), total_bytes, paths)


AnyExternalData = (
    ArchiveFile | UnpackedSplit | ManifestAudio | ManifestText | UnlabeledAudio | LocalModel | SettingFiles
)


class PlannedData(BaseModel):
    """What a job must read for its result to belong under its hash."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    data: Annotated[AnyExternalData, Field(discriminator="kind")]
    fingerprint: str

    @contextmanager
    def verify_unchanged(self) -> Iterator[None]:
        """Raise `SourceChangedError` unless the data has `fingerprint` throughout the block.

        That error replaces one from the block, which the change has probably caused.
        """
        monitor = FileMonitor(self._take_verified_snapshot().paths)
        try:
            yield
        except Exception:
            monitor.check_unchanged()
            raise
        # The monitor started after the first snapshot, so only a second one shows what the block has read.
        try:
            self._take_verified_snapshot()
        finally:
            monitor.check_unchanged()

    def _take_verified_snapshot(self) -> Snapshot:
        subject = f"The data of {self.data.location} has changed since this run was planned"
        try:
            snapshot = self.data.take_snapshot()
        except (SourceChangedError, UnreadableFileError):
            raise
        except (UserError, FileNotFoundError) as error:
            raise SourceChangedError(f"{subject} ({str(error).rstrip('.')})") from None
        if snapshot.fingerprint != self.fingerprint:
            raise SourceChangedError(f"{subject} ({FileMonitor(snapshot.paths).describe_latest_change()})")
        return snapshot


def create_external_source(data: AnyExternalData) -> Source:
    """Return a source with the present fingerprint of `data`, which each job that reads it verifies."""
    fingerprint, total_bytes, _ = data.take_snapshot()
    planned_data = PlannedData(data=data, fingerprint=fingerprint)
    return Source(data.location, fingerprint, total_bytes=total_bytes, planned_data=planned_data)


def create_files_source(key: str, names: Sequence[str], *extra_values: str) -> Source:
    """Identify the files that the setting `key` names by their content and by `extra_values`."""
    source = create_external_source(SettingFiles(location=key, names=tuple(names), extra_values=extra_values))
    return replace(source, location="", files=tuple(str(Path(name).expanduser()) for name in names))


def _compute_digests(paths: list[Path], cache_name: str) -> tuple[list[str], int]:
    return compute_cached_digests(paths, CACHE_DIRECTORY / f"{cache_name}.json")


def _list_manifest_paths(path: Path, index: AudioIndex) -> list[Path]:
    return [*index.manifest_files, *list_manifest_directories(path, index.manifest_files)]
