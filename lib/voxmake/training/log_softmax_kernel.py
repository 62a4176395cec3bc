"""Selected columns of a log-softmax, in Triton, with no float32 tensor as wide as the vocabulary."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BLOCK_SIZE = 4096


def select_log_probs(logits: Tensor, tokens: Tensor) -> Tensor:
    """Map logits (B, T, V) to the float32 log-probabilities (B, T, S) of each row's `tokens` (B, S)."""
    return _SelectLogProbs.apply(logits.contiguous(), tokens)


class _SelectLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        normalizers = logits.new_empty((*logits.shape[:2], 1), dtype=torch.float32)
        _compute_logsumexp[(normalizers.numel(),)](logits, normalizers, *_get_row_layout(logits))
        log_probs = logits.gather(2, tokens[:, None].expand(-1, logits.size(1), -1)) - normalizers
        ctx.save_for_backward(logits, tokens, normalizers, log_probs)
        return log_probs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        logits, tokens, normalizers, log_probs = ctx.saved_tensors
        (gradient,) = gradients
        row_sums = gradient.sum(-1, keepdim=True)
        logits_gradient = torch.empty_like(logits)
        _scale_softmax[(normalizers.numel(),)](
            logits, normalizers, -row_sums, logits_gradient, *_get_row_layout(logits)
        )
        # In a selected column two terms nearly cancel, so they are subtracted in float32. A token that is
        # selected several times gets the same total at each of its indices.
        with torch.autocast(logits.device.type, enabled=False):
            totals = gradient @ (tokens[:, :, None] == tokens[:, None]).float()
        selected = (totals - row_sums * log_probs.exp()).to(logits.dtype)
        return logits_gradient.scatter_(2, tokens[:, None].expand_as(selected), selected), None


def _get_row_layout(logits: Tensor) -> tuple[int, int]:
    """The row's size, and the size of the blocks in which a kernel reads it."""
    return logits.size(-1), min(MAX_BLOCK_SIZE, triton.next_power_of_2(logits.size(-1)))


@triton.jit
def _compute_logsumexp(logits, normalizers, ROW_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak, total = -1e30, 0.0
    for start in range(0, ROW_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * ROW_SIZE + columns, columns < ROW_SIZE, -float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
        peak = new_peak
    tl.store(normalizers + row, peak + tl.log(total))


@triton.jit
def _scale_softmax(logits, normalizers, scales, output, ROW_SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    normalizer, scale = tl.load(normalizers + row), tl.load(scales + row)
    for start in range(0, ROW_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + row * ROW_SIZE + columns, columns < ROW_SIZE, 0.0).to(tl.float32)
        tl.store(output + row * ROW_SIZE + columns, scale * tl.exp(values - normalizer), columns < ROW_SIZE)
