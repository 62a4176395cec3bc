"""Batch normalization over the unpadded frames of all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

MOMENTUM = 0.1
EPSILON = 1e-5


class MaskedBatchNorm(nn.Module):
    """PyTorch's batch norm includes padding in its statistics, and synchronizes them only on GPUs."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channel_count))
        self.bias = nn.Parameter(torch.zeros(channel_count))
        self.register_buffer("running_mean", torch.zeros(channel_count))
        self.register_buffer("running_var", torch.ones(channel_count))
        # If true, training also uses the running statistics, and does not update them.
        self.is_frozen = False
        # A differentiable all-reduce, which distributed training sets.
        self.sum_over_ranks: Callable[[Tensor], Tensor] | None = None

    def forward(self, x: Tensor, padding_mask: Tensor) -> Tensor:
        """Normalize `x` (B, T, channels). `padding_mask` (B, T) is true at padded frames."""
        if self.training and not self.is_frozen:
            mean, variance = self._update_statistics(x, padding_mask)
        else:
            mean, variance = self.running_mean, self.running_var
        return ((x - mean) * (self.weight * (variance + EPSILON).rsqrt()) + self.bias).to(x.dtype)

    def _update_statistics(self, x: Tensor, padding_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's mean and variance, after adding them to the running statistics."""
        masked = x.float().masked_fill(padding_mask[..., None], 0.0)
        frame_counts = (~padding_mask).sum().expand(x.size(-1))
        sums = torch.stack((frame_counts, masked.sum((0, 1)), masked.square().sum((0, 1))))
        count, total, square_total = self.sum_over_ranks(sums) if self.sum_over_ranks else sums
        mean = total / count.clamp(min=1)
        variance = (square_total / count.clamp(min=1) - mean.square()).clamp(min=0)
        with torch.no_grad():
            # A step that is skipped for being non-finite must not leave NaN in the running statistics.
            is_valid = variance.isfinite() & (count > 1)
            unbiased_variance = variance * count / (count - 1)
            for running, current in ((self.running_mean, mean), (self.running_var, unbiased_variance)):
                running.lerp_(torch.where(is_valid, current, running), MOMENTUM)
        return mean, variance
