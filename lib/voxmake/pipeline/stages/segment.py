"""The segment stage: cuts one part of `corpus.unlabeled` into a shard of utterances."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import get_type_hints

import pandas as pd

from voxmake.audio.convert import get_utterance_path, write_wav
from voxmake.audio.fingerprint import Fingerprint, compute_fingerprint
from voxmake.audio.recordings import Audio, AudioError, DecodePolicy, open_segments
from voxmake.audio.retry import retry_segments
from voxmake.audio.segment import AudioSegment, RecordingKey
from voxmake.config.base import compute_hash
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import list_source_files
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.unlabeled import UnlabeledListing
from voxmake.data.fingerprint_table import write_fingerprints
from voxmake.data.pseudo_labels import format_segment_id
from voxmake.data.shards import UTTERANCES_FILE, UtteranceRecord, compute_recording_digest
from voxmake.inference.segmentation import Segment, segment_recording
from voxmake.pipeline.stages import shard
from voxmake.utils.errors import UserError, make_printable
from voxmake.utils.fingerprint import compute_file_digest
from voxmake.utils.logs import show_progress
from voxmake.utils.tables import build_table_from_rows, write_arrow_table

STRICT_POLICY = DecodePolicy(is_strict=True)
# A long recording with a corrupt frame is still worth labelling, as it is worth transcribing.
LENIENT_POLICY = DecodePolicy(is_strict=False)


def run(
    paths: list[str],
    manifest_options: ManifestOptions,
    shard_index: int,
    shard_count: int,
    sample_rate: int,
    max_segment_s: float,
    uses_vad: bool,
    output_directory: Path,
) -> None:
    """Write a shard of the speech in every `shard_count`th recording, and each recording's fingerprint.

    The shard's table also has a row without audio for each input that gives no segment. Its `file` is the
    input's location in `paths`.
    """
    rows_by_recording: dict[RecordingKey | str, list[InputRow]] = {}
    for row in UnlabeledListing.from_paths(paths, manifest_options).rows:
        rows_by_recording.setdefault(row.to_segment().recording_key if row.audio else row.id, []).append(row)
    rows = list(itertools.chain.from_iterable(list(rows_by_recording.values())[shard_index::shard_count]))
    with tempfile.TemporaryDirectory(dir=output_directory) as temp_name:
        segmenter = _RecordingSegmenter(sample_rate, max_segment_s, uses_vad, Path(temp_name))
        for row, audio in show_progress(
            _open_rows(rows, sample_rate, output_directory), "segment", len(rows)
        ):
            segmenter.add_recording(row, audio)
        table = build_table_from_rows(segmenter.records, get_type_hints(UtteranceRecord))
        write_arrow_table(table, Path(temp_name, UTTERANCES_FILE))
        shard.run(Path(temp_name), output_directory)
    locations = pd.DataFrame(segmenter.recordings, columns=UtteranceRecord._fields)
    write_fingerprints(locations, segmenter.fingerprints, output_directory)


class _RecordingSegmenter:
    """Writes each segment to `wav_directory`, and collects the rows of the stage's two tables."""

    def __init__(self, sample_rate: int, max_segment_s: float, uses_vad: bool, wav_directory: Path) -> None:
        self.records: list[UtteranceRecord] = []
        self.recordings: list[UtteranceRecord] = []  # one for each of `fingerprints`
        self.fingerprints: list[Fingerprint] = []
        self._sample_rate = sample_rate
        self._max_segment_s = max_segment_s
        self._uses_vad = uses_vad
        self._wav_directory = wav_directory
        self._get_file_digest = functools.cache(compute_file_digest)

    def add_recording(self, row: InputRow, audio: Audio | AudioError) -> None:
        segments = audio if isinstance(audio, AudioError) else self._find_speech(audio)
        if isinstance(segments, AudioError):
            self.records.append(_create_error_record(row, segments))
            return
        assert not isinstance(audio, AudioError)
        recording = UtteranceRecord(
            row.id,
            row.location,
            recording=self._compute_recording_digest(row.to_segment()),
            start=row.start,
            end=row.start + len(audio) / self._sample_rate,
        )
        self.recordings.append(recording)
        self.fingerprints.append(compute_fingerprint(audio, self._sample_rate))
        self.records += (self._write_segment(recording, audio, segment) for segment in segments)

    def _find_speech(self, audio: Audio) -> list[Segment] | AudioError:
        segments = segment_recording(audio, self._sample_rate, self._max_segment_s)
        if not segments:
            return AudioError("the audio is silent", "Check the file and its channel")
        if not self._uses_vad:
            is_short = len(audio) <= self._max_segment_s * self._sample_rate
            return [Segment(0, len(audio))] if is_short else segments
        speech = [segment for segment in segments if segment.has_speech]
        return speech or AudioError("no speech was detected", "If it has speech, set decode.vad to false")

    def _write_segment(self, recording: UtteranceRecord, audio: Audio, segment: Segment) -> UtteranceRecord:
        start_s, end_s = (
            recording.start + index / self._sample_rate for index in (segment.start, segment.end)
        )
        segment_id = format_segment_id(recording.id, start_s)
        wav_path = get_utterance_path(self._wav_directory, segment_id)
        written = write_wav(audio[segment.start : segment.end], self._sample_rate, wav_path)
        return recording._replace(
            id=segment_id,
            digest=written.sample_digest,
            sample_digest=written.sample_digest,
            samples=written.num_samples,
            start=start_s,
            end=end_s,
        )

    def _compute_recording_digest(self, segment: AudioSegment) -> str:
        """It equals that of a transcribed utterance from the same file and channel."""
        file_digests = list(map(self._get_file_digest, list_source_files(segment)))
        digest = compute_recording_digest(file_digests, segment.ark_offset, segment.channel, segment.command)
        # The recordings that one table embeds have the same file.
        return compute_hash(digest, segment.embedded) if segment.embedded else digest


def _open_rows(
    rows: list[InputRow], sample_rate: int, temp_parent: Path
) -> Iterator[tuple[InputRow, Audio | AudioError]]:
    """Yield each row with its audio, which is valid until the next is requested. Failed rows come last."""
    valid_rows, failed_rows = [row for row in rows if row.audio], []
    results = open_segments(map(InputRow.to_segment, valid_rows), sample_rate, STRICT_POLICY)
    for row, (_, audio) in zip(valid_rows, results, strict=True):
        if isinstance(audio, AudioError):
            failed_rows.append(row)
        else:
            yield row, audio

    with tempfile.TemporaryDirectory(dir=temp_parent) as temp_name:
        retries = retry_segments(
            [row.to_segment() for row in failed_rows], sample_rate, Path(temp_name), LENIENT_POLICY
        )
        for row, result in zip(failed_rows, retries, strict=True):
            if not isinstance(result, AudioError):
                copy = AudioSegment(row.id, get_utterance_path(Path(temp_name), row.id).absolute())
                yield from ((row, audio) for _, audio in open_segments([copy], sample_rate))
            elif row.command:
                # A command can succeed later with no change to any file, so its failure is never stored.
                raise UserError(f"corpus.unlabeled, {row.location}: {result.message}, or remove the line.")
            else:
                yield row, result
    for row in rows:
        if row.error and not row.audio:
            yield row, AudioError(row.error.reason, row.error.hint)


def _create_error_record(row: InputRow, error: AudioError) -> UtteranceRecord:
    # A stored result must not depend on the data's location.
    reason = error.reason.replace(str(row.audio), row.audio.name) if row.audio else error.reason
    hint = (
        f"{error.hint or 'Replace the file'}, or remove it from corpus.unlabeled."
        if row.audio
        else error.hint
    )
    return UtteranceRecord(row.id, row.location, fault=make_printable(reason), fix=make_printable(hint))
