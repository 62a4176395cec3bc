"""A character n-gram of the spelling of words, which gives any word a probability."""

import math
from collections.abc import Sequence

import numpy as np

from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.host import HostNgram, IntArray
from voxmake.models.ngram.model import EOS_WORD, UNKNOWN_WORD, NgramModel

MAX_ORDER = 5
# A large alphabet gets a lower order, so that the tables have at most this many entries.
MAX_TABLE_SIZE = 4_000_000
MAX_TRAINING_WORDS = 50_000


class SpellingModel:
    """A deterministic automaton over symbols. A symbol is a character's id, and `EOS_WORD` ends the word.

    Attributes:
        log_probs: By state and symbol.
        next_states: By state and symbol.
    """

    def __init__(self, words: Sequence[str]) -> None:
        """Each of the distinct `words` counts once, as unseen words resemble rare ones."""
        sample = words[:: math.ceil(len(words) / MAX_TRAINING_WORDS)]
        symbols, levels = estimate_ngrams(sample, MAX_ORDER, sorted(set("".join(words))))
        while (
            len(levels) > 1 and sum(len(level.words) for level in levels[:-1]) * len(symbols) > MAX_TABLE_SIZE
        ):
            levels.pop()
        ngram = HostNgram(NgramModel.from_levels(symbols, levels))
        self.symbol_by_character = {character: symbol for symbol, character in enumerate(symbols)}
        self.symbol_count, self.initial_state = len(symbols), ngram.initial_state
        shape = ngram.level_starts[ngram.order], len(symbols)
        self.log_probs, self.next_states = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
        for order in range(ngram.order):
            # A context takes the row of its suffix, except for the symbols that have followed it.
            contexts, ngrams = ngram.get_level(order), np.r_[ngram.get_level(order + 1)]
            suffixes = ngram.suffix_states[contexts]
            self.log_probs[contexts] = self.log_probs[suffixes] + ngram.backoffs[contexts, None]
            self.next_states[contexts] = self.next_states[suffixes]
            self.log_probs.flat[ngram.keys[ngrams - 1]] = ngram.log_probs[ngrams]
            self.next_states.flat[ngram.keys[ngrams - 1]] = ngram.to_contexts(ngrams)

    def encode(self, words: Sequence[str]) -> tuple[IntArray, IntArray]:
        """Return the symbols of all `words`, with `EOS_WORD` after each word, and the words' offsets."""
        symbol_by_character = self.symbol_by_character | {" ": EOS_WORD}
        text = "".join(f"{word} " for word in words)
        symbols = np.array([symbol_by_character.get(character, UNKNOWN_WORD) for character in text], np.int64)
        lengths = np.array([len(word) + 1 for word in words], np.int64)
        return symbols, lengths.cumsum() - lengths
