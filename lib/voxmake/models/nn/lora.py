"""Low-rank adaptation (Hu et al., 2022): a frozen linear layer plus a trained update of low rank."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.training import LoraSettings


class LoraLinear(nn.Module):
    """Computes `base` with the weight `base.weight + lora_scale * lora_up @ lora_down`, initially its own."""

    lora_scale: Tensor

    def __init__(self, base: nn.Linear, settings: LoraSettings) -> None:
        super().__init__()
        self.base = base
        bound = base.in_features**-0.5
        self.lora_down = nn.Parameter(torch.empty(settings.rank, base.in_features).uniform_(-bound, bound))
        self.lora_up = nn.Parameter(torch.zeros(base.out_features, settings.rank))
        # As a buffer, it lets `merge_lora` work on a state dict alone.
        self.register_buffer("lora_scale", torch.tensor(settings.alpha / settings.rank))

    def forward(self, x: Tensor) -> Tensor:
        """The matrices are applied in turn, so that no gradient has the size of the weight."""
        return self.base(x) + F.linear(F.linear(x, self.lora_down) * self.lora_scale, self.lora_up)

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight and does not call it, as WavLM's attention does."""
        return _merge_weight(self.base.weight, self.lora_scale, self.lora_up, self.lora_down)

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


def add_lora(module: nn.Module, settings: LoraSettings) -> list[nn.Parameter]:
    """Wrap each trainable linear layer within `module` in a `LoraLinear`. Returns the new parameters."""
    parameters = []
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and child.weight.requires_grad:
                adapted = LoraLinear(child, settings)
                setattr(parent, name, adapted)
                parameters += [adapted.lora_down, adapted.lora_up]
    return parameters


def merge_lora(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the state dict of a model with `LoraLinear` layers to that of an equivalent one without."""
    merged = dict(state)
    for prefix in [name.removesuffix("lora_scale") for name in state if name.endswith(".lora_scale")]:
        names = "base.weight", "lora_scale", "lora_up", "lora_down"
        merged[f"{prefix}weight"] = _merge_weight(*(merged.pop(prefix + name) for name in names))
        if f"{prefix}base.bias" in merged:
            merged[f"{prefix}bias"] = merged.pop(f"{prefix}base.bias")
    return merged


def _merge_weight(weight: Tensor, scale: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return weight + (scale * up) @ down
