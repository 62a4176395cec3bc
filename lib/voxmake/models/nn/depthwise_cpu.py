"""A depthwise convolution for training on one CPU thread, compiled by Numba.

oneDNN generates three kernels for each new length, and its gradients are slow with one channel in a group.
"""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor) -> Tensor:
    """Convolve `x` (B, T, channels) along T with `weight` (channels, 1, K), as zeros beyond `lengths`."""
    return _DepthwiseFunction.apply(x.contiguous(), weight[:, 0].T.contiguous(), bias, lengths)


class _DepthwiseFunction(torch.autograd.Function):
    """`taps` is (K, channels), so that every inner loop runs over adjacent channels."""

    @staticmethod
    def forward(context: Any, x: Tensor, taps: Tensor, bias: Tensor, lengths: Tensor) -> Tensor:
        context.save_for_backward(x, taps, lengths)
        output = torch.empty_like(x)
        _run_forward(*(tensor.detach().numpy() for tensor in (x, taps, bias, lengths, output)))
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, taps, lengths = context.saved_tensors
        output_gradient = gradients[0].contiguous()
        x_gradient, taps_gradient = torch.zeros_like(x), torch.zeros_like(taps)
        tensors = (x, taps, lengths, output_gradient, x_gradient, taps_gradient)
        _run_backward(*(tensor.detach().numpy() for tensor in tensors))
        return x_gradient, taps_gradient, output_gradient.sum((0, 1)), None


@numba.njit(nogil=True, fastmath={"contract"})
def _run_forward(x: Floats, taps: Floats, bias: Floats, lengths: NDArray[np.int64], output: Floats) -> None:
    row_count, frame_count, channel_count = x.shape
    radius = len(taps) // 2
    for row in range(row_count):
        length = min(lengths[row], frame_count)
        for t in range(frame_count):
            for channel in range(channel_count):
                output[row, t, channel] = bias[channel]
            for source in range(max(0, t - radius), min(length, t + radius + 1)):
                tap, frame, total = taps[source - t + radius], x[row, source], output[row, t]
                for channel in range(channel_count):
                    total[channel] += tap[channel] * frame[channel]


@numba.njit(nogil=True, fastmath={"contract"})
def _run_backward(
    x: Floats,
    taps: Floats,
    lengths: NDArray[np.int64],
    output_gradient: Floats,
    x_gradient: Floats,
    taps_gradient: Floats,
) -> None:
    """Add to `x_gradient` and `taps_gradient`."""
    row_count, frame_count, channel_count = x.shape
    radius = len(taps) // 2
    for row in range(row_count):
        for source in range(min(lengths[row], frame_count)):
            frame, frame_gradient = x[row, source], x_gradient[row, source]
            for t in range(max(0, source - radius), min(frame_count, source + radius + 1)):
                gradient = output_gradient[row, t]
                tap, tap_gradient = taps[source - t + radius], taps_gradient[source - t + radius]
                for channel in range(channel_count):
                    frame_gradient[channel] += tap[channel] * gradient[channel]
                for channel in range(channel_count):
                    tap_gradient[channel] += frame[channel] * gradient[channel]
