"""A training step whose tensors keep their shapes and addresses, so that CUDA graphs can replay it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from voxmake.data.batch import Batch, BatchSpec
from voxmake.training.cuda_graphs import GraphCache
from voxmake.training.loss import LossModule
from voxmake.training.optimizer import Optimizer
from voxmake.training.shape_buckets import ShapeBuckets

# Vectorised kernels need a tensor to start at a multiple of this many elements.
ALIGNMENT = 8


class StaticStep:
    """Accumulates the gradients of micro-batches in one flat buffer, then steps the optimiser.

    Under mixed precision, the linear layers run on half-precision copies of their parameters. The values
    are those of autocast, but a few kernels make all copies, where autocast launches two for each tensor.
    """

    def __init__(self, loss_module: LossModule[Any], optimizer: Optimizer) -> None:
        self.loss_module = loss_module
        self.optimizer = optimizer
        self.buckets = ShapeBuckets.from_model(loss_module.model)
        self.graphs = GraphCache(loss_module.model.device)
        # Rebuilds the current micro-batch from a graph's inputs. The loss reads only its tensors.
        self._batch_spec: BatchSpec[Batch]
        linear_parameters = {
            parameter
            for module in loss_module.modules()
            if loss_module.precision and isinstance(module, nn.Linear)
            for parameter in module.parameters()
            if parameter.requires_grad and parameter.numel() % ALIGNMENT == 0
        }
        self._cast_parameters: list[Tensor] = [
            tensor for tensor in optimizer.parameters if tensor in linear_parameters
        ]
        self._other_parameters = sorted(
            (tensor for tensor in optimizer.parameters if tensor not in linear_parameters),
            key=lambda tensor: tensor.numel() % ALIGNMENT,
        )
        self._half_copies: dict[str, Tensor] = {
            name: nn.Parameter(torch.empty_like(parameter, dtype=loss_module.precision))
            for name, parameter in loss_module.named_parameters()
            if parameter in linear_parameters
        }
        parameters = self._cast_parameters + self._other_parameters
        sizes = [parameter.numel() for parameter in parameters]
        self._flat_gradient = parameters[0].new_zeros(sum(sizes))
        self.gradients = {
            parameter: gradient.view_as(parameter)
            for parameter, gradient in zip(parameters, self._flat_gradient.split(sizes), strict=True)
        }

    def zero_gradients(self) -> None:
        self._flat_gradient.zero_()

    def accumulate_gradients(self, batch: Batch, weight: float) -> Tensor:
        """Add the gradient of `weight` times the batch's summed loss. Returns each utterance's loss."""
        self._batch_spec, tensors = self.buckets.pad_batch(batch).flatten()
        losses = self.graphs.call(self._run_backward, self._flat_gradient.new_full((), weight), *tensors)
        return losses[: len(batch.ids)]

    def check_is_asynchronous(self, batch: Batch) -> None:
        """Raise a RuntimeError if a pass waits for the device, which would break a capture."""
        self._batch_spec, tensors = self.buckets.pad_batch(batch).flatten()
        with _forbid_synchronization():
            self._run_backward(self._flat_gradient.new_zeros(()), *tensors)

    def average_gradients(self, world_size: int) -> None:
        """Average over all ranks, as DistributedDataParallel does."""
        if world_size > 1:
            dist.all_reduce(self._flat_gradient.div_(world_size))

    def step_optimizer(self, lr_factor: float, loss: Tensor) -> Tensor:
        """As `Optimizer.step`."""
        inputs = loss.new_full((), lr_factor), loss
        if self.optimizer.scaler.is_enabled():  # The loss scaler keeps part of its state on the host.
            return self._run_optimizer(*inputs)
        return self.graphs.call(self._run_optimizer, *inputs)

    def _run_backward(self, weight: Tensor, *tensors: Tensor) -> Tensor:
        half_copies = list(self._half_copies.values())
        if half_copies:
            with torch.no_grad():
                torch._foreach_copy_(half_copies, self._cast_parameters)
        batch = self._batch_spec.unflatten(tensors)
        losses = torch.func.functional_call(self.loss_module, self._half_copies, (batch,)).losses
        gradients = torch.autograd.grad(
            self.optimizer.scaler.scale(losses.sum() * weight), half_copies + self._other_parameters
        )
        offset = 0
        for group in filter(None, (gradients[: len(half_copies)], gradients[len(half_copies) :])):
            flat = torch.cat([gradient.flatten() for gradient in group])
            self._flat_gradient[offset : offset + len(flat)] += flat
            offset += len(flat)
        return losses.detach()

    def _run_optimizer(self, lr_factor: Tensor, loss: Tensor) -> Tensor:
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        return self.optimizer.step(lr_factor, loss)


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
