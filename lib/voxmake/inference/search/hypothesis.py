"""The result types of a search."""

from typing import NamedTuple


class Hypothesis(NamedTuple):
    tokens: list[int]
    score: float  # the search's weighted log-probability


class TokenSpan(NamedTuple):
    """The encoder frames in which CTC emits one token. Both ends are inclusive."""

    first_frame: int
    last_frame: int
    confidence: float
