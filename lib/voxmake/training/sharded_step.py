"""A training step for a model whose parameters, gradients and optimizer state are sharded over the ranks."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from voxmake.data.batch import Batch
from voxmake.training.optimizer import Optimizer
from voxmake.training.sharding import get_shard_count, shard_model, simulate_sharded_memory
from voxmake.training.step import TrainStep

log = logging.getLogger(__name__)

# The check of compiled blocks holds two unsharded gradients, so it uses the smallest batch size that
# compiles to dynamic shapes.
COMPILE_CHECK_ROW_COUNT = 2


class ShardedTrainStep(TrainStep):
    """`prepare` shards the model and replaces the optimizer, so a checkpoint must be loaded after it."""

    _sharded_model: FSDPModule | None = None

    def prepare(self, worst_case_batches: Sequence[Batch], use_compile: bool = False) -> None:
        self.model.train()
        with self._preserve_buffers():
            with simulate_sharded_memory(self.model, self.distributed):
                self._run_trial(worst_case_batches)
            self._synchronize_micro_batch_cost()
            self._enable_fast_paths(worst_case_batches[0].slice_rows(0, COMPILE_CHECK_ROW_COUNT), use_compile)
            self._shard_model()
            # If the estimate of memory was too low, this fails before any checkpoint is read.
            self._run_trial(worst_case_batches[:1])
        self.optimizer.zero_grad()

    def split_micro_batches(self, batches: Sequence[Batch], largest_only: bool = False) -> list[Batch]:
        """Every forward pass is a collective, so ranks with fewer add micro-batches that have no `ids`."""
        micro_batches = super().split_micro_batches(batches, largest_only)
        if not self._sharded_model:
            return micro_batches
        (max_count,) = self.distributed.all_reduce_max([len(micro_batches)])
        dummy_batch = replace(micro_batches[-1].slice_rows(0, 1), ids=[])
        return micro_batches + [dummy_batch] * (int(max_count) - len(micro_batches))

    def reshard(self) -> None:
        if self._sharded_model:
            self._sharded_model.reshard()

    def _shard_model(self) -> None:
        log.info("Sharding the model and its optimizer over %d ranks.", get_shard_count(self.distributed))
        self._synchronize_batch_norms()
        self._sharded_model = shard_model(self.loss_module, self.distributed)
        self.optimizer = Optimizer(self.model, self.settings.optimizer, self.optimizer.scaler.is_enabled())
        self.optimizer.allocate_state()
        if self.model.device.type == "cuda":
            torch.cuda.empty_cache()  # NCCL allocates outside PyTorch's cache.

    def _supports_static_step(self) -> bool:
        return False

    def _run_backward(self, batch: Batch, loss_weight: float, is_last: bool) -> Tensor:
        if self._sharded_model:
            # Each micro-batch's gradient is sharded at once, but reduced across replicas only at the end.
            self._sharded_model.set_requires_all_reduce(is_last)
        return super()._run_backward(batch, loss_weight if batch.ids else 0.0, is_last)

    def _can_retry_step(self) -> bool:
        return not self._sharded_model
