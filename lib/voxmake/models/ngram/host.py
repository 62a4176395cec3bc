"""Queries an n-gram model with NumPy, whose operations on small arrays cost a fraction of PyTorch's."""

import numpy as np
from numpy.typing import NDArray

from voxmake.models.ngram.model import BOS_WORD, NgramModel

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]


class HostNgram:
    """Shares the memory of an `NgramModel` on the CPU, and has the same states."""

    def __init__(self, model: NgramModel) -> None:
        self.order, self.vocabulary_size = model.order, len(model.vocabulary)
        self.keys, self.suffix_states = model.keys.numpy(), model.suffix_states.numpy()
        self.log_probs, self.backoffs = model.log_probs.numpy(), model.backoffs.numpy()
        # The n-grams of order n are the states from `level_starts[n]` up to `level_starts[n + 1]`.
        self.level_starts = [0, 1]
        for _ in range(model.order):
            first_key = self.level_starts[-1] * self.vocabulary_size
            self.level_starts.append(1 + int(self.keys.searchsorted(first_key)))
        self.initial_state = int(self.to_contexts(np.array(BOS_WORD + 1)))

    def get_level(self, order: int) -> slice:
        """The states of the n-grams of `order`."""
        return slice(*self.level_starts[order : order + 2])

    def to_contexts(self, states: IntArray) -> IntArray:
        """Replace each n-gram of the highest order with its suffix, which predicts the same."""
        return np.where(states < self.level_starts[self.order], states, self.suffix_states[states])

    def step(self, states: IntArray, words: IntArray) -> tuple[FloatArray, IntArray]:
        """As `NgramModel.step` for (N,) arrays, but from contexts to contexts."""
        backoff_sums, next_states = np.zeros(len(states)), words + 1
        rows = np.arange(len(states))
        # The empty context needs no lookup, as it has every word.
        while len(pending := states.nonzero()[0]):
            rows, states = rows[pending], states[pending]
            arcs, is_present = find_array_keys(self.keys, states * self.vocabulary_size + words[rows])
            next_states[rows[is_present]] = arcs[is_present] + 1
            backoff_sums[rows] += np.where(is_present, 0, self.backoffs[states])
            states = np.where(is_present, 0, self.suffix_states[states])
        return backoff_sums + self.log_probs[next_states], self.to_contexts(next_states)


def find_array_keys(keys: IntArray, queries: IntArray) -> tuple[IntArray, NDArray[np.bool_]]:
    """Return the index of each query in the sorted `keys`, and whether it is present at that index."""
    indices = keys[:-1].searchsorted(queries)
    return indices, keys[indices] == queries
