"""The few tokens of each frame that a frame-synchronous search considers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from voxmake.inference.search.ctc_prefix import CONFIDENT_LOG_PROB, NEG_INF
from voxmake.models.ngram.host import IntArray
from voxmake.models.nn.layers import make_padding_mask

MAX_FRAME_TOKENS = 16


class FrameCandidates(NamedTuple):
    """The C likeliest tokens of the frames of B utterances, best first, on the host and without padding.

    Each utterance has an additional last frame, in which the end token is certain.
    """

    tokens: IntArray  # (sum of lengths, C)
    log_probs: NDArray[np.float32]  # (sum of lengths, C)
    lengths: IntArray  # (B,)

    @classmethod
    def from_log_probs(cls, log_probs: Tensor, lengths: Tensor) -> Self:
        """Select from `log_probs` (B, T, V) on their device. The last of the V tokens is the end token."""
        eos_id = log_probs.size(2) - 1
        best_log_probs, best_tokens = log_probs.max(-1)
        confident_tokens = best_tokens.where(best_log_probs > CONFIDENT_LOG_PROB, -1)
        # Of a run of one confident token or of confident blanks, the first frame is enough.
        is_repeat = (confident_tokens >= 0) & (confident_tokens == F.pad(confident_tokens, (1, -1), value=-1))
        is_kept = ~(is_repeat | make_padding_mask(lengths, log_probs.size(1)))
        best = log_probs[is_kept][:, :eos_id].float().topk(min(MAX_FRAME_TOKENS, eos_id))
        values, tokens, kept_counts = (tensor.cpu().numpy() for tensor in (*best, is_kept.sum(1)))
        end_rows, end_values = kept_counts.cumsum(), [0.0] + [NEG_INF] * (values.shape[1] - 1)
        return cls(
            np.insert(tokens, end_rows, eos_id, axis=0),
            np.insert(values, end_rows, [end_values], axis=0),
            kept_counts + 1,
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls._make(map(np.concatenate, zip(*batches, strict=True)))

    def split(self, max_frame_count: int) -> list[Self]:
        """Split into consecutive groups of utterances, which have about `max_frame_count` frames or fewer."""
        ends = self.lengths.cumsum()
        group_size = ends[-1] / math.ceil(ends[-1] / max_frame_count)
        first_utterances = 1 + np.flatnonzero(np.diff((ends - self.lengths) // group_size))
        first_rows = ends[first_utterances - 1]
        columns = np.split(self.tokens, first_rows), np.split(self.log_probs, first_rows)
        return list(map(type(self), *columns, np.split(self.lengths, first_utterances)))
