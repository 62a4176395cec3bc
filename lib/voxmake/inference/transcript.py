"""The transcript of one recording, and its assembly from tokens. Times are in seconds from its start."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from voxmake.inference.search.hypothesis import TokenSpan
from voxmake.inference.word_boundaries import find_inner_boundaries
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

# CTC emits a token in only a frame or two, so a word's end is extended by this much, or to the next word.
WORD_TAIL_S = 0.2

# One chunk's hypothesis, in the form that `join_parts` takes.
Part = TypeVar("Part")


class Word(NamedTuple):
    """A word with its times. `confidence` is the product of its tokens' probabilities, from 0 to 1."""

    text: str
    start: float
    end: float
    confidence: float


class Alternative(NamedTuple):
    """An entry of an n-best list. `score` is the search's weighted log-probability."""

    text: str
    score: float


@dataclass(frozen=True)
class Transcript:
    """The result for one recording. `str()` gives its text.

    Attributes:
        id: A file's name, a table row's id, or an array's index in the input.
        text: The best hypothesis.
        duration: The recording's duration in seconds.
        words: The words of `text` with their times. Empty with `words=False`.
        alternatives: The n-best list, which starts with `text`.
        error: Why the audio could not be read. Only `Recognizer.stream` yields such a transcript.
        languages: From a multitask model or Whisper, if it has identified the language: each one's
            probability, likeliest first.
        layers: From a multitask model with `layers=True`: the hypothesis of each intermediate block.
    """

    id: str
    text: str = ""
    duration: float = 0.0
    words: list[Word] = field(default_factory=list)
    alternatives: list[Alternative] = field(default_factory=list)
    error: str | None = None
    languages: dict[str, float] = field(default_factory=dict)
    layers: dict[int, str] = field(default_factory=dict)

    @property
    def language(self) -> str | None:
        """The likeliest of `languages`."""
        return next(iter(self.languages), None)

    def __str__(self) -> str:
        return self.text


def make_timed_words(
    tokenizer: Tokenizer,
    tokens: list[int],
    spans: list[TokenSpan],
    first_frame_s: float,
    frame_s: float,
    end_s: float,
) -> list[Word]:
    """Group `tokens` into words. Frame 0 of `spans` starts at `first_frame_s`; the audio ends at `end_s`."""
    words: list[Word] = []
    for start, stop in find_word_ranges(tokenizer, tokens):
        word_spans = spans[start:stop]
        # A bare word-start marker is emitted in the pause before its word.
        if len(word_spans) > 1 and tokenizer.get_piece(tokens[start]) == WORD_MARK:
            word_spans = word_spans[1:]
        word_start_s = first_frame_s + word_spans[0].first_frame * frame_s
        last_token_end_s = first_frame_s + (word_spans[-1].last_frame + 1) * frame_s
        next_word_s = first_frame_s + spans[stop].first_frame * frame_s if stop < len(tokens) else end_s
        word_end_s = max(word_start_s, min(last_token_end_s + WORD_TAIL_S, next_word_s, end_s))
        confidence = math.prod(span.confidence for span in word_spans)
        words += make_words(tokenizer.decode(tokens[start:stop]), word_start_s, word_end_s, confidence)
    return words


def find_word_ranges(tokenizer: Tokenizer, tokens: list[int]) -> list[tuple[int, int]]:
    """Return the start and stop index in `tokens` of each word."""
    spaced_word_starts = [
        index
        for index, token in enumerate(tokens)
        if index == 0 or tokenizer.get_piece(token).startswith(WORD_MARK)
    ]
    word_starts = [
        start + index
        for start, stop in itertools.pairwise([*spaced_word_starts, len(tokens)])
        for index in (0, *_find_inner_word_starts(tokenizer, tokens[start:stop]))
    ]
    return list(itertools.pairwise([*word_starts, len(tokens)]))


def make_words(text: str, start_s: float, end_s: float, confidence: float) -> list[Word]:
    """The unknown token is decoded as a separate word, so `text` can have several, which share the time."""
    texts, confidence = text.split(), round(min(1.0, confidence), 3)
    times = [
        round(start_s + (end_s - start_s) * index / max(1, len(texts)), 3) for index in range(len(texts) + 1)
    ]
    return [Word(word, times[index], times[index + 1], confidence) for index, word in enumerate(texts)]


def _find_inner_word_starts(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    """Return the indices of the `tokens` that start a unit of a script without spaces, except the first."""
    text = tokenizer.decode(tokens)
    boundaries = set(find_inner_boundaries(text))
    starts: list[int] = []
    offset = pending_index = 0
    for index in range(1, len(tokens) if boundaries else 0):
        # A character may consist of several byte tokens, which decode to it only together.
        pending_text = tokenizer.decode(tokens[pending_index:index])
        if pending_text and text.startswith(pending_text, offset):
            offset, pending_index = offset + len(pending_text), index
            if offset in boundaries:
                starts.append(index)
    return starts


def join_nbest_lists(
    nbest_lists: Sequence[Sequence[tuple[Part, float]]], nbest: int, join_parts: Callable[[list[Part]], str]
) -> list[Alternative]:
    """Return the `nbest` best combinations of one entry from each chunk's list, by summed score.

    Combinations for which `join_parts` gives the same text are merged.
    """
    # A combination is a linked list of (last part, earlier parts), so a long recording copies no text.
    best: list[tuple[float, tuple[Any, ...]]] = [(0.0, ())]
    for entries in nbest_lists:
        extended = ((total + score, (part, chain)) for total, chain in best for part, score in entries)
        best = heapq.nlargest(nbest, extended, key=lambda combination: combination[0])
    score_by_text: dict[str, float] = {}
    for total, chain in best:
        parts = []
        while chain:
            part, chain = chain
            parts.append(part)
        score_by_text.setdefault(" ".join(join_parts(parts[::-1]).split()), total)
    return [Alternative(text, score) for text, score in score_by_text.items()]
