"""Groups the words of a transcript into subtitle cues."""

import math
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from voxmake.inference.transcript import Transcript
from voxmake.text.scripts import split_graphemes

MAX_CUE_CHARACTERS = 80
MAX_CUE_S = 7.0
MAX_CUE_PAUSE_S = 0.5


class Cue(NamedTuple):
    text: str
    start: float
    end: float


def build_cues(transcript: Transcript) -> list[Cue]:
    cues: list[Cue] = []
    parts: list[Cue] = []
    for part in _iter_parts(transcript):
        if parts and part.start - parts[-1].end >= MAX_CUE_PAUSE_S:
            cues.append(_join_parts(parts))
            parts = []
        parts.append(part)
        while len(parts) > 1 and not _is_within_limits(_join_parts(parts)):
            index = _find_cue_boundary(parts)
            cues.append(_join_parts(parts[:index]))
            parts = parts[index:]
    return [*cues, _join_parts(parts)] if parts else cues


def _iter_parts(transcript: Transcript) -> Iterator[Cue]:
    """Yield the words, each with the space that precedes it in the text. One over the limits is divided."""
    position = 0
    for word in transcript.words:
        separator = "" if transcript.text.startswith(word.text, position) else " "
        if (start := transcript.text.find(word.text, position)) >= 0:
            position = start + len(word.text)
        is_divided = not _is_within_limits(Cue(word.text, word.start, word.end))
        texts = split_graphemes(word.text) if is_divided else [word.text]
        part_s = (word.end - word.start) / len(texts)
        for index, text in enumerate(texts):
            start_s = word.start + index * part_s
            end_s = start_s + min(part_s, MAX_CUE_S)
            yield Cue(text if index else separator + text, round(start_s, 3), round(end_s, 3))


def _join_parts(parts: list[Cue]) -> Cue:
    return Cue("".join(part.text for part in parts).lstrip(" "), parts[0].start, parts[-1].end)


def _is_within_limits(cue: Cue) -> bool:
    return len(cue.text) <= MAX_CUE_CHARACTERS and cue.end - cue.start <= MAX_CUE_S


def _find_cue_boundary(parts: list[Cue]) -> int:
    """Return the index of the next cue's first part, preferably after a late space or punctuation mark."""
    for index in reversed(range(math.ceil(len(parts) / 2), len(parts))):
        if parts[index].text.startswith(" ") or unicodedata.category(parts[index - 1].text[-1]) == "Po":
            return index
    return len(parts) - 1
