"""The floating-point precision of inference."""

import copy
import math
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from voxmake.config.decoding import Precision
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.kernels.selection import enable_triton_kernels
from voxmake.utils.devices import supports_triton
from voxmake.utils.errors import UserError
from voxmake.utils.fast_gpu import uses_fast_paths

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

Model = TypeVar("Model", bound=TrainableModel)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, HALF_DTYPES.get(precision), enabled=precision in HALF_DTYPES)


def prepare_model(model: Model, device: torch.device, precision: Precision) -> Model:
    """Move `model` to `device`. For half precision, return a copy there, which must run under `autocast`.

    The copy stores the weights of its linear layers in half precision, which autocast would otherwise
    cast at every call, and as a fast path uses the Triton kernels. `model` is unchanged.
    """
    if not (dtype := HALF_DTYPES.get(precision)):
        return model.to(device)
    half_parameters = {
        parameter
        for module in model.modules()
        if isinstance(module, nn.Linear)
        for parameter in module.parameters(recurse=False)
    }
    # `deepcopy` takes these from its memo, so no second fp32 copy is made.
    replacements = {
        id(parameter): nn.Parameter(
            parameter.detach().to(device).to(dtype if parameter in half_parameters else parameter.dtype),
            requires_grad=False,
        )
        for parameter in model.parameters()
    }
    half_model = copy.deepcopy(model, replacements).to(device)
    if uses_fast_paths(device) and supports_triton(device):
        with torch.no_grad():
            enable_triton_kernels(half_model, dtype)
    return half_model


def check_scores(scores: Iterable[float], precision: Precision) -> None:
    """Raise UserError if a score is NaN, which is the result of an overflow anywhere in the model."""
    if any(map(math.isnan, scores)):
        hint = "Check its weights." if precision == "fp32" else "Use --precision fp32, or check its weights."
        raise UserError(f"The model's output is not a number in {precision}. {hint}")
