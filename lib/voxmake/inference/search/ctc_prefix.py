"""CTC prefix scores for every hypothesis of a batch, with no loop over frames.

A prefix's score is the log-probability of all paths whose labels start with it (Watanabe et al., 2017).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.models.nn.asr_model import BLANK
from voxmake.models.nn.layers import make_padding_mask

NEG_INF = float("-inf")
# Keeps cumulative sums finite, and every probability above float64's smallest.
LOG_PROB_FLOOR = -300.0
CONFIDENT_LOG_PROB = math.log(0.999)


class CtcPrefixScorer:
    """Holds K hypotheses for each of B utterances, starting from one empty hypothesis each.

    `label_alphas[b, k, t]` and `blank_alphas[b, k, t]` are CTC's forward variables: the log-probabilities
    that the first t frames emit exactly the hypothesis, and end on its last label or on a blank. They are
    float64, because the closed forms below subtract sums over all frames.
    """

    def __init__(self, log_probs: Tensor, lengths: Tensor, eos_id: int) -> None:
        batch_size, frame_count, _ = log_probs.shape
        self.eos_id = eos_id
        self.lengths = lengths
        self.is_padding = make_padding_mask(lengths, frame_count)[:, None]  # (B, 1, T)
        self.log_probs = log_probs.clamp(min=LOG_PROB_FLOOR).transpose(1, 2).contiguous()  # (B, V, T)
        self.probs = self.log_probs.double().exp_()
        self.blank_sums = _compute_cumulative_sums(self.log_probs[:, BLANK, None].double())  # (B, 1, T + 1)
        self.blank_alphas = self.blank_sums
        self.label_alphas = torch.full_like(self.blank_alphas, NEG_INF)
        self.total_alphas = self.blank_alphas
        self.last_tokens = lengths.new_full((batch_size, 1), BLANK)

    def compute_scores(self) -> Tensor:
        """(B, K, V): each hypothesis's score once a token is appended. EOS scores it as complete."""
        # Summing over the frame on which the new token starts is a matrix product.
        entry_probs, log_scale = self._compute_entry_probs(self.total_alphas)
        scores = (entry_probs @ self.probs.mT).log_() + log_scale
        # The last token can be repeated only after a blank.
        entry_probs, log_scale = self._compute_entry_probs(self.blank_alphas)
        repeat_probs = (entry_probs * _gather_rows(self.probs, self.last_tokens)).sum(-1, keepdim=True)
        scores.scatter_(2, self.last_tokens[..., None], repeat_probs.log_() + log_scale)
        final_frames = self.lengths[:, None, None].expand(-1, scores.size(1), 1)
        scores[..., self.eos_id] = self.total_alphas.gather(2, final_frames)[..., 0]
        scores[..., BLANK].fill_(NEG_INF)
        return scores

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the hypotheses with `parents` (B, K), each extended by its token."""
        is_repeat = (tokens == self.last_tokens.gather(1, parents))[..., None]
        entry_alphas = torch.where(
            is_repeat, _gather_rows(self.blank_alphas, parents), _gather_rows(self.total_alphas, parents)
        )
        token_sums = _compute_cumulative_sums(_gather_rows(self.log_probs, tokens).double())
        self.label_alphas = _solve_forward_recursion(entry_alphas, token_sums)
        self.blank_alphas = _solve_forward_recursion(self.label_alphas, self.blank_sums)
        self.total_alphas = torch.logaddexp(self.label_alphas, self.blank_alphas)
        self.last_tokens = tokens

    def select_utterances(self, indices: Tensor) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(self, name, value[indices])

    def _compute_entry_probs(self, alphas: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of paths that have a frame left, divided by their maximum, and its logarithm."""
        alphas = alphas[..., :-1].masked_fill(self.is_padding, NEG_INF)
        log_scale = alphas.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
        return alphas.sub_(log_scale).exp_(), log_scale


def collapse_blank_runs(log_probs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Keep only the first frame of each run of confident blanks in `log_probs` (B, T, V).

    This removes most frames and no likely path. Returns the shortened tensor and its lengths (B,).
    """
    is_blank = log_probs[..., BLANK] > CONFIDENT_LOG_PROB
    is_dropped = (is_blank & F.pad(is_blank, (1, -1))) | make_padding_mask(lengths, log_probs.size(1))
    lengths = (~is_dropped).sum(1)
    kept_frames = is_dropped.byte().argsort(dim=1, stable=True)[:, : int(lengths.max())]
    return _gather_rows(log_probs, kept_frames), lengths


def _gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Select `rows` (B, K) from each utterance's `table` (B, R, T)."""
    return table[torch.arange(len(table), device=table.device)[:, None], rows]


def _compute_cumulative_sums(log_probs: Tensor) -> Tensor:
    return F.pad(log_probs.cumsum(-1), (1, 0))


def _solve_forward_recursion(entry_alphas: Tensor, cumulative_sums: Tensor) -> Tensor:
    """Solve p[t + 1] = (p[t] + entry[t]) * x[t] from p[0] = 0, in the log domain.

    `cumulative_sums` are those of log x.
    """
    accumulated = torch.logcumsumexp((entry_alphas - cumulative_sums)[..., :-1], dim=-1)
    return F.pad(accumulated + cumulative_sums[..., 1:], (1, 0), value=NEG_INF)
