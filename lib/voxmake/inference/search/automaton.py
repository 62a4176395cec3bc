"""The interface of a language model for the frame-synchronous search."""

from typing import Protocol

from voxmake.config.decoding import DecodeSettings
from voxmake.models.ngram.host import FloatArray, IntArray


class Automaton(Protocol):
    """A language model with integer states. Arrays are (N,), and scores are weighted by `settings`."""

    initial_state: int

    def step(
        self, states: IntArray, tokens: IntArray, settings: DecodeSettings
    ) -> tuple[FloatArray, IntArray]:
        """Return the score of each token in its state, and the next state."""

    def compute_lookahead(self, states: IntArray, settings: DecodeSettings) -> FloatArray:
        """Estimate the score that each state will add to finish its word. It affects only pruning."""
