"""The CTC loss in Triton. PyTorch's copies the lengths to the host, which stalls the GPU in each pass."""

import logging
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from voxmake.models.nn.asr_model import BLANK
from voxmake.training.log_softmax_kernel import select_log_probs
from voxmake.utils.fast_gpu import uses_fast_paths

log = logging.getLogger(__name__)

# Stands for log 0. It is finite, so that differences of it are not NaN.
LOG_ZERO = -1e30


def compute_ctc_losses(logits: Tensor, labels: Tensor, frames: Tensor, label_lengths: Tensor) -> Tensor:
    """Each row's loss, from logits (B, T, V). `frames` are at least 1; too few give infinity."""
    # A path's states: the labels, with a blank before, between and after them.
    states = F.pad(F.pad(labels[..., None], (1, 0), value=BLANK).flatten(1), (0, 1), value=BLANK)
    if uses_fast_paths(logits.device):
        emissions = select_log_probs(logits, states)
    else:
        emissions = logits.float().log_softmax(-1).gather(2, states[:, None].expand(-1, logits.size(1), -1))
    return _CtcLoss.apply(emissions, states, frames.contiguous(), 2 * label_lengths + 1)


@cache
def passes_check(device: torch.device) -> bool:
    """Triton compiles the kernel anew for each GPU, so its loss and gradient are checked there once."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(1, 4, (2, 70), generator=generator)
    lengths = torch.tensor([140, 31]), torch.tensor([70, 9])
    try:
        with torch.inference_mode(False), torch.enable_grad():
            logits = torch.randn(2, 140, 5, generator=generator).requires_grad_()
            expected = F.ctc_loss(logits.log_softmax(-1).transpose(0, 1), labels, *lengths, reduction="none")
            actual = compute_ctc_losses(*(tensor.to(device) for tensor in (logits, labels, *lengths))).cpu()
            gradients = [torch.autograd.grad(tensor.sum(), logits)[0] for tensor in (actual, expected)]
        torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), atol=2e-3, rtol=1e-4)
    except Exception:  # a mismatch, or whatever the compiler raises
        log.warning("The Triton CTC loss fails its check on this GPU, so PyTorch's is used.", exc_info=True)
        return False
    return True


class _CtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emissions: Tensor, states: Tensor, frames: Tensor, lengths: Tensor) -> Tensor:
        rows, max_frame_count, max_state_count = emissions.shape
        sums = emissions.new_full((2, *emissions.shape), LOG_ZERO)
        block = max(128, triton.next_power_of_2(max_state_count))
        _sum_paths[rows, 2](
            emissions,
            states,
            frames,
            lengths,
            sums,
            max_frame_count,
            max_state_count,
            LOG_ZERO,
            block,
            num_stages=1,
        )
        alpha, beta = sums
        likelihood = beta[:, 0, :2].logsumexp(-1)
        is_feasible = likelihood > LOG_ZERO / 2
        log_occupancy = alpha + beta - emissions - likelihood.where(is_feasible, 0.0)[:, None, None]
        ctx.save_for_backward(log_occupancy.exp_())
        return (-likelihood).where(is_feasible, torch.inf)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (occupancy,) = ctx.saved_tensors
        return -gradients[0][:, None, None] * occupancy, None, None, None


@triton.jit(
    do_not_specialize=["max_frame_count", "max_state_count"],
    do_not_specialize_on_alignment=["frames", "lengths"],
)
def _sum_paths(
    emissions,
    states,
    frames,
    lengths,
    sums,
    max_frame_count,
    max_state_count,
    MASKED_SCORE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One utterance's forward sums, or its backward ones: the same recursion from the other end."""
    row, is_backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    frame_count, state_count = tl.load(frames + row), tl.load(lengths + row)
    emissions += row * max_frame_count * max_state_count
    sums += (is_backward * tl.num_programs(0) + row) * max_frame_count * max_state_count
    states += row * max_state_count

    direction = 1 - 2 * is_backward
    distance = tl.arange(0, BLOCK)
    state = is_backward * (state_count - 1) + direction * distance
    is_valid = distance < state_count
    may_skip = is_valid & (distance >= 2)
    may_skip &= tl.load(states + state, may_skip, 0) != tl.load(states + state - 2 * direction, may_skip, 0)

    incoming = tl.where(distance < 2, 0.0, MASKED_SCORE)
    step = frame_count * 0
    while step < frame_count:
        cell = (is_backward * (frame_count - 1) + direction * step) * max_state_count + state
        stay = incoming + tl.load(emissions + cell, is_valid, 0.0)
        tl.store(sums + cell, stay, is_valid)
        tl.debug_barrier()  # Each thread now reads what its neighbours stored.
        move = tl.load(sums + cell - direction, is_valid & (distance >= 1), MASKED_SCORE)
        skip = tl.load(sums + cell - 2 * direction, may_skip, MASKED_SCORE)
        peak = tl.maximum(stay, tl.maximum(move, skip))
        incoming = peak + tl.log(tl.exp(stay - peak) + tl.exp(move - peak) + tl.exp(skip - peak))
        step += 1
