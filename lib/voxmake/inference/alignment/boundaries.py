"""Refines each line's boundaries by loudness, since CTC emits a token in only a frame or two."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmake.audio.loudness import FRAMES_PER_SECOND, compute_loudness
from voxmake.audio.recordings import Audio
from voxmake.inference.alignment.posteriors import Posteriors

# How far a boundary may move outwards from its token, and the length of silence that stops it.
MAX_EXTENSION_S, MIN_PAUSE_S = 0.5, 0.12
# The same where a line starts or ends with speech that has no token, such as a number.
WILDCARD_MAX_EXTENSION_S, WILDCARD_MIN_PAUSE_S = 3.0, 0.3
# The silence threshold, as a fraction of the local range of loudness.
SILENCE_FRACTION = 0.3
# Limits that range, so that background noise next to digital silence is not classified as speech.
MAX_DYNAMIC_RANGE_DB = 50.0


class LineSpan(NamedTuple):
    """From a line's first token to its last, in seconds."""

    start: float
    end: float
    starts_with_wildcard: bool = False
    ends_with_wildcard: bool = False


def refine_boundaries(
    spans: Sequence[LineSpan], posteriors: Posteriors, audio: Audio, sample_rate: int
) -> list[tuple[float, float]]:
    """The start and end of each span's sound. No two results overlap."""
    hop_length = sample_rate // FRAMES_PER_SECOND
    hop_s, duration = hop_length / sample_rate, len(audio) / sample_rate
    loudness = compute_loudness(audio, hop_length)
    token_times = posteriors.start_times[posteriors.is_speech] + posteriors.frame_s / 2
    padded_token_times = np.concatenate([[-np.inf], token_times, [np.inf]])
    speech_starts, speech_ends = posteriors.speech_ranges.T

    def measure_speech_extent(boundary: float, direction: int) -> float:
        """The time from `boundary` to the end in `direction` of the detected speech that holds its token."""
        token_s = boundary - direction * posteriors.frame_s / 2
        index = speech_starts.searchsorted(token_s, "right") - 1
        if index < 0 or token_s > speech_ends[index] + posteriors.frame_s:
            return math.inf
        return max(0.0, speech_ends[index] - boundary if direction > 0 else boundary - speech_starts[index])

    def extend_boundary(boundary: float, limit: float, has_wildcard: bool, threshold_db: float) -> float:
        """Move `boundary` towards `limit`, up to the first pause."""
        direction, index_offset = (1, 0) if limit > boundary else (-1, -1)
        if has_wildcard:
            max_extension_s, min_pause_s = WILDCARD_MAX_EXTENSION_S, WILDCARD_MIN_PAUSE_S
        else:
            next_token_s = float(padded_token_times[padded_token_times.searchsorted(boundary) + index_offset])
            # Loudness alone would extend a quiet speaker's line into louder noise beside it.
            max_extension_s = min(
                MAX_EXTENSION_S,
                abs(next_token_s - boundary) / 1.5,
                measure_speech_extent(boundary, direction),
            )
            min_pause_s = MIN_PAUSE_S
        step_count = int(min(abs(limit - boundary), max_extension_s) / hop_s)
        frames = round(boundary / hop_s) + index_offset + direction * np.arange(step_count)
        loud_steps = np.append(0, 1 + np.flatnonzero(loudness.take(frames, mode="clip") > threshold_db))
        precedes_pause = np.diff(loud_steps, append=np.inf) * hop_s > min_pause_s
        return boundary + direction * hop_s * int(loud_steps[precedes_pause.argmax()])

    boundaries = []
    for index, span in enumerate(spans):
        start, end = max(0.0, span.start), min(span.end, duration)
        context_s = 2 * MAX_EXTENSION_S
        local_loudness = loudness[max(0, int((start - context_s) / hop_s)) : int((end + context_s) / hop_s)]
        floor_db = max(local_loudness.min(), local_loudness.max() - MAX_DYNAMIC_RANGE_DB)
        threshold_db = floor_db + SILENCE_FRACTION * (local_loudness.max() - floor_db)
        # Some models emit a token in the silence before it is spoken.
        onset_frames = slice(round(start / hop_s), round(min(start + MAX_EXTENSION_S, end) / hop_s))
        is_loud = loudness[onset_frames] > threshold_db
        if is_loud.any() and not span.starts_with_wildcard:
            start = min(start + hop_s * int(is_loud.argmax()), end - hop_s)
        earliest = spans[index - 1].end if index else 0.0
        latest = spans[index + 1].start if index + 1 < len(spans) else duration
        start = extend_boundary(start, min(earliest, start), span.starts_with_wildcard, threshold_db)
        end = extend_boundary(end, max(latest, end), span.ends_with_wildcard, threshold_db)
        boundaries.append([start, end])
    # Overlapping lines are separated at the quietest point of their overlap.
    for previous, following in itertools.pairwise(boundaries):
        if previous[1] > following[0]:
            times = np.linspace(following[0], previous[1], 2 + int((previous[1] - following[0]) / hop_s))
            quietest = loudness.take((times / hop_s).astype(int), mode="clip").argmin()
            previous[1] = following[0] = float(times[quietest])
    return [(start, end) for start, end in boundaries]
