"""The switch for the GPU fast paths that docs/gpu.md lists. They are opt-in until they have run on a GPU."""

import os

import torch

from voxmake.utils.errors import UserError

FAST_GPU_VARIABLE = "VOXMAKE_FAST_GPU"


def uses_fast_paths(device: torch.device) -> bool:
    value = os.getenv(FAST_GPU_VARIABLE) or "0"
    if value not in ("0", "1"):
        raise UserError(
            f"{FAST_GPU_VARIABLE} is {value!r}. Set it to 1 to enable the GPU fast paths, or to 0."
        )
    return value == "1" and device.type == "cuda"
