"""Pairs the words of a line with their tokens, in the form in which they are aligned."""

import bisect
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxmake.inference.alignment.annotations import ANNOTATION_PATTERN
from voxmake.inference.alignment.tokenization import NON_SPEECH_ID, WILDCARD_IDS, WordTokens, normalize_token
from voxmake.inference.word_boundaries import find_inner_boundaries
from voxmake.text.scripts import UNSPACED_PATTERN
from voxmake.text.tokenizer import UNKNOWN_ID, WORD_MARK, Tokenizer


class TextWord(NamedTuple):
    text: str
    tokens: WordTokens

    @property
    def is_spoken(self) -> bool:
        return any(token != NON_SPEECH_ID for token in self.tokens)


def build_words(line: str, word_tokens: Sequence[WordTokens], tokenizer: Tokenizer) -> list[TextWord]:
    """`word_tokens` has an entry for each whitespace-separated word of `line`."""
    words = [
        unit
        for word in itertools.starmap(TextWord, zip(line.split(), word_tokens, strict=True))
        for unit in _divide_unspaced_word(word, tokenizer)
    ]
    return _mask_incomplete_words(words)


def _divide_unspaced_word(word: TextWord, tokenizer: Tokenizer) -> Iterator[TextWord]:
    """Divide `word` at each of its inner boundaries at which a token starts."""
    boundaries = find_inner_boundaries(word.text)
    if not boundaries or not word.tokens:
        yield word
        return
    text_offsets = [0, *boundaries, len(word.text)]
    spellings = [_normalize_text(word.text[start:end]) for start, end in itertools.pairwise(text_offsets)]
    spelling_offsets = [0, *itertools.accumulate(map(len, spellings))]
    text_start = token_start = 0
    for token_index, offset in _locate_tokens(word.tokens, "".join(spellings), tokenizer):
        # An annotation has an empty spelling, and so the same offset as the unit after it.
        if word.tokens[token_index] in WILDCARD_IDS:
            unit_index = bisect.bisect_left(spelling_offsets, offset)
        else:
            unit_index = bisect.bisect_right(spelling_offsets, offset) - 1
        text_offset = text_offsets[unit_index]
        if spelling_offsets[unit_index] == offset and text_start < text_offset < len(word.text):
            yield TextWord(word.text[text_start:text_offset], word.tokens[token_start:token_index])
            text_start, token_start = text_offset, token_index
    yield TextWord(word.text[text_start:], word.tokens[token_start:])


def _locate_tokens(tokens: WordTokens, spelling: str, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Yield each token's index and its offset in `spelling`, for as long as the tokens spell that."""
    offset, follows_wildcard = 0, False
    for index, token in enumerate(tokens):
        piece = "" if token in WILDCARD_IDS else _normalize_text(tokenizer.get_piece(token))
        if piece and follows_wildcard:
            offset = spelling.find(piece, offset)
        if offset < 0 or not spelling.startswith(piece, offset):
            return
        yield index, offset
        offset, follows_wildcard = offset + len(piece), not piece


def _normalize_text(text: str) -> str:
    return normalize_token(unicodedata.normalize("NFC", text)).replace(WORD_MARK, "")


def _mask_incomplete_words(words: list[TextWord]) -> list[TextWord]:
    """Reduce each partly encoded word to a wildcard, unless such words have most of the line's tokens.

    The letters of a word such as `5km` are not spoken as they are written.
    """
    is_incomplete = [
        UNKNOWN_ID in word.tokens
        and not (UNSPACED_PATTERN.search(word.text) or ANNOTATION_PATTERN.search(word.text))
        for word in words
    ]
    token_counts = [sum(token not in WILDCARD_IDS for token in word.tokens) for word in words]
    if 2 * sum(itertools.compress(token_counts, is_incomplete)) > sum(token_counts):
        return words
    return [
        word._replace(tokens=[UNKNOWN_ID]) if is_masked else word
        for word, is_masked in zip(words, is_incomplete, strict=True)
    ]
