"""A prefix tree of the characters of a vocabulary, which continues into a spelling model outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from voxmake.models.ngram.host import FloatArray, IntArray, find_array_keys
from voxmake.models.ngram.model import EOS_WORD
from voxmake.models.ngram.spelling import SpellingModel

ROOT_NODE = 0
NO_WORD = -1


@dataclass(frozen=True)
class CharacterTrie:
    """The prefixes of the words are the first nodes. One more node follows for each spelling state."""

    spelling: SpellingModel
    keys: IntArray  # sorted; `keys[n]` is parent * symbol_count + symbol, for node n + 1
    # By node:
    spelling_states: IntArray
    prefix_log_probs: FloatArray  # the spelling model's score of the prefix, or 0 outside the vocabulary
    word_indices: IntArray  # the word that ends here, or NO_WORD
    first_words: IntArray  # The words from this index up to `end_words` start with the node's prefix.
    end_words: IntArray

    @classmethod
    def from_sorted_words(cls, words: Sequence[str]) -> Self:
        spelling = SpellingModel(words)
        symbols, positions = spelling.encode(words)
        # Each list has one array for each depth.
        keys, states, log_probs = [], [np.array([spelling.initial_state])], [np.zeros(1)]
        first_words, end_words = [np.array([0])], [np.array([len(words)])]
        final_nodes, rows = np.zeros(len(words), np.int64), np.arange(len(words))
        level_start = 0
        while (is_open := symbols[positions] != EOS_WORD).any():
            rows, positions = rows[is_open], positions[is_open]
            level_keys, first_indices, children, counts = np.unique(
                final_nodes[rows] * spelling.symbol_count + symbols[positions],
                return_index=True,
                return_inverse=True,
                return_counts=True,
            )
            parents, level_symbols = np.divmod(level_keys, spelling.symbol_count)
            parents -= level_start
            level_start += len(states[-1])
            final_nodes[rows], positions = level_start + children, positions + 1
            keys.append(level_keys)
            log_probs.append(log_probs[-1][parents] + spelling.log_probs[states[-1][parents], level_symbols])
            states.append(spelling.next_states[states[-1][parents], level_symbols])
            first_words.append(rows[first_indices])
            end_words.append(rows[first_indices] + counts)

        outer_states = np.arange(len(spelling.log_probs))
        zeros = np.zeros_like(outer_states)
        spelling_states = np.concatenate([*states, outer_states])
        word_indices = np.full(len(spelling_states), NO_WORD)
        word_indices[final_nodes] = np.arange(len(words))
        return cls(
            spelling,
            np.concatenate(keys),
            spelling_states,
            np.concatenate([*log_probs, zeros]),
            word_indices,
            np.concatenate([*first_words, zeros]),
            np.concatenate([*end_words, zeros]),
        )

    def __len__(self) -> int:
        return len(self.spelling_states)

    def step(self, nodes: IntArray, symbols: IntArray) -> tuple[FloatArray, IntArray]:
        """Return the spelling model's log-probability of each of `symbols`, and the next node."""
        spelling = self.spelling
        entries = self.spelling_states[nodes] * spelling.symbol_count + symbols
        arcs, is_present = find_array_keys(self.keys, nodes * spelling.symbol_count + symbols)
        next_nodes = np.where(is_present, arcs, spelling.next_states.take(entries) + len(self.keys)) + 1
        return spelling.log_probs.take(entries).astype(np.float64), next_nodes
