"""Random weights that both sides draw on their own device, so that no checkpoint passes between them."""

import math
import zlib

import torch

# Many frames are then blank, as a trained model's are.
BLANK_BIAS = 2.0


def draw_weight(name: str, shape: tuple[int, ...], device: str) -> torch.Tensor:
    """The parameter that ESPnet calls `name`, seeded by that name."""
    weight = torch.zeros(shape, device=device)
    if len(shape) > 1:
        bound = math.prod(shape[1:]) ** -0.5
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        weight.uniform_(-bound, bound, generator=generator)
    elif name.endswith("weight"):  # a layer norm's gain
        weight.fill_(1.0)
    elif name == "ctc.ctc_lo.bias":
        weight[0] = BLANK_BIAS
    return weight
