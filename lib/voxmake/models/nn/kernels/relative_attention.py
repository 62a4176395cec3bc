"""Attention with relative positions, in tiles, so that no (T, T) or (T, 2T - 1) tensor reaches memory.

The position score of query i and key j is that of row T - 1 - i + j of the offsets. A tile of N queries and
N keys therefore spans two consecutive tiles of N offsets. Each query needs a suffix of the first and a prefix
of the second, which together fill N columns, rotated by the query's index. The second tile of offsets is
the first one of the next tile of keys, so each is multiplied once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 64
FORWARD_OPTIONS = {"num_warps": 4, "num_stages": 1}
BACKWARD_OPTIONS = {"num_warps": 4, "num_stages": 1}
# Wider heads do not fit in the registers.
MAX_HEAD_SIZE = 64


def attend_relative_fused(
    content_queries: Tensor,
    position_queries: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    dropout: float,
) -> Tensor:
    """As `attend_relative`, with `lengths` (B,) of at least 1. Outputs past a length are unspecified."""
    # (B, T, heads, D) is the layout of the projections on both sides.
    inputs = [x.transpose(1, 2) for x in (content_queries, position_queries, keys, values, offsets)]
    seed = torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=keys.device) if dropout else lengths
    output, _ = _run_forward(*inputs, lengths, seed, dropout)
    return output.flatten(2)


def _get_launch_sizes(keys: Tensor, dropout: float) -> tuple[tuple[int, int], tuple[int | float, ...]]:
    """The grid, and the scalar arguments that both kernels take."""
    row_count, frame_count, head_count, head_size = keys.shape
    grid = row_count * head_count, triton.cdiv(frame_count, TILE_SIZE)
    padded_head_size = max(16, triton.next_power_of_2(head_size))
    return grid, (frame_count, head_count, head_size, padded_head_size, TILE_SIZE, float(dropout))


def _allocate_outputs(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The attention's output, and each query's log-normaliser (B, heads, T)."""
    row_count, frame_count, head_count, _ = keys.shape
    return keys.new_empty(keys.shape), keys.new_empty(
        (row_count, head_count, frame_count), dtype=torch.float32
    )


def _allocate_gradients(keys: Tensor, offsets: Tensor) -> list[Tensor]:
    """For the five inputs. Those of the keys, values and offsets are sums of atomic additions."""
    of_queries = [keys.new_empty(keys.shape) for _ in range(2)]
    return of_queries + [like.new_zeros(like.shape, dtype=torch.float32) for like in (keys, keys, offsets)]


@torch.library.custom_op("voxmake::relative_attention", mutates_args=())
def _run_forward(
    content_queries: Tensor,
    position_queries: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    seed: Tensor,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    inputs = [x.contiguous() for x in (content_queries, position_queries, keys, values, offsets)]
    outputs = _allocate_outputs(keys)
    grid, sizes = _get_launch_sizes(keys, dropout)
    _attend_tile[grid](*inputs, lengths, seed, *outputs, *sizes, **FORWARD_OPTIONS)
    return outputs


@torch.library.custom_op("voxmake::relative_attention_backward", mutates_args=())
def _run_backward(gradient: Tensor, saved: list[Tensor], dropout: float) -> list[Tensor]:
    """`saved` holds the forward operator's tensor inputs, then its outputs."""
    keys, offsets = saved[2], saved[4]
    gradients = _allocate_gradients(keys, offsets)
    grid, sizes = _get_launch_sizes(keys, dropout)
    inputs = [x.contiguous() for x in (*saved, gradient)]
    _differentiate_tile[grid](*inputs, *gradients, *sizes, **BACKWARD_OPTIONS)
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.dropout = inputs
    ctx.save_for_backward(*tensors, *output)


def _compute_gradients(ctx: Any, gradient: Tensor, _of_normalizers: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _run_backward(gradient, list(ctx.saved_tensors), ctx.dropout)
    return (*(x.to(gradient.dtype) for x in gradients), None, None, None)


_run_forward.register_autograd(_compute_gradients, setup_context=_save_inputs)
_run_forward.register_fake(lambda content_queries, *_: _allocate_outputs(content_queries))
_run_backward.register_fake(lambda gradient, saved, dropout: _allocate_gradients(saved[2], saved[4]))


@triton.jit
def _locate_rows(
    first, count, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr
):
    """The element offsets of TILE rows of one head from row `first`, and which lie in rows [0, count)."""
    rows, columns = first + tl.arange(0, TILE)[:, None], tl.arange(0, PADDED)[None, :]
    return rows * (HEADS * SIZE) + columns, (rows >= 0) & (rows < count) & (columns < SIZE)


@triton.jit
def _merge_position_tiles(first_tile, second_tile, TILE: tl.constexpr):
    """From the scores of two tiles of offsets to those of one tile of keys."""
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    merged = tl.where(rows + columns >= TILE - 1, first_tile, second_tile)
    return tl.gather(merged, (columns + TILE - 1 - rows) % TILE, 1)


@triton.jit
def _draw_dropout_scales(
    seed, first_query, first_key, frame_count, TILE: tl.constexpr, DROPOUT: tl.constexpr
):
    """Hashes each element's index, so that the backward pass finds the same mask."""
    queries = tl.program_id(0) * frame_count + first_query + tl.arange(0, TILE)[:, None]
    bits = (queries * frame_count + first_key + tl.arange(0, TILE)[None, :] + seed).to(tl.uint32)
    bits *= 0x2C1B3C6D
    bits = (bits ^ (bits >> 16)) * 0x297A2D39
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    return tl.where((bits >> 8).to(tl.float32) >= DROPOUT * 2**24, 1 / (1 - DROPOUT), 0.0)


@triton.jit(do_not_specialize=["frame_count"])
def _attend_tile(
    content_queries,
    position_queries,
    keys,
    values,
    offsets,
    lengths,
    seeds,
    output,
    normalizers,
    frame_count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    DROPOUT: tl.constexpr,
):
    row, head, first_query = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(1) * TILE
    base = (row.to(tl.int64) * frame_count * HEADS + head) * SIZE
    length, seed = tl.load(lengths + row).to(tl.int32), tl.load(seeds).to(tl.int32)
    query_index, is_query = _locate_rows(first_query, frame_count, HEADS, SIZE, PADDED, TILE)
    content = tl.load(content_queries + base + query_index, is_query, 0.0)
    position = tl.load(position_queries + base + query_index, is_query, 0.0)
    first_offset, offset_count = frame_count - first_query - TILE, 2 * frame_count - 1
    index, is_valid = _locate_rows(first_offset, offset_count, HEADS, SIZE, PADDED, TILE)
    by_offset = tl.dot(position, tl.trans(tl.load(offsets + head * SIZE + index, is_valid, 0.0)))

    peak = tl.full((TILE,), -1e30, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    weighted = tl.zeros((TILE, PADDED), tl.float32)
    first_key = length * 0
    while first_key < length:
        index, is_valid = _locate_rows(
            first_offset + first_key + TILE, offset_count, HEADS, SIZE, PADDED, TILE
        )
        next_by_offset = tl.dot(position, tl.trans(tl.load(offsets + head * SIZE + index, is_valid, 0.0)))
        index, is_valid = _locate_rows(first_key, length, HEADS, SIZE, PADDED, TILE)
        key_tile = tl.load(keys + base + index, is_valid, 0.0)
        value_tile = tl.load(values + base + index, is_valid, 0.0)
        scores = tl.dot(content, tl.trans(key_tile), _merge_position_tiles(by_offset, next_by_offset, TILE))
        scores = tl.where(first_key + tl.arange(0, TILE)[None, :] < length, scores * SIZE**-0.5, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        if DROPOUT > 0:
            weights *= _draw_dropout_scales(seed, first_query, first_key, frame_count, TILE, DROPOUT)
        weighted = tl.dot(weights.to(value_tile.dtype), value_tile, weighted * decay[:, None])
        peak, by_offset = new_peak, next_by_offset
        first_key += TILE
    tl.store(output + base + query_index, weighted / total[:, None], is_query)
    queries = first_query + tl.arange(0, TILE)
    tl.store(
        normalizers + tl.program_id(0) * frame_count + queries, peak + tl.log(total), queries < frame_count
    )


@triton.jit(do_not_specialize=["frame_count"])
def _differentiate_tile(
    content_queries,
    position_queries,
    keys,
    values,
    offsets,
    lengths,
    seeds,
    output,
    normalizers,
    output_gradient,
    content_gradient,
    position_gradient,
    key_gradient,
    value_gradient,
    offset_gradient,
    frame_count,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
    DROPOUT: tl.constexpr,
):
    row, head, first_query = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(1) * TILE
    base = (row.to(tl.int64) * frame_count * HEADS + head) * SIZE
    length, seed = tl.load(lengths + row).to(tl.int32), tl.load(seeds).to(tl.int32)
    query_index, is_query = _locate_rows(first_query, frame_count, HEADS, SIZE, PADDED, TILE)
    content = tl.load(content_queries + base + query_index, is_query, 0.0)
    position = tl.load(position_queries + base + query_index, is_query, 0.0)
    incoming = tl.load(output_gradient + base + query_index, is_query, 0.0)
    outputs = tl.load(output + base + query_index, is_query, 0.0)
    mean_gradient = tl.sum(incoming.to(tl.float32) * outputs.to(tl.float32), 1)
    queries = first_query + tl.arange(0, TILE)
    normalizer = tl.load(normalizers + tl.program_id(0) * frame_count + queries, queries < frame_count, 0.0)
    first_offset, offset_count = frame_count - first_query - TILE, 2 * frame_count - 1
    offsets += head * SIZE
    offset_gradient += head * SIZE
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]

    content_total = tl.zeros((TILE, PADDED), tl.float32)
    position_total = tl.zeros((TILE, PADDED), tl.float32)
    rotated = tl.zeros((TILE, TILE), content.dtype)
    first_key = length * 0
    while first_key < length:
        index, is_valid = _locate_rows(
            first_offset + first_key + TILE, offset_count, HEADS, SIZE, PADDED, TILE
        )
        next_by_offset = tl.dot(position, tl.trans(tl.load(offsets + index, is_valid, 0.0)))
        offset_index, is_offset = _locate_rows(
            first_offset + first_key, offset_count, HEADS, SIZE, PADDED, TILE
        )
        offset_tile = tl.load(offsets + offset_index, is_offset, 0.0)
        by_key = _merge_position_tiles(tl.dot(position, tl.trans(offset_tile)), next_by_offset, TILE)
        index, is_valid = _locate_rows(first_key, length, HEADS, SIZE, PADDED, TILE)
        key_tile = tl.load(keys + base + index, is_valid, 0.0)
        scores = tl.dot(content, tl.trans(key_tile), by_key) * SIZE**-0.5
        weights = tl.where(first_key + columns < length, tl.exp(scores - normalizer[:, None]), 0.0)
        weight_gradient = tl.dot(incoming, tl.trans(tl.load(values + base + index, is_valid, 0.0)))
        kept_weights = weights
        if DROPOUT > 0:
            scales = _draw_dropout_scales(seed, first_query, first_key, frame_count, TILE, DROPOUT)
            kept_weights, weight_gradient = weights * scales, weight_gradient * scales
        of_scores = (weights * (weight_gradient - mean_gradient[:, None]) * SIZE**-0.5).to(content.dtype)
        of_values = tl.dot(tl.trans(kept_weights.to(content.dtype)), incoming)
        tl.atomic_add(value_gradient + base + index, of_values, is_valid, "relaxed")
        tl.atomic_add(key_gradient + base + index, tl.dot(tl.trans(of_scores), content), is_valid, "relaxed")
        content_total = tl.dot(of_scores, key_tile, content_total)

        # This tile of offsets was the second one for the previous keys, and is the first for these.
        next_rotated = tl.gather(of_scores, (columns + rows + 1) % TILE, 1)
        of_tile = tl.where(rows + columns >= TILE - 1, next_rotated, rotated)
        position_total = tl.dot(of_tile, offset_tile, position_total)
        tl.atomic_add(
            offset_gradient + offset_index, tl.dot(tl.trans(of_tile), position), is_offset, "relaxed"
        )
        rotated = next_rotated
        first_key += TILE

    index, is_valid = _locate_rows(first_offset + first_key, offset_count, HEADS, SIZE, PADDED, TILE)
    of_tile = tl.where(rows + columns >= TILE - 1, tl.zeros_like(rotated), rotated)
    position_total = tl.dot(of_tile, tl.load(offsets + index, is_valid, 0.0), position_total)
    tl.atomic_add(offset_gradient + index, tl.dot(tl.trans(of_tile), position), is_valid, "relaxed")
    tl.store(content_gradient + base + query_index, content_total, is_query)
    tl.store(position_gradient + base + query_index, position_total, is_query)
