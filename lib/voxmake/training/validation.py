"""Accumulates the validation metrics by which epochs are ranked."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxmake.data.batch import Batch
from voxmake.training.distributed import DistributedContext
from voxmake.training.loss import LossModule


class ValidationMetrics(NamedTuple):
    loss: float  # the mean per utterance
    accuracy: float | None = None  # the percentage of tokens that a decoder predicts under teacher forcing
    ctc_error: float | None = None  # the token error rate of greedy CTC search, in percent


class Validator:
    """Sums the loss and each head's metric over the validation batches of all ranks."""

    def __init__(self, loss_module: LossModule[Any], distributed: DistributedContext) -> None:
        self.loss_module = loss_module
        self.distributed = distributed
        # A numerator and a denominator for the loss, and for each head.
        self._sums = torch.zeros(1 + len(loss_module.head_losses), 2, dtype=torch.float64)

    @torch.no_grad()
    def evaluate_batch(self, batch: Batch) -> Tensor:
        """Return the argument of `add_sums` for `batch`. Several threads may call this at once."""
        output = self.loss_module(batch)
        if not batch.ids:  # The forward pass only served the collectives of the other ranks.
            return torch.zeros_like(self._sums)
        head_counts = [
            head_loss.count_metric(output.heads[name], batch)
            for name, head_loss in self.loss_module.head_losses.items()
        ]
        return self._sums.new_tensor([(output.losses.sum().item(), len(batch.ids)), *head_counts])

    def add_sums(self, sums: Tensor) -> None:
        self._sums += sums

    def compute_metrics(self) -> ValidationMetrics:
        """Return the metrics over all ranks' batches, and reset the sums. Every rank must call this."""
        (loss_sum, utterance_count), *head_counts = self.distributed.all_reduce_sum(self._sums).tolist()
        self._sums.zero_()
        head_losses = self.loss_module.head_losses.values()
        percentages = {
            head_loss.metric_name: 100 * numerator / denominator
            for head_loss, (numerator, denominator) in zip(head_losses, head_counts, strict=True)
        }
        return ValidationMetrics(loss_sum / utterance_count, **percentages)
