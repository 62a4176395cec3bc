"""Checks compiled blocks and CUDA graphs against the eager pass, on the GPU that will train with them."""

import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from voxmake.data.batch import Batch
from voxmake.training.loss import LossModule
from voxmake.training.optimizer import Optimizer
from voxmake.training.static_step import StaticStep

log = logging.getLogger(__name__)

# Of the gradient's norm. Half-precision rounding gives about a tenth of this.
MAX_RELATIVE_ERROR = 0.1


def create_static_step(loss_module: LossModule[Any], optimizer: Optimizer, batch: Batch) -> StaticStep | None:
    """A static step whose replayed graph gives the eager gradient for `batch`, or None."""
    created: list[StaticStep] = []

    def check_replay() -> None:
        step = StaticStep(loss_module, optimizer)
        weight = 1 / len(batch.ids)
        expected = _compute_eager_gradients(loss_module, optimizer, step.buckets.pad_batch(batch))
        step.accumulate_gradients(batch, weight)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            step.check_is_asynchronous(batch)
        step.zero_gradients()
        torch.cuda.manual_seed(0)
        step.accumulate_gradients(batch, weight)
        _check_gradients([step.gradients[parameter] for parameter in optimizer.parameters], expected)
        created.append(step)

    return created[0] if _passes_check(check_replay, "CUDA graphs") else None


def verify_compiled_blocks(loss_module: LossModule[Any], optimizer: Optimizer, batch: Batch) -> bool:
    """Whether the compiled blocks give the eager gradient for `batch`."""

    def check_blocks() -> None:
        expected = _compute_eager_gradients(loss_module, optimizer, batch)
        _check_gradients(_compute_gradients(loss_module, optimizer, batch), expected)

    return _passes_check(check_blocks, "torch.compile")


def _passes_check(check: Callable[[], None], feature: str) -> bool:
    try:
        check()
    except Exception as error:  # a mismatch, a synchronisation, or whatever the compiler raises
        reason = str(error).partition("\n")[0] or type(error).__name__
        log.warning("Training without %s, as the start-up check failed: %s", feature, reason)
        log.debug("The check's traceback:", exc_info=True)
        return False
    return True


def _compute_eager_gradients(
    loss_module: LossModule[Any], optimizer: Optimizer, batch: Batch
) -> Sequence[Tensor]:
    with torch.compiler.set_stance("force_eager"):
        return _compute_gradients(loss_module, optimizer, batch)


def _compute_gradients(loss_module: LossModule[Any], optimizer: Optimizer, batch: Batch) -> Sequence[Tensor]:
    """With one seed, every path draws the same augmentation and dropout masks."""
    torch.cuda.manual_seed(0)
    loss = loss_module(batch).losses.sum() / len(batch.ids)
    return torch.autograd.grad(optimizer.scaler.scale(loss), optimizer.parameters)


def _check_gradients(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    error_norms = torch.stack([torch.dist(*pair) for pair in zip(actual, expected, strict=True)])
    relative_error = float(error_norms.norm() / torch.nn.utils.get_total_norm(expected))
    log.debug("The gradient differs from the eager one by %.2g of its norm.", relative_error)
    if not relative_error <= MAX_RELATIVE_ERROR:
        raise ArithmeticError(f"the gradient differs from the eager one by {relative_error:.2g} of its norm")
