"""A cached index of the audio that an input manifest lists. Each version of the manifest is parsed once."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, Self

from voxmake.audio.segment import AudioSegment, ChannelSource, EmbeddedAudio
from voxmake.config.base import compute_hash
from voxmake.corpora.formats.detection import is_spreadsheet, open_input_manifest
from voxmake.corpora.formats.options import DEFAULT_OPTIONS, ManifestOptions
from voxmake.corpora.formats.paths import is_glob, list_source_files
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.formats.selection import RowGroup
from voxmake.corpora.formats.splits import format_row_errors, iter_split_rows
from voxmake.pipeline.planning.names import STORE
from voxmake.text.tags import TAG_PATTERN
from voxmake.utils.errors import MAX_ERRORS_SHOWN, UserError
from voxmake.utils.file_monitor import FileMonitor, find_nearest_directory, read_version
from voxmake.utils.files import write_atomically, write_text
from voxmake.utils.fingerprint import compute_cached_digests

CACHE_DIRECTORY = Path(STORE, "fingerprints")
# Increment this when the same manifest would parse to different rows.
CACHE_VERSION = 7


class AudioIndex(NamedTuple):
    segments_path: Path  # JSON Lines with one segment per line, whose path is an index into `files`
    manifest_files: list[Path]  # the files whose content determines the rows
    manifest_bytes: int
    # The remaining fields are cached as a JSON array, in this order.
    segment_count: int
    segments_digest: str  # of the file at `segments_path`, so it does not depend on the audio's location
    supervisions_digest: str  # of the rows' other fields
    has_tags: bool  # whether any transcript contains a non-speech tag
    group_counts: list[tuple[str, str, int]]  # the fields of each `RowGroup`, before any rows are skipped
    files: list[str]
    text_files: list[str]  # A table may name a text file for each row.

    @classmethod
    def from_manifest(cls, path: Path, options: ManifestOptions = DEFAULT_OPTIONS) -> Self:
        """Load the index of the input manifest at `path`, and rebuild it if the manifest has changed."""
        _, manifest_files, referenced_paths, _ = open_input_manifest(path)
        if options.sheet is not None and not any(map(is_spreadsheet, manifest_files)):
            raise UserError(
                f"corpus.sheets names the sheet {options.sheet!r}, but {path} is not a spreadsheet. "
                "Remove that split from corpus.sheets."
            )
        cache_name = f"catalog-{compute_hash(str(path), options)}"
        text_files_path = CACHE_DIRECTORY / f"{cache_name}.texts.json"
        text_files = json.loads(text_files_path.read_bytes()) if text_files_path.exists() else []
        manifest_files = [*manifest_files, *map(Path, text_files)]
        digests_path = CACHE_DIRECTORY / f"list-{compute_hash(str(path))}.json"
        # The working directory may be a monitored one, which creating the store would change.
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        monitor = FileMonitor([*manifest_files, *list_manifest_directories(path, manifest_files)])
        digests, manifest_bytes = compute_cached_digests(manifest_files, digests_path)
        version = compute_hash(CACHE_VERSION, digests, list(map(str, manifest_files + referenced_paths)))
        summary_path = CACHE_DIRECTORY / f"{cache_name}-{version}.json"
        segments_path = CACHE_DIRECTORY / f"{cache_name}-{version}.jsonl"
        if summary_path.exists() and segments_path.exists():
            lookup_hash, *summary = json.loads(summary_path.read_bytes())
            index = cls(segments_path, manifest_files, manifest_bytes, *summary)
            if lookup_hash == index._compute_lookup_hash():
                return index

        for stale_path in set(CACHE_DIRECTORY.glob(f"{cache_name}-*")) - {summary_path, segments_path}:
            stale_path.unlink(missing_ok=True)
        with write_atomically(segments_path) as temp_path:
            fields = _write_segments(path, options, temp_path)
            monitor.check_unchanged()
        index = cls(segments_path, manifest_files, manifest_bytes, *fields)
        if index.text_files != text_files:
            # The version must cover these files, which only parsing reveals.
            write_text(text_files_path, json.dumps(index.text_files))
            return cls.from_manifest(path, options)
        write_text(summary_path, json.dumps([index._compute_lookup_hash(), *fields]))
        return index

    def list_row_groups(self) -> list[RowGroup]:
        return list(map(RowGroup._make, self.group_counts))

    def iter_shard_segments(self, shard_index: int, shard_count: int) -> Iterator[AudioSegment]:
        """A recording's segments all go to the shard that has the first of them, so it is decoded once."""
        start = self.segment_count * shard_index // shard_count
        end = self.segment_count * (shard_index + 1) // shard_count
        with self.segments_path.open("rb") as file:
            # One earlier line shows whether the first recording belongs to the previous shard.
            lines = islice(enumerate(file), max(0, start - 1), None)
            segments = ((index, self._parse_segment(line)) for index, line in lines)
            for _, group in groupby(segments, lambda item: item[1].recording_key):
                first_index, first_segment = next(group)
                if first_index >= end:
                    return
                if first_index >= start:
                    yield first_segment
                    yield from (segment for _, segment in group)

    def _compute_lookup_hash(self) -> str:
        """Parsing resolves a name by the files that exist. This hash changes if it might find others."""
        missing_files = [file for file in self.files if not os.path.exists(file)]  # noqa: PTH110
        directories = {find_nearest_directory(Path(file)) for file in missing_files}
        return compute_hash(missing_files, list(map(read_version, sorted(filter(None, directories)))))

    def _parse_segment(self, line: bytes) -> AudioSegment:
        utterance_id, file_index, start, end, ark_offset, channel, command, *extras = json.loads(line)
        other_channels, embedded, nominal_duration_s = extras or ((), None, None)
        return AudioSegment(
            utterance_id,
            Path(self.files[file_index]),
            start,
            end,
            ark_offset,
            channel,
            command,
            other_channels=tuple(
                ChannelSource(Path(self.files[index]), *fields) for index, *fields in other_channels
            ),
            embedded=EmbeddedAudio(*embedded) if embedded else None,
            nominal_duration_s=nominal_duration_s,
        )


def list_manifest_directories(path: Path, manifest_files: list[Path]) -> list[Path]:
    """List the directories whose entries determine the rows of the input manifest at `path`."""
    directories = {file.parent for file in manifest_files}
    if is_glob(path):
        return sorted(directories - {Path.cwd()})
    return sorted({path, *directories}) if path.is_dir() else []


def _write_segments(
    manifest_path: Path, options: ManifestOptions, output_path: Path
) -> tuple[int, str, str, bool, list[tuple[str, str, int]], list[str], list[str]]:
    """Return the cached fields of `AudioIndex`."""
    file_indices: dict[str, int] = {}
    invalid_rows: list[InputRow] = []
    text_files = []
    segments_hash, supervisions_hash = hashlib.sha256(), hashlib.sha256()
    segment_count = row_count = 0
    has_tags = False
    group_counts = Counter[tuple[str, str]]()
    with output_path.open("wb") as output:
        for row in iter_split_rows(manifest_path, options, group_counts):
            row_count += 1
            supervisions_hash.update(_serialize_supervision(row, str(manifest_path)))
            has_tags = has_tags or bool(TAG_PATTERN.search(row.text or ""))
            if row.text_file:
                text_files.append(str(row.text_file))
            if not row.audio:
                if len(invalid_rows) < MAX_ERRORS_SHOWN:
                    invalid_rows.append(row)
                continue
            line = _serialize_segment(row.to_segment(), file_indices)
            output.write(line)
            segments_hash.update(line)
            segment_count += 1
        if not segment_count:
            errors = format_row_errors(invalid_rows, row_count)
            raise UserError(f"{manifest_path} lists no usable recordings.\n{errors}".strip())
    return (
        segment_count,
        segments_hash.hexdigest(),
        supervisions_hash.hexdigest(),
        has_tags,
        [(*group, count) for group, count in group_counts.items()],
        list(file_indices),
        text_files,
    )


def _serialize_segment(segment: AudioSegment, file_indices: dict[str, int]) -> bytes:
    """Adds the segment's files to `file_indices`."""

    def get_file_index(path: Path) -> int:
        return file_indices.setdefault(str(path), len(file_indices))

    # The files that a command reads determine its audio too.
    for file in list_source_files(segment):
        get_file_index(file)
    fields: list[object] = [segment.id, get_file_index(segment.path), segment.start, segment.end]
    fields += [segment.ark_offset, segment.channel, segment.command]
    if segment.other_channels or segment.embedded or segment.nominal_duration_s:
        other_channels = [(get_file_index(path), *rest) for path, *rest in segment.other_channels]
        fields += [other_channels, segment.embedded, segment.nominal_duration_s]
    return json.dumps(fields).encode() + b"\n"


def _serialize_supervision(row: InputRow, manifest_path: str) -> bytes:
    """The manifest's path is removed from the row's location, so moving or renaming it changes no hash."""
    if row.location.startswith(manifest_path):
        line = row.location.removeprefix(manifest_path)
    else:
        line = row.location.rpartition(":")[2]
    fields = row.text, row.speaker, row.lang, row.prompt, row.previous, row.task, row.transcript
    reason = row.error.reason if row.error else None
    extras = [row.test_error.reason] if row.test_error else []
    return json.dumps([row.id, line, *fields, dict(row.translations), reason, *extras]).encode()
