"""Examines a decoded recording, and decodes it again if its track, timestamps or downmix were wrong."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.audio.channels import WINDOW_S, compute_downmix_weights, may_cancel
from voxmake.audio.ffmpeg import (
    BYTES_PER_SAMPLE,
    AudioDecodeError,
    DecodeOptions,
    DecodeOutput,
    decode_to_files,
    find_corrupt_ranges,
)
from voxmake.audio.ffmpeg_log import TimeRange
from voxmake.audio.file_range import FileRange
from voxmake.audio.headers import FileHeader
from voxmake.audio.mp3 import has_only_frames_and_inner_tags
from voxmake.audio.truncation import describe_truncation, lacks_end_of_stream
from voxmake.utils.errors import UserError

# Where a format without timestamps loses more audio than this, the later segments' times cannot be trusted.
MAX_TIME_SHIFT_S = 0.5
DURATION_LIMIT_TOLERANCE_S = 0.1
ENTIRE_RECORDING: TimeRange = (0.0, math.inf)


class DecodedRecording(NamedTuple):
    raw_path: Path
    error: AudioDecodeError | None = None
    channel_count: int = 0  # 0 if unknown
    truncation: str = ""  # the evidence that the file is truncated, phrased like `warnings`
    corrupt_ranges: tuple[TimeRange, ...] = (ENTIRE_RECORDING,)  # where a `PartialDecodeError` lost audio
    warnings: tuple[str, ...] = ()  # each continues a sentence that starts with the file's name
    is_repaired: bool = False  # whether the samples are not simply the mean of the first track's channels

    def is_corrupt_within(self, start_s: float, end_s: float | None) -> bool:
        end_s = math.inf if end_s is None else end_s
        return any(start < end_s and start_s < end for start, end in self.corrupt_ranges)


def add_measurements(options: DecodeOptions, header: FileHeader) -> DecodeOptions:
    """Request from FFmpeg what `inspect_recording` needs and `header` does not state."""
    return options._replace(
        channel_count=header.channel_count,
        measures_peaks=header.channel_count != 1,
        reads_log=not header.channel_count,
    )


def inspect_recording(
    output: DecodeOutput, header: FileHeader, file: FileRange | None, locates_errors: bool
) -> DecodedRecording:
    """`output` has the options from `add_measurements`.

    `file` is None for a command's output, whose header may have a placeholder for its length.
    """
    if output.options.channel_count and output.has_samples and _may_contradict_header(output, header):
        output = _decode_again(output, add_measurements(output.options, FileHeader()))
    first_track_output = output
    output, warnings = _select_track(output)
    if output.has_format_change:
        output = _decode_again(output, output.options._replace(has_variable_format=True))
    if not output.has_samples:
        return DecodedRecording(output.raw_path, output.error)
    is_repaired = output is not first_track_output
    if output.options.channel is None and may_cancel(output.peaks) and _replace_cancelled_downmix(output):
        is_repaired = True
        warnings.append("has channels that cancel each other, so only some of them are used")

    decoded_s, truncation = _compute_duration(output), ""
    # Decoding may have stopped before the end of the file.
    if file and decoded_s < output.options.max_end_s - DURATION_LIMIT_TOLERANCE_S:
        truncation = describe_truncation(file, header, decoded_s)
        if not truncation and lacks_end_of_stream(file, header):
            warnings.append("has no end-of-stream mark, so it may be truncated")
    recording = DecodedRecording(
        output.raw_path,
        output.error,
        _count_channels(output),
        truncation,
        warnings=tuple(warnings),
        is_repaired=is_repaired,
    )
    if locates_errors and output.error:
        has_time_shift = bool(truncation) and header.min_duration_s - decoded_s > MAX_TIME_SHIFT_S
        is_intact = file is not None and header.format_name == "mp3" and _is_concatenated_mp3(file)
        return recording._replace(corrupt_ranges=() if is_intact else _locate_errors(output, has_time_shift))
    return recording


def _compute_duration(output: DecodeOutput) -> float:
    return output.raw_path.stat().st_size / BYTES_PER_SAMPLE / output.options.sample_rate


def _count_channels(output: DecodeOutput) -> int:
    return max((len(window.channels) for window in output.peaks), default=output.options.channel_count)


def _may_contradict_header(output: DecodeOutput, header: FileHeader) -> bool:
    """The header of concatenated files describes only the first."""
    is_longer = 0 < header.max_duration_s < _compute_duration(output)
    return is_longer or output.error is not None or _count_channels(output) != header.channel_count


def _select_track(first_track_output: DecodeOutput) -> tuple[DecodeOutput, list[str]]:
    """Decode the default track, as a player does. A silent track is skipped."""
    tracks = first_track_output.tracks
    if len(tracks) < 2:
        return first_track_output, []
    candidates = []
    for track in sorted(tracks, key=lambda track: not track.is_default):
        output = first_track_output
        if track != tracks[0]:
            output = _decode_again(output, output.options._replace(stream=str(track.stream_index)))
        is_silent = not output.error and not any(any(window.channels) for window in output.peaks)
        candidates.append((is_silent, output, tracks.index(track) + 1))
        if not is_silent:
            break
    _, output, number = min(candidates, key=lambda candidate: candidate[0])
    return output, [f"has {len(tracks)} audio tracks, of which only track {number} is used"]


def _decode_again(output: DecodeOutput, options: DecodeOptions) -> DecodeOutput:
    output_directory = Path(tempfile.mkdtemp(dir=output.raw_path.parent))
    return decode_to_files([output.url], [options], output_directory)[0]


def _replace_cancelled_downmix(output: DecodeOutput) -> bool:
    """Overwrite the samples of `output` if its channels cancel. Return whether they do."""
    separate = _decode_again(
        output, output.options._replace(keeps_channels=True, measures_peaks=False, reads_log=False)
    )
    if not separate.has_samples:
        raise UserError(f"FFmpeg could not decode {output.url} a second time ({separate.error}). Run again.")
    channel_count = max(1, round(separate.raw_path.stat().st_size / output.raw_path.stat().st_size))

    def iter_windows() -> Iterator[NDArray[np.float32]]:
        window_bytes = round(WINDOW_S * output.options.sample_rate) * channel_count * BYTES_PER_SAMPLE
        with separate.raw_path.open("rb") as file:
            while content := file.read(window_bytes):
                yield np.frombuffer(content, "<f4").reshape(-1, channel_count)

    weights = compute_downmix_weights(iter_windows())
    if weights is not None:
        with output.raw_path.open("wb") as file:
            for window, row in zip(iter_windows(), weights, strict=True):
                file.write((window @ row).astype("<f4").tobytes())
    separate.raw_path.unlink()
    return weights is not None


def _locate_errors(output: DecodeOutput, has_time_shift: bool) -> tuple[TimeRange, ...]:
    ranges = find_corrupt_ranges(output.url, output.options) or [ENTIRE_RECORDING]
    return ((ranges[0][0], math.inf),) if has_time_shift else tuple(ranges)


def _is_concatenated_mp3(file: FileRange) -> bool:
    with file.path.open("rb") as stream:
        return has_only_frames_and_inner_tags(stream, file.offset, file.offset + file.size)
