"""Splits a recording into segments that resemble training utterances: continuous speech, with margins.

A voice activity detector finds the speech. The audio between those segments is split by its level and
returned too, because the model may recognize what the detector missed. Frames are 10 ms long.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.audio import vad
from voxmake.audio.loudness import (
    FRAMES_PER_SECOND,
    MIN_LEVEL_DB,
    Levels,
    compute_levels,
    get_centered_windows,
)
from voxmake.audio.recordings import Audio

# Frames above this speech probability are active, if their run reaches ONSET_PROBABILITY. A pause is measured
# between the frames that reach it, which noise affects less.
ACTIVE_PROBABILITY = 0.3
ONSET_PROBABILITY = 0.7
# A weaker run that follows within the closure of a stop consonant is the end of the same word.
ENDING_PROBABILITY = 0.5
MAX_CLOSURE_FRAMES = 15
# A segment is speech if its mean probability over some 110 ms reaches this. Music gives brief peaks.
SPEECH_PROBABILITY = 0.8
SPEECH_RADIUS_FRAMES = 5
# The shortest pause that is cut, interpolated by the duration of the span of speech around it.
MIN_PAUSE_FRAMES = 28
MIN_PAUSE_BY_SPAN_FRAMES = {200: 40, 600: MIN_PAUSE_FRAMES}
# A span of a few seconds between long pauses is probably one utterance. So a pause is cut only if it also
# has this fraction of the shorter enclosing one, by the span's duration. A recording's ends enclose too.
PAUSE_FRACTION_BY_SPAN_FRAMES = {650: 0.5, 900: 0.0}
MAX_ENCLOSING_PAUSE_FRAMES = 400
# The longest pause at an end of a recording that is included whole, by the recording's duration.
EDGE_PAUSE_BY_RECORDING_FRAMES = {650: 200, 900: MIN_PAUSE_FRAMES}
# Models need more silence before speech than after it. A shorter pause is divided in the given proportion.
LEADING_MARGIN_FRAMES, TRAILING_MARGIN_FRAMES = 40, 12
TRAILING_FRACTION = 0.3
MIN_SEGMENT_FRAMES = 30
MAX_SEGMENT_S = 12.0
# A longer pause may hold music or noise, whose invented words are suppressed only in a segment of its own.
MAX_MERGED_PAUSE_S = 2.0
# `find_middle_pause` cuts within speech if a segment would otherwise exceed this fraction of the audio.
MAX_PART_FRACTION = 0.7
# A pause this far below the nearby peak is padding or the work of a noise gate, and not room noise. It would
# shift the mean that per-utterance normalization subtracts, so no margin includes it.
PADDING_DB = 60.0
MIN_PADDING_FRAMES = 5
CONTEXT_RADIUS_FRAMES = 150
CLICK_RADIUS_FRAMES = 1
# Speech on the two sides of a pause that differs by this much needs its own normalization.
LEVEL_STEP_DB = 22.0
MIN_STEP_PAUSE_FRAMES = 15
# Where the detector finds no speech, a frame is active if it is in the upper half of the nearby levels, and
# this far above the lowest.
MIN_ACTIVE_DB = 6.0

Mask = NDArray[np.bool_]
FrameRange = tuple[int, int]


class Segment(NamedTuple):
    """A range of samples."""

    start: int
    end: int
    has_speech: bool = True  # according to the detector


def segment_recording(audio: Audio, sample_rate: int, max_segment_s: float = MAX_SEGMENT_S) -> list[Segment]:
    """Return disjoint segments in order, each of at most `max_segment_s` seconds, or MAX_SEGMENT_S.

    They omit only digital silence, and remainders of pauses that are too short to hold a word.
    """
    hop_length = sample_rate // FRAMES_PER_SECOND
    levels = compute_levels(audio, hop_length)
    times = (np.arange(len(levels)) + 0.5) * (hop_length / sample_rate)
    frame_indices = (times / vad.FRAME_S).astype(np.int64)
    probabilities = vad.compute_speech_probabilities(audio, sample_rate).take(frame_indices, mode="clip")
    max_frames = max(4 * MIN_SEGMENT_FRAMES, int(min(max_segment_s, MAX_SEGMENT_S) * FRAMES_PER_SECOND))
    segmenter = _Segmenter(levels, probabilities, max_frames)
    return [
        Segment(start * hop_length, min(end * hop_length, len(audio)), has_speech)
        for start, end, has_speech in segmenter.find_segments()
    ]


def merge_segments(segments: Sequence[Segment], sample_rate: int, max_segment_s: float) -> list[Segment]:
    """Join consecutive segments of speech and the pauses between them, up to `max_segment_s` seconds."""
    max_length = max_segment_s * sample_rate
    merged: list[Segment] = []
    speech_index = None  # of the last speech in `merged`
    for segment in segments:
        if not segment.has_speech:
            merged.append(segment)
        elif (
            speech_index is not None
            and segment.end - merged[speech_index].start <= max_length
            and segment.start - merged[speech_index].end <= MAX_MERGED_PAUSE_S * sample_rate
        ):
            merged[speech_index:] = [Segment(merged[speech_index].start, segment.end)]
        else:
            speech_index = len(merged)
            merged.append(segment)
    return merged


def find_middle_pause(audio: Audio, sample_rate: int) -> int | None:
    """Return the sample nearest the middle at which `audio` can be cut, or None if it is too short."""
    segments = segment_recording(audio, sample_rate, len(audio) / sample_rate * MAX_PART_FRACTION)
    cuts = [segment.start for segment in segments[1:]]
    return min(cuts, key=lambda cut: abs(2 * cut - len(audio)), default=None)


class _Segmenter:
    def __init__(self, levels: Levels, probabilities: NDArray[np.float32], max_frames: int) -> None:
        self.levels, self.probabilities, self.max_frames = levels, probabilities, max_frames
        self.edge_pause_frames = _interpolate(EDGE_PAUSE_BY_RECORDING_FRAMES, len(levels))
        self.mean_probabilities = get_centered_windows(probabilities, SPEECH_RADIUS_FRAMES).mean(1)
        self.speech_levels = _compute_speech_levels(levels, probabilities >= ONSET_PROBABILITY)
        peaks = self.speech_levels.min(0)
        self.is_padding = np.zeros(len(levels), bool)
        for start, end in find_runs((levels <= MIN_LEVEL_DB) | (levels < peaks - PADDING_DB)):
            self.is_padding[start:end] = end - start >= MIN_PADDING_FRAMES

    def find_segments(self) -> list[tuple[int, int, bool]]:
        whole = (0, len(self.levels))
        groups = self._group_runs(self._find_voiced_runs())
        groups = [
            group for group in groups if self.mean_probabilities[slice(*group)].max() >= SPEECH_PROBABILITY
        ]
        speech = self._add_margins(groups, whole)
        others = []
        for gap in _find_gaps(speech, whole):
            sounds = self._add_margins(self._group_runs(self._find_loud_runs(*gap)), gap)
            others += sounds + _find_gaps(sounds, gap)
        return sorted(
            (start, end, has_speech)
            for has_speech, frame_ranges in ((True, speech), (False, others))
            for frame_range in frame_ranges
            for start, end in self._limit_length(*frame_range)
            if self.levels[start:end].max() > MIN_LEVEL_DB
            and (has_speech or end - start >= min(MIN_SEGMENT_FRAMES, len(self.levels)))
        )

    def _find_voiced_runs(self) -> list[FrameRange]:
        runs = find_runs((self.probabilities > ACTIVE_PROBABILITY) & (self.levels > MIN_LEVEL_DB))
        voiced_runs: list[FrameRange] = []
        for start, end in runs:
            peak = self.probabilities[start:end].max()
            if peak >= ONSET_PROBABILITY:
                voiced_runs.append((start, end))
            elif (
                peak >= ENDING_PROBABILITY
                and voiced_runs
                and start - voiced_runs[-1][1] <= MAX_CLOSURE_FRAMES
            ):
                voiced_runs[-1] = (voiced_runs[-1][0], end)
        return voiced_runs

    def _find_loud_runs(self, start: int, end: int) -> list[FrameRange]:
        levels = self.levels[start:end]
        context = get_centered_windows(levels, CONTEXT_RADIUS_FRAMES)
        peaks = context.max(1)
        floors = np.maximum(context.min(1), peaks - PADDING_DB)
        is_loud = levels > floors + np.maximum((peaks - floors) / 2, MIN_ACTIVE_DB)
        return [(start + first, start + last) for first, last in find_runs(is_loud)]

    def _group_runs(self, runs: list[FrameRange]) -> list[FrameRange]:
        """Split the runs at their longest pause, recursively, until no group has a long one."""
        cores = itertools.starmap(self._trim_run, runs)
        pauses = np.array(
            [self._measure_pause(left[1], right[0]) for left, right in itertools.pairwise(cores)]
        )
        enclosing_pauses = np.array([math.inf, *pauses, math.inf]).clip(max=MAX_ENCLOSING_PAUSE_FRAMES)
        groups, pending = [], [(0, len(runs) - 1)] if runs else []
        while pending:
            first, last = pending.pop()
            start, end = runs[first][0], runs[last][1]
            min_pause = max(
                _interpolate(MIN_PAUSE_BY_SPAN_FRAMES, end - start),
                _interpolate(PAUSE_FRACTION_BY_SPAN_FRAMES, end - start)
                * min(enclosing_pauses[first], enclosing_pauses[last + 1]),
            )
            if pauses[first:last].max(initial=0) < min_pause:
                groups.append((start, end))
            else:
                index = first + int(pauses[first:last].argmax())
                pending += [(index + 1, last), (first, index)]
        return groups

    def _trim_run(self, start: int, end: int) -> FrameRange:
        """Remove the frames below ONSET_PROBABILITY from each end, unless the run has only those."""
        is_speech = self.probabilities[start:end] >= ONSET_PROBABILITY
        return start + int(is_speech.argmax()), end - int(is_speech[::-1].argmax())

    def _measure_pause(self, start: int, end: int) -> float:
        """The pause's length in frames. One with padding or at a step in level is always cut."""
        is_padded = end - start >= MIN_PAUSE_FRAMES and self.is_padding[start:end].any()
        is_at_step = (
            min(start, len(self.levels) - end) > 0
            and end - start >= MIN_STEP_PAUSE_FRAMES
            and abs(self.speech_levels[0, start - 1] - self.speech_levels[1, end]) > LEVEL_STEP_DB
        )
        return math.inf if is_padded or is_at_step else end - start

    def _add_margins(self, groups: list[FrameRange], limits: FrameRange) -> list[FrameRange]:
        """Extend each group into its pauses. A short pause at either of `limits` is included whole."""
        boundaries = [limits[0], *itertools.chain.from_iterable(groups), limits[1]]
        for index in range(0, len(boundaries), 2):
            start, end = boundaries[index : index + 2]
            is_first, is_last = index == 0, index == len(boundaries) - 2
            trailing, leading = TRAILING_MARGIN_FRAMES, LEADING_MARGIN_FRAMES
            if not (is_first or is_last):
                trailing = min(trailing, int(TRAILING_FRACTION * (end - start)))
                leading = min(leading, end - start - trailing)
            elif self._measure_pause(start, end) < self.edge_pause_frames:
                trailing = leading = end - start
            is_padding = self.is_padding[start:end]
            boundaries[index] += _count_until(is_padding[:trailing])
            boundaries[index + 1] -= _count_until(is_padding[::-1][:leading])
        return list(zip(boundaries[1:-1:2], boundaries[2::2], strict=True))

    def _limit_length(self, start: int, end: int) -> Iterator[FrameRange]:
        """Cut where speech is least probable, and among equals where the level is lowest."""
        min_frames = self.max_frames // 4
        while end - start > self.max_frames:
            candidates = slice(start + min_frames, min(start + self.max_frames, end - min_frames))
            levels = get_centered_windows(self.levels[candidates], SPEECH_RADIUS_FRAMES).mean(1)
            cut = candidates.start + int((self.mean_probabilities[candidates] + levels / PADDING_DB).argmin())
            yield start, cut
            start = cut
        yield start, end


def _compute_speech_levels(levels: Levels, is_speech: Mask) -> Levels:
    """Return (2, T): the peak level of the speech just before each frame, and of that just after it.

    A side without speech takes the peak of any sound nearby. Clicks are ignored.
    """
    sustained = get_centered_windows(levels, CLICK_RADIUS_FRAMES).min(1)
    windows = get_centered_windows(np.where(is_speech, sustained, -np.inf), CONTEXT_RADIUS_FRAMES)
    sides = np.stack(
        [windows[:, : CONTEXT_RADIUS_FRAMES + 1].max(1), windows[:, CONTEXT_RADIUS_FRAMES:].max(1)]
    )
    return np.where(sides > -np.inf, sides, get_centered_windows(sustained, CONTEXT_RADIUS_FRAMES).max(1))


def _interpolate(points: Mapping[int, float], key: int) -> float:
    return float(np.interp(key, list(points), list(points.values())))


def find_runs(mask: Mask) -> list[FrameRange]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _find_gaps(frame_ranges: list[FrameRange], limits: FrameRange) -> list[FrameRange]:
    """The ranges within `limits` that `frame_ranges` leave, if they can hold a word."""
    if not frame_ranges:
        return [limits]
    edges = [limits[0], *itertools.chain.from_iterable(frame_ranges), limits[1]]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return [(start, end) for start, end in gaps if end - start >= MIN_SEGMENT_FRAMES]


def _count_until(mask: Mask) -> int:
    """The number of frames before the first true one."""
    return int(np.append(mask, True).argmax())
