"""The result of `Recognizer.align`. Times are in seconds from the start of the recording."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, overload

from voxmake.inference.transcript import Word


@dataclass(frozen=True)
class Segment:
    """One aligned line.

    Attributes:
        id: The line's id.
        text: The line's text, with its case and punctuation.
        start: When the line starts.
        end: When the line ends.
        score: The mean log-probability of its worst 20 frames of speech, so 0 is best.
        words: The whitespace-separated words of `text`. In a script without spaces, smaller units.
    """

    id: str
    text: str
    start: float
    end: float
    score: float
    words: list[Word] = field(default_factory=list)


@dataclass(frozen=True)
class Failure:
    """A line that could not be aligned. `where` is its location in the input, such as `book.txt:12`."""

    id: str
    text: str
    where: str
    reason: str

    def __str__(self) -> str:
        return f"{self.where}: {self.id} {self.reason}."


@dataclass(frozen=True)
class Alignment(Sequence[Segment]):
    """A sequence of the aligned lines, in order.

    Attributes:
        id: The recording's id.
        duration: The recording's duration.
        segments: The aligned lines, which do not overlap.
        failures: The other lines.
    """

    id: str
    duration: float
    segments: list[Segment]
    failures: list[Failure]

    def __len__(self) -> int:
        return len(self.segments)

    @overload
    def __getitem__(self, index: int) -> Segment: ...
    @overload
    def __getitem__(self, index: slice) -> list[Segment]: ...
    def __getitem__(self, index: int | slice) -> Segment | list[Segment]:
        return self.segments[index]

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.segments)

    def with_margin(self, margin_s: float) -> Self:
        """Extend each segment by `margin_s` on both sides, but never past the midpoint to a neighbour."""
        midpoints = [
            (previous.end + following.start) / 2 for previous, following in itertools.pairwise(self.segments)
        ]
        limits = itertools.pairwise([0.0, *midpoints, self.duration])
        segments = [
            replace(
                segment,
                start=round(max(segment.start - margin_s, min_start), 3),
                end=round(min(segment.end + margin_s, max_end), 3),
            )
            for segment, (min_start, max_end) in zip(self.segments, limits, strict=False)
        ]
        return replace(self, segments=segments)
