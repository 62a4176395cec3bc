"""Faster equivalents of PyTorch's operators for eager execution on a CPU, and the conditions for each.

A layer tests the condition at every call, because it depends on the input's device and size, and on whether
the call is being traced for compilation or export.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.utils.thread_generator import get_thread_generator

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN prepares a kernel for each new shape, which only a matrix product of this size amortizes.
MIN_ONEDNN_MULTIPLICATIONS = 50_000_000
# From this channel count up, AVX2 convolutions take twice as long as the equivalent matrix products.
MIN_MATMUL_CHANNELS = 96
# Small enough to stay in the cache, and large enough to amortize the packing of the weights.
PATCH_CHUNK_SIZE = 768
# A smaller input does not repay the seconds that Numba takes to start.
MIN_NUMBA_DEPTHWISE_SIZE = 50_000


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether `x` is on a CPU with no compiler tracing it, where PyTorch often selects a slow kernel."""
    return x.is_cpu and not torch.compiler.is_compiling()


def prefers_onednn_linear(x: Tensor, output_size: int) -> bool:
    return HAS_AVX512 and is_eager_on_cpu(x) and x.numel() * output_size >= MIN_ONEDNN_MULTIPLICATIONS


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` as a 1x1 convolution, which PyTorch dispatches to the faster oneDNN."""
    output_size, input_size = weight.shape
    image = x.reshape(1, 1, -1, input_size).permute(0, 3, 1, 2)
    # The dilation has no effect on the result, but without it PyTorch skips oneDNN on a single thread.
    output = F.conv2d(image, weight[:, :, None, None], bias, dilation=(2, 1))
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], output_size)


def apply_dropout(x: Tensor, probability: float) -> Tensor:
    """Dropout in which each 64-bit random number serves four elements, as sampling is most of the cost."""
    random_bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64)
    random_bits.random_(-(2**63), None, generator=get_thread_generator())
    levels = random_bits.view(torch.int16)[: x.numel()].view(x.shape)
    dropped_level_count = int(probability * 2**16)
    keep_mask = levels.ge_(dropped_level_count - 2**15).to(x.dtype)
    return x * keep_mask.mul_(2**16 / (2**16 - dropped_level_count))


def prefers_matmul_convolution(features: Tensor, channel_count: int) -> bool:
    return channel_count >= MIN_MATMUL_CHANNELS and is_eager_on_cpu(features) and not HAS_AVX512


def convolve_twice_by_matmul(features: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """Apply two unpadded 3x3 convolutions, each with a ReLU, to `features` (B, T, bins).

    Returns (B, T', bins', channels). `first` has one input channel, so it is cheap enough to be recomputed
    for each patch that `second` reads.
    """
    patches = features
    for conv in (first, second):
        stride = conv.stride[0]
        patches = patches.unfold(1, 3, stride).unfold(2, 3, stride)
    # (B, T', bins', 3, 3 of the second kernel, 3, 3 of the first kernel)
    patches = patches.permute(0, 1, 2, 5, 6, 3, 4)
    # A column of ones folds the first bias into the product, which saves two passes over its output.
    inputs = F.pad(patches.reshape(-1, 9, 9), (0, 1), value=1.0)
    first_weight = torch.cat((first.weight.flatten(1).T, cast(Tensor, first.bias)[None]))
    second_weight = second.weight.permute(0, 2, 3, 1).flatten(1)
    outputs = [
        F.linear((chunk @ first_weight).relu_().flatten(1), second_weight, second.bias).relu_()
        for chunk in inputs.split(PATCH_CHUNK_SIZE)
    ]
    return torch.cat(outputs).unflatten(0, patches.shape[:3])


def prefers_numba_depthwise(x: Tensor) -> bool:
    """Whether `depthwise_cpu` is faster than `convolve_depthwise`. It uses only one thread."""
    is_supported = is_eager_on_cpu(x) and x.dtype == torch.float32 and torch.get_num_threads() == 1
    return is_supported and x.requires_grad and x.numel() >= MIN_NUMBA_DEPTHWISE_SIZE


def convolve_depthwise(x: Tensor, conv: nn.Conv1d) -> Tensor:
    """Apply the depthwise `conv` along T of `x` (B, T, channels), on any device.

    As a channels-last image, `x` needs no transposing copy and gets the fast kernels. oneDNN is fastest along
    an image's width, but has a fast gradient only for a kernel along its height.
    """
    half_kernel_size = conv.kernel_size[0] // 2
    if conv.training and is_eager_on_cpu(x):
        singleton_dim, padding = 3, (half_kernel_size, 0)
    else:
        singleton_dim, padding = 2, (0, half_kernel_size)
    image = x.unsqueeze(singleton_dim - 1).permute(0, 3, 1, 2)
    output = F.conv2d(
        image, conv.weight.unsqueeze(singleton_dim), conv.bias, padding=padding, groups=conv.groups
    )
    return output.squeeze(singleton_dim).transpose(1, 2)
