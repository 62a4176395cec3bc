"""Xavier initialization, for recipes that set `train.init: xavier`."""

import torch
from torch import nn

from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.layers import Linear


@torch.no_grad()
def init_xavier(model: AsrModel) -> None:
    """Give linear and convolutional layers uniform Xavier weights and zero biases, except pretrained ones."""
    for submodule in model.get_randomly_initialized_modules():
        for layer in submodule.modules():
            if not isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                continue
            # Each projection of a fused matrix has its own fan-out, as ESPnet stores them separately.
            fused_count = layer.fused_count if isinstance(layer, Linear) else 1
            for weight in layer.weight.chunk(fused_count):
                nn.init.xavier_uniform_(weight)
            if layer.bias is not None:
                layer.bias.zero_()
