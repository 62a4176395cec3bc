"""The subsampler's first convolution with its bias and ReLU, as one product of patches and filters.

Its output is the largest tensor of a pass. The forward kernel writes it once. The backward kernel reads its
gradient once, and recomputes the ReLU's mask from the features.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

# A patch is 3 x 3 features, then a constant 1 for the bias, then zeros up to the smallest tensor-core size.
PATCH_SIZE = 16
TILE_PATCHES = 64
MAX_TILE_CHANNELS = 128
# In the backward pass, a program sums this many tiles.
TILES_PER_PROGRAM = 32


def convolve_first(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Map `features` (B, T, bins) to (B, T', bins', C) by `weight` (C, 1, 3, 3) with stride 2, and a ReLU.

    `features` get no gradient.
    """
    filters = torch.cat((weight.flatten(1).T, bias[None]))
    return _FirstConv.apply(features.contiguous(), F.pad(filters, (0, 0, 0, PATCH_SIZE - len(filters))))


class _FirstConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(features, filters)
        row_count, frame_count, bin_count = features.shape
        output = features.new_empty(row_count, (frame_count - 1) // 2, (bin_count - 1) // 2, filters.size(1))
        grid, sizes = _get_launch_sizes(features, output, 1)
        _convolve_patches[grid](features, filters, output, *sizes)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        features, filters = ctx.saved_tensors
        grid, sizes = _get_launch_sizes(features, gradients[0], TILES_PER_PROGRAM)
        sums = filters.new_empty((grid[0], *filters.shape), dtype=torch.float32)
        _differentiate_patches[grid](
            features, filters, gradients[0].contiguous(), sums, *sizes, TILES_PER_PROGRAM
        )
        return None, sums.sum(0).to(filters.dtype)


def _get_launch_sizes(
    features: Tensor, output: Tensor, tiles_per_program: int
) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid, and the size arguments that both kernels take."""
    patch_count, channel_count = output[..., 0].numel(), output.size(3)
    tile_channels = min(MAX_TILE_CHANNELS, max(PATCH_SIZE, triton.next_power_of_2(channel_count)))
    grid = (
        triton.cdiv(patch_count, TILE_PATCHES * tiles_per_program),
        triton.cdiv(channel_count, tile_channels),
    )
    return grid, (patch_count, *features.shape[1:], channel_count, TILE_PATCHES, tile_channels)


@triton.jit
def _load_patches(features, patches, patch_count, frame_count, BINS: tl.constexpr):
    output_frames, output_bins = (frame_count - 1) // 2, (BINS - 1) // 2
    row, frame = patches // output_bins // output_frames, patches // output_bins % output_frames
    corners = (row * frame_count + 2 * frame) * BINS + 2 * (patches % output_bins)
    taps = tl.arange(0, 16)[None, :]
    is_valid = (patches[:, None] < patch_count) & (taps < 9)
    values = tl.load(features + corners[:, None] + taps // 3 * BINS + taps % 3, is_valid, 0.0)
    return tl.where(taps == 9, 1.0, values).to(values.dtype)


@triton.jit(do_not_specialize=["patch_count", "frame_count"])
def _convolve_patches(
    features,
    filters,
    output,
    patch_count,
    frame_count,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PATCHES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    patches = tl.program_id(0) * PATCHES + tl.arange(0, PATCHES)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = tl.load(filters + tl.arange(0, 16)[:, None] * CHANNELS + channels, channels < CHANNELS, 0.0)
    inputs = _load_patches(features, patches, patch_count, frame_count, BINS)
    activations = tl.maximum(tl.dot(inputs, weights.to(inputs.dtype)), 0.0, tl.PropagateNan.ALL)
    is_valid = (patches[:, None] < patch_count) & (channels < CHANNELS)
    tl.store(output + patches.to(tl.int64)[:, None] * CHANNELS + channels, activations, is_valid)


@triton.jit(do_not_specialize=["patch_count", "frame_count"])
def _differentiate_patches(
    features,
    filters,
    gradient,
    sums,
    patch_count,
    frame_count,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PATCHES: tl.constexpr,
    BLOCK: tl.constexpr,
    TILES: tl.constexpr,
):
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    filter_offsets = tl.arange(0, 16)[:, None] * CHANNELS + channels
    weights = tl.load(filters + filter_offsets, channels < CHANNELS, 0.0).to(features.dtype.element_ty)
    total = tl.zeros((16, BLOCK), tl.float32)
    for tile in range(TILES):
        patches = (tl.program_id(0) * TILES + tile) * PATCHES + tl.arange(0, PATCHES)
        inputs = _load_patches(features, patches, patch_count, frame_count, BINS)
        is_valid = (patches[:, None] < patch_count) & (channels < CHANNELS)
        incoming = tl.load(gradient + patches.to(tl.int64)[:, None] * CHANNELS + channels, is_valid, 0.0)
        passed = tl.where(tl.dot(inputs, weights) > 0, incoming, 0.0).to(inputs.dtype)
        total = tl.dot(tl.trans(inputs), passed, total)
    tl.store(sums + tl.program_id(0) * 16 * CHANNELS + filter_offsets, total, channels < CHANNELS)
