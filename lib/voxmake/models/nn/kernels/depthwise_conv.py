"""Depthwise convolution over time, on (B, T, C) and without reading the padding."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_FRAMES = 32
TILE_CHANNELS = 128
# For the filter's gradient, a program sums over this many frames.
SUMMED_FRAMES = 64
# The gradient of a longer filter does not fit in the registers.
MAX_KERNEL_SIZE = 64


def convolve_depthwise(x: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor) -> Tensor:
    """Convolve `x` (B, T, C) with `weight` (C, 1, K). Frames past `lengths` are read and written as zero."""
    taps_and_bias = torch.cat((weight[:, 0].T, bias[None])).float()
    return _run_convolution(x.contiguous(), taps_and_bias, lengths, False)


def _get_grid(x: Tensor, frames_per_program: int) -> tuple[int, int, int]:
    row_count, frame_count, channel_count = x.shape
    return row_count, triton.cdiv(frame_count, frames_per_program), triton.cdiv(channel_count, TILE_CHANNELS)


@torch.library.custom_op("voxmake::depthwise_conv", mutates_args=())
def _run_convolution(x: Tensor, filters: Tensor, lengths: Tensor, is_transposed: bool) -> Tensor:
    """`filters` (K + 1, C) holds the taps, then the bias. The transposed convolution has no bias."""
    output = x.new_empty(x.shape)
    sizes = *x.shape[1:], len(filters) - 1, TILE_FRAMES, TILE_CHANNELS
    _convolve_tile[_get_grid(x, TILE_FRAMES)](
        x.contiguous(), filters.contiguous(), lengths, output, *sizes, is_transposed
    )
    return output


@torch.library.custom_op("voxmake::depthwise_conv_filter_gradient", mutates_args=())
def _compute_filter_gradient(gradient: Tensor, x: Tensor, lengths: Tensor, tap_count: int) -> Tensor:
    grid = _get_grid(x, SUMMED_FRAMES)
    sums = x.new_empty((grid[0] * grid[1], tap_count + 1, x.size(2)), dtype=torch.float32)
    sizes = *x.shape[1:], tap_count, SUMMED_FRAMES, TILE_CHANNELS, triton.next_power_of_2(tap_count)
    _correlate_frames[grid](gradient.contiguous(), x.contiguous(), lengths, sums, *sizes)
    return sums.sum(0)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
    x, filters, lengths = ctx.saved_tensors
    of_input = _run_convolution(gradient, filters, lengths, True)
    return of_input, _compute_filter_gradient(gradient, x, lengths, filters.size(0) - 1), None, None


_run_convolution.register_autograd(_compute_gradients, setup_context=_save_inputs)
_run_convolution.register_fake(lambda x, *_: x.new_empty(x.shape))
_compute_filter_gradient.register_fake(
    lambda gradient, x, lengths, tap_count: x.new_empty((tap_count + 1, x.size(2)), dtype=torch.float32)
)


@triton.jit(do_not_specialize=["frame_count"])
def _convolve_tile(
    x,
    filters,
    lengths,
    output,
    frame_count,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    FRAMES: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
):
    row = tl.program_id(0)
    frames = tl.program_id(1) * FRAMES + tl.arange(0, FRAMES)[:, None]
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    length, is_channel = tl.load(lengths + row).to(tl.int32), channels < CHANNELS
    offsets = (row.to(tl.int64) * frame_count + frames) * CHANNELS + channels
    # Loading a filter's row for each frame keeps it in the tile's layout. The compiler merges the loads.
    filter_pointers = tl.broadcast_to(filters + channels, (FRAMES, BLOCK))
    total = tl.zeros((FRAMES, BLOCK), tl.float32)
    if not IS_TRANSPOSED:
        total += tl.load(filter_pointers + TAPS * CHANNELS, is_channel, 0.0)
    for tap in range(TAPS):
        shift = TAPS // 2 - tap if IS_TRANSPOSED else tap - TAPS // 2
        is_valid = is_channel & (frames + shift >= 0) & (frames + shift < length)
        inputs = tl.load(x + offsets + shift * CHANNELS, is_valid, 0.0).to(tl.float32)
        total += inputs * tl.load(filter_pointers + tap * CHANNELS, is_channel, 0.0)
    tl.store(output + offsets, tl.where(frames < length, total, 0.0), is_channel & (frames < frame_count))


@triton.jit(do_not_specialize=["frame_count"])
def _correlate_frames(
    gradient,
    x,
    lengths,
    sums,
    frame_count,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    FRAMES: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
):
    row, start = tl.program_id(0), tl.program_id(1) * FRAMES
    taps = tl.arange(0, PADDED_TAPS)[:, None]
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    length, is_channel = tl.load(lengths + row).to(tl.int32), channels < CHANNELS
    offsets = (row.to(tl.int64) * frame_count + start) * CHANNELS + channels
    of_taps = tl.zeros((PADDED_TAPS, BLOCK), tl.float32)
    of_bias = tl.zeros((1, BLOCK), tl.float32)
    for index in tl.range(FRAMES, loop_unroll_factor=4):
        incoming = tl.load(gradient + offsets + index * CHANNELS, is_channel & (start + index < length), 0.0)
        shifts = index + taps - TAPS // 2
        is_valid = is_channel & (start + shifts >= 0) & (start + shifts < length)
        of_taps += tl.load(x + offsets + shifts * CHANNELS, is_valid, 0.0).to(tl.float32) * incoming
        of_bias += incoming
    sums += (row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * (TAPS + 1) * CHANNELS + channels
    tl.store(sums + taps * CHANNELS, of_taps, is_channel & (taps < TAPS))
    tl.store(sums + TAPS * CHANNELS, of_bias, is_channel)
