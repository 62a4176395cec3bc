"""Assigns a start and an end time to every word of an aligned line."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from voxmake.inference.transcript import WORD_TAIL_S, Word


class AlignedWord(NamedTuple):
    text: str
    is_spoken: bool  # false for punctuation, such as a lone dash
    time_range: tuple[float, float] | None  # from its first token to its last, if any is aligned
    confidence: float


def assign_word_times(words: Sequence[AlignedWord], line_start: float, line_end: float) -> list[Word]:
    """Words with no aligned token share the time between their neighbours. Unspoken ones get none."""
    time_ranges = {index: word.time_range for index, word in enumerate(words) if word.time_range}
    starts, ends = [line_start] * len(words), [line_end] * len(words)
    # Each gap lies between two aligned words, or between one and an end of the line.
    for left, right in itertools.pairwise([-1, *time_ranges, len(words)]):
        has_left, has_right = left in time_ranges, right in time_ranges
        gap_start = min(max(time_ranges[left][1], line_start), line_end) if has_left else line_start
        gap_end = min(max(time_ranges[right][0], gap_start), line_end) if has_right else line_end
        spoken_count = sum(word.is_spoken for word in words[left + 1 : right])
        if not has_left:
            gap_end = gap_end if spoken_count else line_start
        elif has_right or spoken_count:
            gap_start += min(WORD_TAIL_S, (gap_end - gap_start) / (spoken_count + 1))
            ends[left] = gap_start
        else:
            gap_start = line_end
        word_s = (gap_end - gap_start) / max(1, spoken_count)
        time = gap_start
        for index in range(left + 1, right):
            starts[index] = time
            if words[index].is_spoken:
                time += word_s
            ends[index] = time
        if has_right:
            starts[right] = gap_end
    return [
        Word(word.text, round(start, 3), round(end, 3), round(word.confidence, 3))
        for word, start, end in zip(words, starts, ends, strict=True)
    ]
