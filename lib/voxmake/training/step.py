"""One training step: the forward and backward passes of each micro-batch, then the optimizer's update."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from voxmake.config.training import TrainSettings
from voxmake.data.batch import Batch
from voxmake.data.dataset import Modality
from voxmake.inference.search.transfer import HostCopy
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.batch_norm import MaskedBatchNorm
from voxmake.training.distributed import DistributedContext
from voxmake.training.fast_paths import create_static_step, verify_compiled_blocks
from voxmake.training.loss import create_loss_module
from voxmake.training.optimizer import Optimizer
from voxmake.training.static_step import StaticStep
from voxmake.utils.errors import UserError
from voxmake.utils.fast_gpu import uses_fast_paths

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# The size of a micro-batch until memory runs out. A CPU's is small, as running out there kills the process.
DEFAULT_PASS_S = {"cpu": 60.0, "cuda": 1200.0}
# With more parameters, DistributedDataParallel is faster: it overlaps communication with the backward pass.
MAX_DISTRIBUTED_STATIC_PARAMETERS = 200_000_000


class StepResult(NamedTuple):
    is_finite: bool  # If not, the step has left the weights unchanged.
    loss_sum: float  # over all ranks
    nonfinite_ids: list[str]  # this rank's examples whose loss was not finite


class PendingStep:
    """A step that the device may still be running. Its results are copied to the host asynchronously."""

    def __init__(self, is_finite: Tensor, loss_sum: Tensor, losses: Tensor, ids: list[str]) -> None:
        self.ids = ids
        self._values = HostCopy(torch.cat((torch.stack((is_finite, loss_sum)), losses)))

    def wait(self) -> StepResult:
        is_finite, loss_sum, *losses = self._values.wait().tolist()
        nonfinite_ids = [
            example_id for example_id, loss in zip(self.ids, losses, strict=True) if not math.isfinite(loss)
        ]
        return StepResult(bool(is_finite), loss_sum, nonfinite_ids)


class TrainStep:
    """Updates `model` from batches, which it splits into micro-batches that fit in memory."""

    def __init__(
        self,
        model: TrainableModel,
        modality: Modality,
        settings: TrainSettings,
        distributed: DistributedContext,
    ) -> None:
        self.model = model
        self.modality = modality
        self.settings = settings
        self.distributed = distributed
        self.loss_module = create_loss_module(model, settings)
        self.optimizer = Optimizer(model, settings.optimizer, self.loss_module.precision == torch.float16)
        micro_batch_units = settings.pass_s or DEFAULT_PASS_S[model.device.type]
        self.max_micro_batch_cost = micro_batch_units * modality.length_per_unit
        self.batch_norms = [
            module
            for module in model.modules()
            if isinstance(module, MaskedBatchNorm) and not module.is_frozen
        ]
        self.static_step: StaticStep | None = None
        self.uses_compiled_blocks = False
        self._ddp_module: DistributedDataParallel | None = None
        self._current_micro_batch: Batch | None = None
        self._may_be_in_collective = False

    def prepare(self, worst_case_batches: Sequence[Batch], use_compile: bool = False) -> None:
        """Find a micro-batch size at which `worst_case_batches` fit, check the fast paths, and set up DDP.

        It changes no weight. `use_compile` requests torch.compile for the blocks.
        """
        is_distributed = self.distributed.world_size > 1
        self.model.train()
        with self._preserve_buffers():
            # Adam's two moments and DDP's buckets may not exist yet, so reserve their memory.
            copy_count = 0 if self.optimizer.optimizers[0].state else 2
            if is_distributed:
                copy_count += 1
            reserved = [
                parameter.new_empty(copy_count, *parameter.shape) for parameter in self.optimizer.parameters
            ]
            self._run_trial(worst_case_batches)
            del reserved
            self._synchronize_micro_batch_cost()
            self.optimizer.zero_grad()
            if self.model.device.type == "cuda":
                largest_micro_batch = worst_case_batches[0].split(self.max_micro_batch_cost)[-1]
                self._enable_fast_paths(largest_micro_batch, use_compile)
            if is_distributed and not self.static_step:
                self._wrap_with_ddp()
                # DDP reorders its buckets, and so its sums, after its first use. A resumed run must match.
                self._run_trial(worst_case_batches[:1])
        self.optimizer.zero_grad()

    def update(
        self, batches: Sequence[Batch], example_count: int, step: int, lr_factor: float
    ) -> PendingStep:
        """Take an optimizer step on the mean loss of all ranks' examples.

        Args:
            batches: this rank's part of the step.
            example_count: the number of examples over all ranks.
            step: counted from 1. It seeds dropout and augmentation.
            lr_factor: the fraction of the peak learning rate.
        """
        world_size = self.distributed.world_size
        # DDP divides the gradient by the number of ranks.
        losses = self._compute_gradients(batches, world_size / example_count, step)
        loss_sum = self.distributed.all_reduce_sum(losses.sum())
        if self.static_step:
            self.static_step.average_gradients(world_size)
            is_finite = self.static_step.step_optimizer(lr_factor, loss_sum)
        else:
            is_finite = self.optimizer.step(lr_factor, loss_sum)
        ids = [example_id for batch in batches for example_id in batch.ids]
        return PendingStep(is_finite, loss_sum, losses, ids)

    def split_micro_batches(self, batches: Sequence[Batch], largest_only: bool = False) -> list[Batch]:
        """Split `batches` by `max_micro_batch_cost`. `largest_only` keeps one micro-batch of each batch."""
        splits = [batch.split(self.max_micro_batch_cost) for batch in batches]
        if largest_only:
            return [micro_batches[-1] for micro_batches in splits]
        return [micro_batch for micro_batches in splits for micro_batch in micro_batches]

    def map_micro_batches(
        self, function: Callable[[Batch], Result], batches: Sequence[Batch]
    ) -> list[Result]:
        """Return `function` of each micro-batch, in order. A subclass may call it from several threads."""
        return [function(micro_batch) for micro_batch in self.split_micro_batches(batches)]

    def reshard(self) -> None:
        """Free the parameters that forward passes without a backward pass have gathered, if sharded."""

    def _synchronize_micro_batch_cost(self) -> None:
        """Take the minimum over the ranks."""
        self.max_micro_batch_cost = -self.distributed.all_reduce_max([-self.max_micro_batch_cost])[0]

    def _synchronize_batch_norms(self) -> None:
        for batch_norm in self.batch_norms:
            batch_norm.sum_over_ranks = torch.compiler.disable(self.distributed.all_reduce_sum)

    def _can_retry_step(self) -> bool:
        """False if other ranks may be waiting in a collective of the failed micro-batch."""
        return not self._may_be_in_collective

    def _enable_fast_paths(self, batch: Batch, use_compile: bool) -> None:
        if use_compile:
            log.info("Compiling the model, which takes a minute or two.")
            self.model.compile_blocks(uses_hashed_dropout=uses_fast_paths(self.model.device))
        if not uses_fast_paths(self.model.device):
            self.uses_compiled_blocks = use_compile
            return
        if self._supports_static_step():
            self.static_step = create_static_step(self.loss_module, self.optimizer, batch)
            (has_failed_on_any_rank,) = self.distributed.all_reduce_max([self.static_step is None])
            if has_failed_on_any_rank:
                self.static_step = None
        # A static step's check includes the compiled blocks.
        self.uses_compiled_blocks = use_compile and (
            self.static_step is not None or verify_compiled_blocks(self.loss_module, self.optimizer, batch)
        )

    def _supports_static_step(self) -> bool:
        # Activation checkpointing saves and restores the random state on the host.
        if self.settings.activation_checkpointing:
            return False
        if self.distributed.world_size == 1:
            return True
        parameter_count = sum(parameter.numel() for parameter in self.optimizer.parameters)
        return not self.batch_norms and parameter_count <= MAX_DISTRIBUTED_STATIC_PARAMETERS

    def _wrap_with_ddp(self) -> None:
        self._synchronize_batch_norms()
        self._ddp_module = DistributedDataParallel(
            self.loss_module, broadcast_buffers=False, gradient_as_bucket_view=True
        )

    def _run_trial(self, batches: Sequence[Batch]) -> None:
        """Run the largest micro-batch of each batch, reducing the micro-batch size until they fit."""
        self._compute_gradients(batches, loss_weight=1.0, step=0, largest_only=True)

    def _compute_gradients(
        self, batches: Sequence[Batch], loss_weight: float, step: int, largest_only: bool = False
    ) -> Tensor:
        """Set the gradients and return each example's loss. When out of memory, retry with smaller parts."""
        while True:
            if self.static_step:
                self.static_step.zero_gradients()
            else:
                self.optimizer.zero_grad()
            self._seed_generator(step)
            micro_batches = self.split_micro_batches(batches, largest_only)
            try:
                with torch.compiler.set_stance("default" if self.uses_compiled_blocks else "force_eager"):
                    return torch.cat(
                        [
                            self._run_backward(micro_batch, loss_weight, is_last=index == len(micro_batches))
                            for index, micro_batch in enumerate(micro_batches, 1)
                        ]
                    )
            except torch.OutOfMemoryError:
                pass  # The exception holds the failed micro-batch's memory until this block is left.
            if self.static_step and self.static_step.graphs.is_enabled:
                log.info("Out of memory; continuing without CUDA graphs.")
                self.static_step.graphs.disable()
            else:
                self._halve_micro_batches()

    def _run_backward(self, batch: Batch, loss_weight: float, is_last: bool) -> Tensor:
        """Accumulate one micro-batch's gradient, and return each example's loss."""
        ddp_module = self._ddp_module
        self._current_micro_batch = batch
        self._may_be_in_collective = bool(ddp_module and self.batch_norms)
        if self.static_step:
            return self.static_step.accumulate_gradients(batch, loss_weight)
        module: nn.Module = ddp_module or self.loss_module
        with ddp_module.no_sync() if ddp_module and not is_last else nullcontext():
            losses = module(batch).losses
            self._may_be_in_collective |= bool(ddp_module and is_last)
            self.optimizer.scaler.scale(losses.sum() * loss_weight).backward()
        return losses.detach()[: len(batch.ids)]

    def _halve_micro_batches(self) -> None:
        """Reduce `max_micro_batch_cost` after the current micro-batch has run out of memory."""
        batch, modality = self._current_micro_batch, self.modality
        assert batch
        if batch.row_count == 1:
            raise UserError(
                f"Out of memory: the {modality.example_name} {', '.join(map(repr, batch.ids))} has "
                f"{modality.format_length(batch.row_cost)}, and does not fit even in a batch of one. "
                + modality.long_example_hint
            )
        self.max_micro_batch_cost = (batch.row_count + 1) // 2 * batch.row_cost
        if not self._can_retry_step():
            raise UserError(
                "Out of memory during a collective operation of the GPUs, where the batch cannot be split. "
                + modality.micro_batch_hint.format(size=self.max_micro_batch_cost / modality.length_per_unit)
            )
        log.info(
            "Out of memory; reducing micro-batches to %s. The batch of each step is unchanged.",
            modality.format_length(self.max_micro_batch_cost),
        )

    def _seed_generator(self, step: int) -> None:
        """Seed each step from its number, so that a resumed run repeats an uninterrupted one."""
        device = self.model.device
        is_cuda = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        generator.manual_seed(self._compute_seed(step, self.distributed.rank))

    def _compute_seed(self, step: int, part_index: int) -> int:
        return int(np.random.SeedSequence([self.settings.seed, step, part_index]).generate_state(1)[0])

    @contextmanager
    def _preserve_buffers(self) -> Iterator[None]:
        """Restore the model's buffers, such as batch norm's statistics, after the block."""
        saved_values = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        yield
        for buffer, value in saved_values:
            buffer.copy_(value)
