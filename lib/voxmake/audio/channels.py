"""Downmixes channels that cancel in their mean, as they do if one has inverted polarity.

A window's *coherence* is the energy of the sum of its channels over the sum of their energies. It is 2 for
two identical channels, 1 for independent or dead ones, and 0 for opposite ones.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from voxmake.audio.ffmpeg_log import WindowPeaks

WINDOW_S = 1.0
# A recording's channels cancel if its coherence is below this, as with gains of 1 and -0.45.
MAX_RECORDING_COHERENCE = 0.25
# They also cancel if two adjacent loud windows are below this. Spaced microphones do not reach it.
MAX_SUSTAINED_COHERENCE = 0.05
# In such a recording, the windows below this and their neighbours omit the opposing channels.
MAX_WINDOW_COHERENCE = 0.9
# A window is loud if it has this fraction of the mean energy of the windows.
MIN_LOUD_ENERGY = 0.01
# Channels that cancel have a window in which the peak of their sum is below this fraction of their own peak.
MAX_PEAK_RATIO = 0.75


def may_cancel(windows: Sequence[WindowPeaks]) -> bool:
    """A cheap test that clears ordinary recordings without the samples of their separate channels."""
    peaks = np.array([max(window.channels, default=0.0) for window in windows])
    if all(len(window.channels) < 2 for window in windows) or not np.isfinite(peaks).all():
        return False
    sum_peaks = np.array([window.downmix * len(window.channels) for window in windows])
    return bool((_is_loud(peaks**2) & (sum_peaks < MAX_PEAK_RATIO * peaks)).any())


def compute_downmix_weights(windows: Iterable[NDArray[np.floating]]) -> NDArray[np.float32] | None:
    """Return each channel's weight in each window, (W, C), or None if the channels do not cancel.

    `windows` are the recording's consecutive (N, C) ranges of WINDOW_S seconds.
    """
    covariances = np.array([_compute_covariance(window) for window in windows])
    if not len(covariances) or not np.isfinite(covariances).all():
        return None
    energies, sum_energies = covariances.trace(axis1=1, axis2=2), covariances.sum((1, 2))
    is_opposite = _is_loud(energies) & (sum_energies < MAX_SUSTAINED_COHERENCE * energies)
    is_sustained = (is_opposite[1:] & is_opposite[:-1]).any()
    if not (is_sustained or sum_energies.sum() < MAX_RECORDING_COHERENCE * energies.sum()):
        return None
    is_cancelling = sum_energies < MAX_WINDOW_COHERENCE * energies
    is_affected = np.convolve(is_cancelling, np.ones(3))[1:-1] > 0
    is_kept = _select_channels(covariances[is_cancelling].sum(0)) | ~is_affected[:, None]
    return (is_kept / is_kept.sum(1, keepdims=True)).astype(np.float32)


def downmix_array(samples: NDArray[np.floating], channel_axis: int, sample_rate: int) -> NDArray[np.floating]:
    """Return the (T,) downmix of a two-dimensional array."""
    frames = np.moveaxis(samples, channel_axis, 1)
    window_length = max(1, round(WINDOW_S * sample_rate))
    windows = [frames[start : start + window_length] for start in range(0, len(frames), window_length)]
    weights = compute_downmix_weights(windows) if frames.shape[1] > 1 else None
    if weights is None:
        return samples.mean(channel_axis)
    return np.concatenate([window @ row for window, row in zip(windows, weights, strict=True)])


def _compute_covariance(window: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return (C, C), summed over the samples. A channel's constant offset is not signal."""
    with np.errstate(invalid="ignore", over="ignore"):
        centered = window - window.mean(0, dtype=np.float64)
        return centered.T @ centered


def _is_loud(energies: NDArray[np.float64]) -> NDArray[np.bool_]:
    return energies > MIN_LOUD_ENERGY * energies.mean()


def _select_channels(covariance: NDArray[np.float64]) -> NDArray[np.bool_]:
    """From the loudest channel down, select each one that increases the energy of the sum."""
    is_selected = np.zeros(len(covariance), bool)
    for channel in np.argsort(-covariance.diagonal(), kind="stable"):
        is_selected[channel] = 2 * covariance[channel, is_selected].sum() + covariance[channel, channel] > 0
    return is_selected
