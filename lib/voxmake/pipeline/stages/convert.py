import logging
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import get_type_hints

from voxmake.audio.convert import ConvertedAudio, convert_segments, hash_bytes, restore_flac
from voxmake.audio.embedded import EmbeddedAudioReader
from voxmake.audio.recordings import AudioError
from voxmake.audio.retry import retry_segments
from voxmake.audio.segment import AudioSegment
from voxmake.config.base import compute_hash
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import list_source_files
from voxmake.data.shard_cache import iter_cached_audio
from voxmake.data.shards import UTTERANCES_FILE, UtteranceRecord, compute_recording_digest
from voxmake.pipeline.planning.failed_commands import record_command_failure
from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS
from voxmake.pipeline.stages._split_readers import SplitReader, create_split_reader
from voxmake.utils.archive_member import ArchiveMember
from voxmake.utils.errors import make_printable
from voxmake.utils.file_monitor import is_regular_file
from voxmake.utils.fingerprint import compute_file_digest
from voxmake.utils.logs import show_progress
from voxmake.utils.tables import build_table_from_rows, write_arrow_table

log = logging.getLogger(__name__)

# A temporary file in the output directory, with the audio files that a Parquet table embeds.
EXTRACTED_AUDIO_FILE = ".extracted"


def run(
    source: Path,
    index: list[Path],
    reader: str,
    language: str,
    split: str,
    shard_index: int,
    shard_count: int,
    sample_rate: int,
    threads: int,
    output_directory: Path,
    manifest_options: ManifestOptions | None = None,
    decoding_version: int = 1,
) -> None:
    """Convert one shard's utterances to WAV. A custom corpus reuses the audio that existing shards have."""
    split_reader = create_split_reader(reader, source, index, language, split, manifest_options)
    segments, duplicates = _separate_duplicates(split_reader.iter_segments(shard_index, shard_count))
    # The threads that convert would each have to read a row group from its start.
    segments = EmbeddedAudioReader().extract_segments(segments, output_directory / EXTRACTED_AUDIO_FILE)
    converter = _ShardConverter(split_reader, decoding_version, sample_rate, output_directory)
    records = {record.id: record for record in converter.restore_cached(segments)}
    new_segments = [segment for segment in segments if segment.id not in records]
    if records:
        log.info(
            "Reusing %d utterances from existing shards, and converting %d.", len(records), len(new_segments)
        )
    records |= {record.id: record for record in converter.convert(new_segments, threads)}
    (output_directory / EXTRACTED_AUDIO_FILE).unlink(missing_ok=True)
    rows = [records[segment.id] for segment in segments]
    # Duplicates are listed without audio, so that the manifest stage can report them.
    rows += [UtteranceRecord(segment.id, segment.display_name) for segment in duplicates]
    write_arrow_table(
        build_table_from_rows(rows, get_type_hints(UtteranceRecord)), output_directory / UTTERANCES_FILE
    )


class _ShardConverter:
    """Writes the audio file of each segment, and describes it with an `UtteranceRecord`."""

    def __init__(
        self, split_reader: SplitReader, decoding_version: int, sample_rate: int, output_directory: Path
    ) -> None:
        self._split_reader = split_reader
        self._decoding_version = decoding_version
        self._sample_rate = sample_rate
        self._output_directory = output_directory
        self._get_file_digest = cache(_compute_source_digest)

    def restore_cached(self, segments: list[AudioSegment]) -> Iterator[UtteranceRecord]:
        """Copy the segments that an existing shard has, if the reader allows that."""
        if not self._split_reader.reuses_shards:
            return
        segments_by_origin: dict[str, list[AudioSegment]] = {}
        for segment in segments:
            # All missing files have one origin, as do equal commands that name no file.
            if not any(self._list_file_digests(segment)):
                continue
            origin = self._compute_origin(segment, self._compute_recording_digest(segment))
            segments_by_origin.setdefault(origin, []).append(segment)
        for origin, sample_digest, flac in iter_cached_audio(Path(STORE, "shard"), segments_by_origin):
            for segment in segments_by_origin[origin]:
                if audio := restore_flac(segment.id, flac, sample_digest, self._output_directory):
                    yield self._create_record(segment, audio)

    def convert(self, segments: list[AudioSegment], threads: int) -> Iterator[UtteranceRecord]:
        policy = self._split_reader.decode_policy
        results = convert_segments(segments, self._sample_rate, self._output_directory, policy, threads)
        failed_segments = []
        # Creating each record at once hashes its source file while that is still in the page cache.
        for segment, result in zip(segments, show_progress(results, "convert", len(segments)), strict=True):
            if isinstance(result, AudioError):
                failed_segments.append(segment)
            else:
                yield self._create_record(segment, result)
        results = retry_segments(failed_segments, self._sample_rate, self._output_directory, policy)
        for segment, result in zip(failed_segments, results, strict=True):
            if isinstance(result, AudioError):
                if segment.command:
                    record_command_failure(segment)
                yield _create_error_record(segment, result)
            else:
                yield self._create_record(segment, result)

    def _create_record(self, segment: AudioSegment, audio: ConvertedAudio) -> UtteranceRecord:
        digest = audio.sample_digest
        # A run that was trained on the unrepaired samples has the file's digest.
        if self._split_reader.uses_file_digest and not audio.is_repaired:
            digest = self._get_file_digest(segment.path, segment.byte_range)
        recording = self._compute_recording_digest(segment)
        return UtteranceRecord(
            id=segment.id,
            file=segment.display_name,
            digest=digest,
            sample_digest=audio.sample_digest,
            samples=audio.num_samples,
            recording=recording,
            start=segment.start,
            end=segment.start + audio.num_samples / self._sample_rate,
            origin=self._compute_origin(segment, recording) if self._split_reader.reuses_shards else "",
        )

    def _list_file_digests(self, segment: AudioSegment) -> list[str]:
        return [self._get_file_digest(path, segment.byte_range) for path in list_source_files(segment)]

    def _compute_recording_digest(self, segment: AudioSegment) -> str:
        file_digests = self._list_file_digests(segment)
        digest = compute_recording_digest(file_digests, segment.ark_offset, segment.channel, segment.command)
        other_channels = [(source.channel, source.command) for source in segment.other_channels]
        return compute_hash(digest, other_channels) if other_channels else digest

    def _compute_origin(self, segment: AudioSegment, recording_digest: str) -> str:
        versions = STAGE_SPECS["convert"].version, self._decoding_version
        times = segment.start, segment.end, segment.nominal_duration_s
        return compute_hash(versions, recording_digest, times, self._sample_rate)


def _separate_duplicates(segments: Iterable[AudioSegment]) -> tuple[list[AudioSegment], list[AudioSegment]]:
    """Return the first segment of each id, and the remaining segments."""
    unique: dict[str, AudioSegment] = {}
    duplicates = []
    for segment in segments:
        if segment.id in unique:
            duplicates.append(segment)
        else:
            unique[segment.id] = segment
    return list(unique.values()), duplicates


def _compute_source_digest(path: Path, byte_range: tuple[int, int] | None) -> str:
    """Return the digest of a file or of an archive member. It is empty unless `path` is a regular file."""
    if byte_range:
        return hash_bytes(ArchiveMember(path.name, path, byte_range).read())
    return compute_file_digest(path) if is_regular_file(path) else ""


def _create_error_record(segment: AudioSegment, error: AudioError) -> UtteranceRecord:
    # A stored result must not depend on the corpus's location.
    reason = error.reason
    for part in segment.split_channels():
        if not part.command:
            name = Path(segment.display_name, os.path.relpath(part.path, segment.path))
            reason = reason.replace(str(part.path), os.path.normpath(name))
    hint = f"{error.hint or 'Replace the file'}, or remove the row."
    return UtteranceRecord(segment.id, segment.display_name, fault=make_printable(reason), fix=hint)
