"""Best-path CTC decoding."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from voxmake.inference.search.hypothesis import Hypothesis, TokenSpan
from voxmake.models.nn.asr_model import BLANK

# A finite substitute for log 0.
MASKED_LOG_PROB = -1e4


class BestPath(NamedTuple):
    """The likeliest token of each of T frames, on the host."""

    tokens: NDArray[np.int64]
    log_probs: NDArray[np.float32]

    def to_hypothesis(self) -> Hypothesis:
        tokens = self.tokens[self._find_run_starts()]
        return Hypothesis(tokens[tokens != BLANK].tolist(), float(self.log_probs.sum(dtype=np.float64)))

    def to_spans(self) -> list[TokenSpan]:
        """The best path is also the forced alignment of its own hypothesis."""
        starts = self._find_run_starts()
        ends = np.append(starts[1:], len(self.tokens)) - 1
        confidences = np.exp(np.maximum.reduceat(self.log_probs, starts))
        is_token = self.tokens[starts] != BLANK
        return list(map(TokenSpan, *(column[is_token].tolist() for column in (starts, ends, confidences))))

    def _find_run_starts(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.diff(self.tokens, prepend=-1))


def find_best_paths(log_probs: Tensor, lengths: Tensor) -> list[BestPath]:
    """The best path of each row of `log_probs` (B, T, V). Only (B, T) values leave the device."""
    best_log_probs, best_tokens = (tensor.cpu().numpy() for tensor in log_probs.max(-1))
    return [
        BestPath(best_tokens[row, :length], best_log_probs[row, :length])
        for row, length in enumerate(lengths.tolist())
    ]


def greedy_search(log_probs: Tensor, lengths: Tensor) -> list[list[int]]:
    """Take each frame's best token from (B, T, V), merge repeats and drop blanks."""
    return [path.to_hypothesis().tokens for path in find_best_paths(log_probs.detach().float(), lengths)]
