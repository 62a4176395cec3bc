"""The optimizers of a run, and their learning rate schedule."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmake.config.training import OptimizerSettings
from voxmake.models.nn.base import TrainableModel
from voxmake.training.muon import Muon
from voxmake.training.shards import clip_gradient_norm

# Low enough that float16 seldom overflows at the start. It doubles after every 2,000 finite steps.
INITIAL_LOSS_SCALE = 1024.0


def compute_lr_factor(settings: OptimizerSettings, step: int, completed_fraction: float) -> float:
    """Return the fraction of the peak learning rate at `step`, which counts from 1."""
    warmup = step / settings.warmup_steps
    if settings.warmup_knees and warmup < 1:
        steps, lr_factors = zip((0, 0.0), *settings.warmup_knees, (settings.warmup_steps, 1.0), strict=True)
        warmup = float(np.interp(step, steps, lr_factors))
    if settings.schedule == "inverse_sqrt":
        return warmup if warmup <= 1 else warmup**-0.5
    return min(warmup, 1.0, 2 * (1 - completed_fraction))


class Optimizer:
    """Adam or AdamW, with loss scaling and gradient clipping. For `muon`, Muon takes the block matrices."""

    def __init__(
        self, model: TrainableModel, settings: OptimizerSettings, use_loss_scaling: bool = False
    ) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.scaler = torch.amp.GradScaler(model.device.type, INITIAL_LOSS_SCALE, enabled=use_loss_scaling)
        self.clip_norm = settings.clip_norm
        matrices = model.get_hidden_matrices() if settings.type == "muon" else []
        muon_parameters = set(matrices)
        adam_parameters = [parameter for parameter in self.parameters if parameter not in muon_parameters]
        adam_class = torch.optim.Adam if settings.type == "adam" else torch.optim.AdamW
        self.optimizers: list[torch.optim.Optimizer] = []
        if adam_parameters:
            self.optimizers.append(
                adam_class(
                    adam_parameters,
                    settings.lr,
                    settings.betas,
                    settings.eps,
                    settings.weight_decay,
                    fused=True,
                )
            )
        if matrices:
            self.optimizers.append(
                Muon(matrices, settings.muon_lr, settings.weight_decay, settings.muon_iterations)
            )

    def step(self, lr_factor: float | Tensor, loss: Tensor) -> Tensor:
        """Apply and clear the gradients. Returns whether they and the loss were finite.

        If not, the weights are unchanged. The device decides that, so the host need not wait for it.
        In a CUDA graph, `lr_factor` is a tensor on the device.
        """
        is_capturing = loss.is_cuda and torch.cuda.is_current_stream_capturing()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        norm = clip_gradient_norm(self.parameters, self.clip_norm)
        is_finite = norm.isfinite() & loss.isfinite()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * lr_factor
                group["capturable"] = is_capturing
            optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            optimizer.step()
        self.scaler.update()
        self.zero_grad()
        return is_finite

    def set_executor(self, executor: Executor | None, thread_count: int = 1) -> None:
        """Let Muon update its matrices concurrently on `executor`, or serially with None."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.executor, optimizer.thread_count = executor, thread_count

    def reset_state(self) -> None:
        """Zero the moments and step counts in place, where a CUDA graph expects them."""
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def allocate_state(self) -> None:
        """Create any state that the first step would, so that a checkpoint can be read into it."""
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.allocate_state()
                continue
            for parameter in optimizer.param_groups[0]["params"]:
                if not optimizer.state[parameter]:
                    optimizer.state[parameter] = {
                        "step": torch.zeros((), device=parameter.device),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }

    def state_dict(self) -> dict[str, Any]:
        return {
            "parts": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, optimizer_state in zip(self.optimizers, state["parts"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        self.load_scaler_state(state["scaler"])

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if state:  # empty if the run started on a device that needs no loss scaling
            self.scaler.load_state_dict(state)
