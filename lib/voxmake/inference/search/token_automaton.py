"""An n-gram of tokens or characters as an automaton over the recogniser's tokens."""

import numpy as np

from voxmake.config.decoding import DecodeSettings
from voxmake.models.ngram.host import FloatArray, HostNgram, IntArray
from voxmake.models.ngram.model import NgramModel


class TokenAutomaton:
    """Its states are the n-gram's. `word_ids` (L, V) has each token's entries, padded with negative ones."""

    def __init__(self, ngram: NgramModel, word_ids: IntArray) -> None:
        self.ngram, self.word_ids = HostNgram(ngram), word_ids
        self.initial_state = self.ngram.initial_state

    def step(
        self, states: IntArray, tokens: IntArray, settings: DecodeSettings
    ) -> tuple[FloatArray, IntArray]:
        totals, states = np.zeros(len(states)), states.copy()
        for words in self.word_ids[:, tokens]:
            rows = (words >= 0).nonzero()[0]
            log_probs, states[rows] = self.ngram.step(states[rows], words[rows])
            totals[rows] += log_probs
        return settings.ngram_weight * totals, states

    def compute_lookahead(self, states: IntArray, settings: DecodeSettings) -> FloatArray:
        return np.zeros(len(states))
