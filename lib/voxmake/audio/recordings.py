"""Decodes recordings of any length to mono samples, which are read one slice at a time."""

import itertools
import logging
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxmake.audio.ark import find_ark_byte_range
from voxmake.audio.channels import WINDOW_S, compute_downmix_weights, downmix_array
from voxmake.audio.commands import run_audio_command
from voxmake.audio.embedded import EmbeddedAudioReader
from voxmake.audio.ffmpeg import (
    BYTES_PER_SAMPLE,
    MAX_CHANNELS,
    MAX_FILES_PER_PROCESS,
    SIGNAL_RETURN_CODES,
    SYSTEM_ERROR_PATTERN,
    AudioDecodeError,
    DecodeOptions,
    PartialDecodeError,
    decode_to_files,
    format_url,
)
from voxmake.audio.file_range import FileRange
from voxmake.audio.headers import read_header
from voxmake.audio.inspection import DecodedRecording, add_measurements, inspect_recording
from voxmake.audio.segment import SEGMENT_TIMES_HINT, AudioSegment, RecordingKey
from voxmake.audio.truncation import describe_short_file
from voxmake.utils.errors import UserError
from voxmake.utils.programs import describe_missing_programs

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

# The total size of one FFmpeg process's input files, which bounds the temporary files.
MAX_BYTES_PER_PROCESS = 20_000_000
SAMPLE_CHUNK_SIZE = 1 << 20
# A segment may end this far past the end of its recording, as it does when times are rounded.
MAX_OVERSHOOT_S = 0.5
# A nominal duration may have been rounded down to whole seconds.
MAX_ROUNDING_S = 1.0
# Larger floats are PCM integers that were never scaled.
MAX_AMPLITUDE = 100.0
COMMAND_NOT_FOUND_RETURN_CODE = 127


class Audio(Protocol):
    """Mono float32 samples that can be sliced, in memory or on disk."""

    def __len__(self) -> int: ...
    def __getitem__(self, sample_range: slice, /) -> NDArray[np.float32]: ...


class AudioError(NamedTuple):
    """Why one input gives no audio. It is returned and not raised, so that the other inputs continue."""

    reason: str
    hint: str = ""

    @property
    def message(self) -> str:
        return f"{self.reason}. {self.hint}" if self.hint else self.reason


class DecodePolicy(NamedTuple):
    """How recordings are decoded, and which ones are errors."""

    # Whether a segment with corrupt or truncated audio is an error. Otherwise it is decoded with a warning.
    is_strict: bool = False
    # Whether a late start or a gap in the timestamps is filled with silence.
    fills_gaps: bool = True
    # Whether the tracks, the channels and the end of each file are examined. Otherwise its first track is
    # averaged over its channels, and only a WAV file's length is checked.
    inspects_files: bool = True
    # A longer segment is an error, and decoding stops at this length.
    max_duration_s: float = math.inf
    max_amplitude: float = MAX_AMPLITUDE


DEFAULT_POLICY = DecodePolicy()


@dataclass(frozen=True)
class _RawFileAudio:
    """A range of a file of raw samples. It is read and not memory-mapped, so it does not stay resident."""

    path: Path
    first_sample: int
    num_samples: int
    is_repaired: bool

    def __len__(self) -> int:
        return self.num_samples

    def __getitem__(self, sample_range: slice) -> NDArray[np.float32]:
        start, end, _ = sample_range.indices(self.num_samples)
        offset = BYTES_PER_SAMPLE * (self.first_sample + start)
        return np.fromfile(self.path, "<f4", max(0, end - start), offset=offset)


@dataclass(frozen=True)
class _MeanAudio:
    """The mean of the channels of a microphone array, up to the end of the shortest."""

    channels: list[Audio]

    def __len__(self) -> int:
        return min(map(len, self.channels))

    def __getitem__(self, sample_range: slice) -> NDArray[np.float32]:
        return np.mean(self.read_channels(sample_range), axis=0)

    def read_channels(self, sample_range: slice) -> NDArray[np.float32]:
        """Return (C, N)."""
        sample_range = slice(*sample_range.indices(len(self)))
        return np.stack([channel[sample_range] for channel in self.channels])


def open_segments(
    segments: Iterable[AudioSegment], sample_rate: int, policy: DecodePolicy = DEFAULT_POLICY
) -> Iterator[tuple[str, Audio | AudioError]]:
    """Yield the id of each segment with its audio at `sample_rate`, or with its error, in input order.

    The audio is valid until the next item is requested. Adjacent segments of a recording share its decoding.
    """
    if message := describe_missing_programs(["ffmpeg"]):
        raise UserError(message)
    embedded_reader = EmbeddedAudioReader()
    for batch in batch_segments(segments):
        options = DecodeOptions(
            sample_rate,
            fills_gaps=policy.fills_gaps,
            max_end_s=max(segment.start for segment in batch) + policy.max_duration_s + 1,
        )
        with tempfile.TemporaryDirectory(prefix="voxmake-") as temp_directory:
            extracted = embedded_reader.extract_segments(batch, Path(temp_directory, "extracted"))
            keys = list(
                dict.fromkeys(
                    part.recording_key for segment in extracted for part in segment.split_channels()
                )
            )
            decoded = _decode_recordings(keys, options, Path(temp_directory), policy)
            warned_keys = set()
            for segment, extracted_segment in zip(batch, extracted, strict=True):
                channels = []
                # A message names the table of embedded audio, and not the temporary file.
                for part, extracted_part in zip(
                    segment.split_channels(), extracted_segment.split_channels(), strict=True
                ):
                    key = extracted_part.recording_key
                    channels.append(_cut_segment(part, decoded.get(key), sample_rate, policy))
                    if not isinstance(channels[-1], AudioError) and key not in warned_keys:
                        warned_keys.add(key)
                        _log_warnings(_format_name(part.recording_key), decoded[key])
                yield segment.id, _average_channels(channels, sample_rate)


def convert_array(samples: "ArrayLike | Tensor", sample_rate: int, target_rate: int) -> Audio | AudioError:
    """Convert an array at `sample_rate` to mono float32 at `target_rate`.

    `samples` has floats in [-1, 1] or PCM integers. Its shape is (T,), or has channels on the shorter axis.
    """
    array = _convert_to_numpy(samples)
    is_float = array.dtype.kind == "f"
    is_pcm = array.dtype.kind in "iu" and array.dtype.itemsize <= 4
    if not (is_float or is_pcm) or array.ndim not in (1, 2):
        return AudioError(f"an array of {array.dtype} with shape {array.shape} is not audio")
    if is_pcm:
        if array.dtype.itemsize == 4 and array.any() and np.abs(array).max() <= 1 << 15:
            return AudioError(
                "32-bit integers in the 16-bit range are nearly silent. Convert them to int16 or to floats"
            )
        full_scale = 2.0 ** (8 * array.dtype.itemsize - 1)
        zero_level = 1 if array.dtype.kind == "u" else 0
        array = array.astype(np.float32) / full_scale - zero_level
    if array.ndim == 2:
        if not 0 < min(array.shape) <= MAX_CHANNELS:
            return AudioError(f"an array of shape {array.shape} is not one recording. Pass several as a list")
        array = downmix_array(cast("NDArray[np.floating]", array), int(np.argmin(array.shape)), sample_rate)
    array = np.ascontiguousarray(array, np.float32)
    if reason := _check_samples(array, MAX_AMPLITUDE):
        return AudioError(reason)
    if sample_rate == target_rate:
        return array
    import torch
    from torchaudio.functional import resample

    return resample(torch.tensor(array), sample_rate, target_rate, lowpass_filter_width=16).numpy()


def batch_segments(segments: Iterable[AudioSegment]) -> Iterator[list[AudioSegment]]:
    """Yield the groups of consecutive segments that one FFmpeg process decodes."""
    batch: list[AudioSegment] = []
    file_count = total_bytes = 0
    for key, group in itertools.groupby(segments, lambda segment: segment.recording_key):
        is_whole_file = (
            key.ark_offset is None and key.byte_range is None and not key.embedded and is_file(key.path)
        )
        size = key.path.stat().st_size if is_whole_file else 0
        if batch and (file_count == MAX_FILES_PER_PROCESS or total_bytes + size > MAX_BYTES_PER_PROCESS):
            yield batch
            batch, file_count, total_bytes = [], 0, 0
        batch += group
        file_count += 1
        total_bytes += size
    if batch:
        yield batch


def iter_chunks(audio: Audio) -> Iterator[NDArray[np.float32]]:
    for start in range(0, len(audio), SAMPLE_CHUNK_SIZE):
        yield audio[start : start + SAMPLE_CHUNK_SIZE]


def is_repaired(audio: Audio) -> bool:
    """Return whether inspecting the file of `audio` has changed its samples."""
    return isinstance(audio, _RawFileAudio) and audio.is_repaired


def is_file(path: Path) -> bool:
    """Unlike `Path.is_file`, return False for a name that is too long or in an unreadable directory."""
    return os.path.isfile(path)  # noqa: PTH113


def _average_channels(channels: list[Audio | AudioError], sample_rate: int) -> Audio | AudioError:
    errors = [channel for channel in channels if isinstance(channel, AudioError)]
    if errors or len(channels) == 1:
        return (errors or channels)[0]
    mean = _MeanAudio(cast(list[Audio], channels))
    window_length = round(WINDOW_S * sample_rate)
    windows = (
        mean.read_channels(slice(start, start + window_length)).T
        for start in range(0, len(mean), window_length)
    )
    if compute_downmix_weights(windows) is None:
        return mean
    return downmix_array(mean.read_channels(slice(None)), 0, sample_rate).astype(np.float32)


def _convert_to_numpy(samples: "ArrayLike | Tensor") -> NDArray[np.generic]:
    if not hasattr(samples, "detach"):
        return np.asarray(samples)
    tensor = cast("Tensor", samples).detach()
    # NumPy has no bfloat16.
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).cpu())


def _decode_recordings(
    keys: list[RecordingKey], options: DecodeOptions, temp_directory: Path, policy: DecodePolicy
) -> dict[RecordingKey, DecodedRecording]:
    """Files that do not exist are omitted."""
    decoded: dict[RecordingKey, DecodedRecording] = {}
    files: dict[RecordingKey, FileRange] = {}
    urls = []
    for index, key in enumerate(keys):
        path, byte_range = key.path, key.byte_range
        try:
            if key.command:
                path = temp_directory / f"stdout-{index}"
                _run_command(key.command, key.path, path)
            if is_file(path):
                if key.ark_offset is not None:
                    byte_range = find_ark_byte_range(path, key.ark_offset)
                files[key] = FileRange(path, *(byte_range or (0, path.stat().st_size)))
                urls.append(format_url(path, byte_range))
        except AudioDecodeError as error:
            decoded[key] = DecodedRecording(path, error)
    headers = list(map(read_header, files.values()))
    file_options = [options._replace(channel=key.channel) for key in files]
    if policy.inspects_files:
        file_options = list(map(add_measurements, file_options, headers))
    outputs = decode_to_files(urls, file_options, temp_directory)
    for (key, file), header, output in zip(files.items(), headers, outputs, strict=True):
        if policy.inspects_files:
            decoded[key] = inspect_recording(output, header, None if key.command else file, policy.is_strict)
        else:
            truncation = describe_short_file(file, header) if header.format_name == "wav" else ""
            decoded[key] = DecodedRecording(output.raw_path, output.error, truncation=truncation)
    return decoded


def _format_name(key: RecordingKey) -> str:
    return "the command's output" if key.command else str(key.path)


def _log_warnings(name: str, recording: DecodedRecording) -> None:
    for warning in recording.warnings:
        log.warning("%s %s.", name, warning)
    if recording.truncation:
        log.warning("%s %s, so it is truncated. Its last words may be missing.", name, recording.truncation)
    elif isinstance(recording.error, PartialDecodeError):
        log.warning(
            "%s is partly corrupt (%s). Words in the corrupt parts may be missing.", name, recording.error
        )


def _run_command(command: str, working_directory: Path, stdout_path: Path) -> None:
    with stdout_path.open("wb") as stdout:
        status, stderr = run_audio_command(command, working_directory, stdout)
    stderr = stderr.strip().rpartition("\n")[2][:200]
    # A missing program or a signal must not be stored as an error of the utterance.
    if status in (COMMAND_NOT_FOUND_RETURN_CODE, *SIGNAL_RETURN_CODES) or SYSTEM_ERROR_PATTERN.search(stderr):
        raise UserError(f"The command {command!r} could not finish (status {status}). {stderr}")
    if status:
        raise AudioDecodeError(stderr or f"status {status}")


def _cut_segment(
    segment: AudioSegment, decoded: DecodedRecording | None, sample_rate: int, policy: DecodePolicy
) -> Audio | AudioError:
    """Return the segment's range of the `decoded` recording, which is None if the file does not exist."""
    name = _format_name(segment.recording_key)
    if decoded is None:
        return AudioError(f"{name} {_describe_missing_file(segment.path)}", "Check the path")
    if decoded.error and not (
        isinstance(decoded.error, PartialDecodeError) and decoded.raw_path.stat().st_size
    ):
        return _describe_decode_error(segment, decoded.error)
    if segment.channel and decoded.channel_count and segment.channel >= decoded.channel_count:
        reason = f"{name} has no signal on channel {segment.channel}, counted from 0"
        hint = 'Correct the channel. To ignore the column of a table, set corpus.columns: {channel: ""}'
        return AudioError(f"{reason}: its channel count is {decoded.channel_count}", hint)
    num_samples = decoded.raw_path.stat().st_size // BYTES_PER_SAMPLE
    start = round(segment.start * sample_rate)
    end = num_samples if segment.end is None else round(segment.end * sample_rate)
    if segment.nominal_duration_s and end > (segment.nominal_duration_s + MAX_ROUNDING_S) * sample_rate:
        end = round(segment.nominal_duration_s * sample_rate)
    if decoded.truncation and (start >= num_samples or (policy.is_strict and end >= num_samples)):
        return AudioError(f"{name} {decoded.truncation}, so it is truncated", "Copy it again")
    if decoded.error and policy.is_strict and decoded.is_corrupt_within(segment.start, segment.end):
        return _describe_decode_error(segment, decoded.error)
    if end - start > policy.max_duration_s * sample_rate:
        reason = f"the segment of {name} is longer than {policy.max_duration_s / 3600:g} hours"
        return AudioError(reason, "Give it a start and an end")
    if start > num_samples or end > num_samples + MAX_OVERSHOOT_S * sample_rate:
        reason = f"{name} ends at {num_samples / sample_rate:.2f} s, before this segment does"
        return AudioError(reason, SEGMENT_TIMES_HINT)
    audio = _RawFileAudio(decoded.raw_path, start, min(end, num_samples) - start, decoded.is_repaired)
    if problem := _check_samples(audio, policy.max_amplitude):
        return AudioError(f"{name}: {problem}")
    return audio


def _describe_decode_error(segment: AudioSegment, error: AudioDecodeError) -> AudioError:
    if segment.command:
        return AudioError(f"the command writes no audio ({error})", "Correct the command")
    if segment.ark_offset is None:
        return AudioError(f"FFmpeg cannot read {segment.path} ({error})", "If it plays, save it again as WAV")
    return AudioError(f"{segment.path} cannot be read ({error})", "Check that wav.scp matches the archive")


def _describe_missing_file(path: Path) -> str:
    if os.path.exists(path):  # noqa: PTH110
        return "is not a regular file"
    return "is a broken symbolic link" if os.path.islink(path) else "does not exist"  # noqa: PTH114


def _check_samples(audio: Audio, max_amplitude: float) -> str | None:
    """Return why the samples are invalid, or None if they are valid."""
    if not len(audio):
        return "the audio has no samples"
    for chunk in iter_chunks(audio):
        peak = np.abs(chunk).max()
        if not np.isfinite(peak):
            return "the audio has samples that are NaN or infinite"
        if peak > max_amplitude:
            return f"the peak amplitude is {peak:.0f}. Scale the samples to between -1 and 1"
    return None
