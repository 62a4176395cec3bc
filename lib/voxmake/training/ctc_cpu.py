"""The CTC loss on a CPU, compiled by Numba.

PyTorch's takes several logarithms and exponentials for each cell of the lattice, which is a fifth of a small
model's step on long utterances. This one multiplies probabilities, and rescales them at each frame (Rabiner,
1989). It detects when their range exceeds that of float64, and the caller then uses PyTorch's.
"""

from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from voxmake.models.nn.asr_model import BLANK

Floats = NDArray[np.float64]
# The largest relative difference between the likelihoods of the forward and the backward recursion.
TOLERANCE = 1e-6


def compute_ctc_losses(
    log_probs: Tensor, labels: Tensor, lengths: Tensor, label_lengths: Tensor
) -> Tensor | None:
    """Return the negative log-likelihoods (B,), or None if one of them cannot be computed accurately."""
    tokens = F.pad(labels.long(), (1, 0), value=BLANK)
    emissions = log_probs.gather(2, tokens[:, None].expand(-1, log_probs.size(1), -1))
    losses = _CtcFunction.apply(emissions, tokens, lengths, label_lengths)
    return losses if losses.isfinite().all() else None


class _CtcFunction(torch.autograd.Function):
    """`emissions` (B, T, 1 + L) has the log-probabilities of `tokens`: the blank, and then the labels."""

    @staticmethod
    def forward(
        context: Any, emissions: Tensor, tokens: Tensor, lengths: Tensor, label_lengths: Tensor
    ) -> Tensor:
        probabilities = emissions.detach().double().exp().numpy()
        occupancies = np.zeros(emissions.shape, np.float32)
        # A path may go directly from one label to the next only if they differ.
        can_skip = F.pad(tokens[:, 1:] != tokens[:, :-1], (1, 1)).double().numpy()
        rows = zip(
            probabilities, can_skip, lengths.tolist(), label_lengths.tolist(), occupancies, strict=True
        )
        losses = [_run_forward_backward(*row) for row in rows]
        context.save_for_backward(torch.from_numpy(occupancies))
        return emissions.new_tensor(losses)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (occupancies,) = context.saved_tensors
        return occupancies * -gradients[0][:, None, None], None, None, None


@numba.njit(nogil=True, error_model="numpy")
def _run_forward_backward(
    probabilities: Floats,
    can_skip: Floats,
    frame_count: int,
    label_count: int,
    occupancies: NDArray[np.float32],
) -> float:
    """Return one row's loss, or NaN, and fill `occupancies` with the posterior of each emission.

    Index i stands for label i, counted from 1, or for the blank that follows it. Row t of an alpha is the
    state after t frames, which cannot be beyond index t.
    """
    blank_alphas = np.zeros((frame_count + 1, label_count + 1))
    label_alphas = np.zeros((frame_count + 1, label_count + 1))
    scales = np.zeros(frame_count + 1)
    blank_alphas[0, 0] = scales[0] = 1.0
    log_likelihood = 0.0
    for t in range(frame_count):
        emitted, blanks, labels, scale = probabilities[t], blank_alphas[t], label_alphas[t], scales[t]
        total = blank_alphas[t + 1, 0] = blanks[0] * scale * emitted[0]
        for i in range(1, min(t + 1, label_count) + 1):
            blank = (blanks[i] + labels[i]) * scale * emitted[0]
            label = (labels[i] + blanks[i - 1] + can_skip[i] * labels[i - 1]) * scale * emitted[i]
            blank_alphas[t + 1, i], label_alphas[t + 1, i] = blank, label
            total += blank + label
        scales[t + 1] = 1 / total
        log_likelihood -= np.log(scale)
    final_alpha = blank_alphas[frame_count, label_count] + label_alphas[frame_count, label_count]

    # The betas are scaled so that the product of a state's alpha and beta is its posterior.
    blank_betas, label_betas = np.zeros(label_count + 1), np.zeros(label_count + 1)
    blank_betas[label_count] = label_betas[label_count] = 1 / final_alpha
    for t in range(frame_count - 1, -1, -1):
        emitted, blanks, labels, scale = probabilities[t], blank_alphas[t + 1], label_alphas[t + 1], scales[t]
        blank_occupancy = via_next_label = via_skip = 0.0
        for i in range(min(t + 1, label_count), -1, -1):
            blank_occupancy += blanks[i] * blank_betas[i]
            occupancies[t, i] = labels[i] * label_betas[i]
            via_blank, via_label = blank_betas[i] * scale * emitted[0], label_betas[i] * scale * emitted[i]
            blank_betas[i] = via_blank + via_next_label
            label_betas[i] = via_label + via_blank + via_skip if i else 0.0
            via_next_label, via_skip = via_label, can_skip[i] * via_label
        occupancies[t, 0] = blank_occupancy
    return -(log_likelihood + np.log(final_alpha)) if abs(blank_betas[0] - 1) < TOLERANCE else np.nan
