"""Estimates the duration of a corpus from a sample of its utterances."""

import math
from collections.abc import Iterable
from itertools import islice
from statistics import fmean

from voxmake.audio.recordings import AudioError, DecodePolicy, open_segments
from voxmake.audio.segment import AudioSegment

MAX_SAMPLE_SIZE = 48
# Only the lengths of the decoded segments matter.
SAMPLE_RATE = 8000
# A longer file is no utterance, and decoding it would delay planning.
MAX_DURATION_S = 300


def estimate_total_duration_s(segments: Iterable[AudioSegment], segment_count: int) -> float:
    """Extrapolate from evenly spaced `segments`. One with no end is decoded, and counts as 0 if invalid."""
    sample = list(islice(segments, 0, None, math.ceil(segment_count / MAX_SAMPLE_SIZE)))
    durations_s = [max(0.0, segment.end - segment.start) for segment in sample if segment.end is not None]
    open_ended = [segment for segment in sample if segment.end is None]
    policy = DecodePolicy(is_strict=True, inspects_files=False, max_duration_s=MAX_DURATION_S)
    for _, audio in open_segments(open_ended, SAMPLE_RATE, policy):
        durations_s.append(0.0 if isinstance(audio, AudioError) else len(audio) / SAMPLE_RATE)
    return segment_count * fmean(durations_s)
