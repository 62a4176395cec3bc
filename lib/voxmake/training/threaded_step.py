"""Data parallelism over a CPU's threads, for a model too small to gain from parallelism within an operator.

Each thread runs the forward and backward passes of its own rows. The threads meet only twice in a step, and
sleep instead of spinning, so another busy process slows training only by the CPU time that it takes.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from voxmake.data.batch import Batch
from voxmake.models.nn.base import TrainableModel
from voxmake.training.step import Result, TrainStep
from voxmake.utils.thread_generator import seed_thread_generator

# A larger model's operators keep all threads busy, and each thread's copy of the gradient would be costly.
MAX_PARAMETERS = 10_000_000


def prefers_threads(model: TrainableModel) -> bool:
    if model.get_frozen_modules():  # An upstream's hooks would collect the other threads' hidden states too.
        return False
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return model.device.type == "cpu" and torch.get_num_threads() > 1 and parameter_count <= MAX_PARAMETERS


class ThreadedTrainStep(TrainStep):
    """Within `reserve_threads`, divides each micro-batch's rows among PyTorch's number of threads."""

    _executor: ThreadPoolExecutor | None = None
    _thread_count = 1
    _parameter_views: Sequence[Tensor] = ()

    @contextmanager
    def reserve_threads(self, trial_batch: Batch) -> Iterator[None]:
        """Start the threads, unless a pass over `trial_batch` shows that the model cannot use them."""
        self._thread_count = torch.get_num_threads()
        # To create a gradient accumulator, PyTorch takes the GIL while it holds the parameter's mutex, which
        # deadlocks with a thread that indexes the parameter. A view keeps the existing accumulator alive.
        self._parameter_views = [parameter.view_as(parameter) for parameter in self.optimizer.parameters]
        with ThreadPoolExecutor(self._thread_count, "voxmake-step", _initialize_thread) as executor:
            try:
                if self._supports_threads(executor, trial_batch):
                    torch.set_num_threads(1)
                    self._set_executor(executor)
                yield
            finally:
                self._set_executor(None)
                self._parameter_views = ()
                torch.set_num_threads(self._thread_count)

    def map_micro_batches(
        self, function: Callable[[Batch], Result], batches: Sequence[Batch]
    ) -> list[Result]:
        if not self._executor:
            return super().map_micro_batches(function, batches)
        return list(self._executor.map(function, self._split_among_threads(batches)))

    def _set_executor(self, executor: ThreadPoolExecutor | None) -> None:
        self._executor = executor
        self.optimizer.set_executor(executor, self._thread_count if executor else 1)

    def _split_among_threads(self, batches: Sequence[Batch]) -> list[Batch]:
        """The parts that run at once cost no more than one micro-batch."""
        max_cost = self.max_micro_batch_cost / self._thread_count
        return [part for batch in batches for part in batch.split(max_cost, self._thread_count)]

    def _supports_threads(self, executor: ThreadPoolExecutor, batch: Batch) -> bool:
        """False if concurrent passes would share state, and so would depend on their timing."""
        if self.settings.activation_checkpointing or self.settings.profile or self.batch_norms:
            return False
        # Attention dropout and third-party layers draw from the default generator.
        self.model.train()
        state = torch.get_rng_state()
        with self._preserve_buffers():
            executor.submit(self._run_part, 1.0, 0, batch).result()
        return torch.equal(state, torch.get_rng_state())

    def _compute_gradients(
        self, batches: Sequence[Batch], loss_weight: float, step: int, largest_only: bool = False
    ) -> Tensor:
        if not self._executor:
            return super()._compute_gradients(batches, loss_weight, step, largest_only)
        parts = self._split_among_threads(batches)
        seeds = [self._compute_seed(step, index) for index in range(len(parts))]
        results = self._executor.map(partial(self._run_part, loss_weight), seeds, parts)
        # The sum is in the order of the parts, whichever thread finishes first.
        losses, total = next(results)
        for part_losses, gradients in results:
            losses = torch.cat((losses, part_losses))
            torch._foreach_add_(total, gradients)
        for parameter, gradient in zip(self.optimizer.parameters, total, strict=True):
            parameter.grad = gradient
        return losses

    def _run_part(self, loss_weight: float, seed: int, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """Return the loss of each example, and the gradient of each parameter."""
        seed_thread_generator(seed)
        parameters = self.optimizer.parameters
        losses = self.loss_module(batch).losses
        gradients = torch.autograd.grad(losses.sum() * loss_weight, parameters, materialize_grads=True)
        # Autograd can return views and other strides, while the fused optimizers need the parameters' own.
        return losses.detach()[: len(batch.ids)], [
            torch.empty_like(parameter).copy_(gradient)
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]


def _initialize_thread() -> None:
    torch.get_num_threads()  # PyTorch resets a thread's count when it first reads it.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
