"""The level of a recording over time, in frames of 10 ms."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from voxmake.audio.recordings import Audio

FRAMES_PER_SECOND = 100
READ_BLOCK_FRAMES = 6000
SMOOTHING_RADIUS_FRAMES = 2
# The level of digital silence. The rounding noise of 24-bit samples is above it.
MIN_LEVEL_DB = -160.0

Levels = NDArray[np.float32]


def compute_levels(audio: Audio, hop_length: int) -> Levels:
    """Return the power in decibels of each frame of `hop_length` samples, without its DC offset."""
    powers = [(frames - frames[:, :1]).var(1) for frames in _iter_frames(audio, hop_length)]
    return _convert_to_decibels(np.concatenate(powers))


def compute_loudness(audio: Audio, hop_length: int) -> Levels:
    """As `compute_levels`, but smoothed, and pre-emphasized to attenuate hum and to raise fricatives."""
    powers = [np.square(np.diff(frames)).mean(1) for frames in _iter_frames(audio, hop_length)]
    return _convert_to_decibels(get_centered_windows(np.concatenate(powers), SMOOTHING_RADIUS_FRAMES).mean(1))


def get_centered_windows(values: NDArray[np.float32], radius: int) -> NDArray[np.float32]:
    """Map (T,) to a view (T, 2 * radius + 1), with the edge values repeated."""
    return sliding_window_view(np.pad(values, radius, mode="edge"), 2 * radius + 1)


def _iter_frames(audio: Audio, hop_length: int) -> Iterator[NDArray[np.float32]]:
    """Yield consecutive blocks (frames, hop_length)."""
    block_length = READ_BLOCK_FRAMES * hop_length
    for start in range(0, len(audio), block_length):
        block = audio[start : start + block_length]
        yield np.pad(block, (0, -len(block) % hop_length), mode="reflect").reshape(-1, hop_length)


def _convert_to_decibels(powers: NDArray[np.float32]) -> Levels:
    return np.maximum(10 * np.log10(powers + np.finfo(np.float32).tiny), MIN_LEVEL_DB)
