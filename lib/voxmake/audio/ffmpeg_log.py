"""Parses what FFmpeg logs while it decodes. Running ffprobe on each file would cost more than decoding it."""

import re
from pathlib import Path
from typing import NamedTuple

TRACK_PATTERN = re.compile(r"^ +Stream #(\d+):(\d+)\S*: Audio: (.*)", re.MULTILINE)
FRAME_PATTERN = re.compile(r"frame:\d+ +pts:(-?\d+) +pts_time:(\S+)")
ERROR_LEVEL_PATTERN = re.compile(r"\[(error|fatal)\] ")
MUXER_ERROR_PATTERN = re.compile("non monotonically increasing dts|Last message repeated")
# FFmpeg can log an error this long before it outputs the frame, because its decoder runs ahead.
ERROR_LEAD_S = 0.25

TimeRange = tuple[float, float]


class AudioTrack(NamedTuple):
    stream_index: int  # among the file's streams of all types
    is_default: bool


class WindowPeaks(NamedTuple):
    """The peak amplitudes of consecutive samples, before and after the downmix."""

    channels: list[float]
    downmix: float


def parse_tracks(log: str) -> dict[int, set[AudioTrack]]:
    """Return the audio tracks of each input, by its index."""
    tracks: dict[int, set[AudioTrack]] = {}
    # An MPEG transport stream lists a track under each program that has it.
    for input_index, stream_index, description in TRACK_PATTERN.findall(
        log.partition("\nStream mapping:")[0]
    ):
        tracks.setdefault(int(input_index), set()).add(
            AudioTrack(int(stream_index), "(default)" in description)
        )
    return tracks


def read_window_peaks(path: Path) -> list[WindowPeaks]:
    """Read the file of an `ametadata` filter, with each frame's peaks by channel and its overall peak."""
    windows = []
    for frame in path.read_text(encoding="ascii").split("frame:")[1:]:
        levels = dict(re.findall(r"astats\.(\w+)\.Peak_level=(\S+)", frame))
        amplitudes = {key: 10 ** (float(level_db) / 20) for key, level_db in levels.items()}
        downmix = amplitudes.pop("Overall", 0.0)
        windows.append(WindowPeaks(list(amplitudes.values()), downmix))
    return windows


def parse_corrupt_ranges(log: str) -> list[TimeRange]:
    """Return the times of the errors and missing frames, in a log of each frame's time and sample count."""
    ranges = []
    pts = next_pts = None
    time_s = previous_time_s = 0.0
    for line in remove_muxer_errors(log).splitlines():
        if match := FRAME_PATTERN.search(line):
            pts, previous_time_s, time_s = int(match[1]), time_s, float(match[2])
            if next_pts is not None and pts > next_pts:
                ranges.append((previous_time_s, time_s))
        elif pts is not None and (match := re.search(r"Number_of_samples=(\d+)", line)):
            # Half a frame of tolerance covers the rounding of a container's timestamps.
            next_pts = pts + int(match[1]) * 3 // 2
        elif ERROR_LEVEL_PATTERN.search(line):
            ranges.append((time_s, time_s + ERROR_LEAD_S))
    return sorted(set(ranges))


def remove_muxer_errors(log: str) -> str:
    """Remove the errors about timestamps that follow a change of sample rate. No samples are lost."""
    return "\n".join(line for line in log.splitlines() if not MUXER_ERROR_PATTERN.search(line))
