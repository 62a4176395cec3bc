"""The attention branches of encoder blocks. Each has its own layer norm, and the block adds the residual."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import EncoderSettings
from voxmake.models.nn.layers import (
    Dropout,
    FusedLinear,
    Linear,
    compute_attention,
    create_layer_norm,
    is_half_on_gpu,
    split_heads,
)


class EncoderMasks(NamedTuple):
    """The masks, positional encodings and prompt that all blocks of one forward pass share."""

    padding_mask: Tensor  # (B, T), true at padded frames
    key_padding_mask: Tensor  # the same, but an empty row keeps one frame, as attention over no key is NaN
    # (2T - 1, d_model) for the offsets T - 1 down to 1 - T, or (T, d_model) with legacy positions
    position_encodings: Tensor
    legacy_indices: Tensor | None  # from `compute_legacy_indices`, with legacy positions only
    is_unpadded: bool = False  # no row has padding, so attention can use its fastest kernel
    prompt: Tensor | None = None  # (B, P, d_model)
    prompt_mask: Tensor | None = None  # (B, 1, 1, P), false at padded positions
    lengths: Tensor | None = None  # (B,), each at least 1


def create_self_attention(settings: EncoderSettings) -> nn.Module:
    return SelfAttention(settings) if settings.positions == "absolute" else RelativeAttention(settings)


class SelfAttention(nn.Module):
    """Self-attention for frames to which absolute positional encodings have been added."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        d_model = settings.width
        self.head_count = settings.heads
        self.norm = create_layer_norm(d_model)
        self.qkv = FusedLinear(d_model, 3)
        self.out = Linear(d_model, d_model)
        self.attention_dropout = settings.attention_dropout
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        queries, keys, values = split_heads(self.qkv(self.norm(x)), 3, self.head_count)
        attention_mask = None if masks.is_unpadded else ~masks.key_padding_mask[:, None, None]
        dropout = self.attention_dropout if self.training else 0.0
        return self.dropout(self.out(compute_attention(queries, keys, values, attention_mask, dropout)))


class PromptAttention(nn.Module):
    """Cross-attention from the frames to a multitask model's encoded prompt."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        d_model = settings.width
        self.head_count = settings.heads
        self.norm = create_layer_norm(d_model)
        self.query = Linear(d_model, d_model)
        self.kv = FusedLinear(d_model, 2)
        self.out = Linear(d_model, d_model)
        self.attention_dropout = settings.attention_dropout
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        (queries,) = split_heads(self.query(self.norm(x)), 1, self.head_count)
        keys, values = split_heads(self.kv(masks.prompt), 2, self.head_count)
        dropout = self.attention_dropout if self.training else 0.0
        return self.dropout(self.out(compute_attention(queries, keys, values, masks.prompt_mask, dropout)))


class RelativeAttention(nn.Module):
    """Self-attention with Transformer-XL's relative positions."""

    # Set where a fused kernel has passed its check. It takes half-precision inputs on a GPU.
    kernel: Callable[..., Tensor] | None = None

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        d_model = settings.width
        self.head_count = settings.heads
        self.norm = create_layer_norm(d_model)
        self.qkv = FusedLinear(d_model, 3)
        self.position = Linear(d_model, d_model, bias=False)
        bias_shape = self.head_count, d_model // self.head_count
        self.content_bias = nn.Parameter(nn.init.xavier_uniform_(torch.empty(bias_shape)))
        self.position_bias = nn.Parameter(nn.init.xavier_uniform_(torch.empty(bias_shape)))
        self.out = Linear(d_model, d_model)
        self.attention_dropout = settings.attention_dropout
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        queries, keys, values = split_heads(self.qkv(self.norm(x)), 3, self.head_count)
        (position_keys,) = split_heads(self.position(masks.position_encodings)[None], 1, self.head_count)
        position_queries = queries + self.position_bias[:, None].to(queries.dtype)
        content_queries = queries + self.content_bias[:, None].to(queries.dtype)
        inputs = content_queries, position_queries, keys, values, position_keys
        dropout = self.attention_dropout if self.training else 0.0
        if self.kernel and masks.legacy_indices is None and is_half_on_gpu(queries):
            output = self.kernel(*inputs, masks.lengths, dropout)
        else:
            output = attend_relative(*inputs, masks.key_padding_mask, dropout, masks.legacy_indices)
        return self.dropout(self.out(output))


def attend_relative(
    content_queries: Tensor,
    position_queries: Tensor,
    keys: Tensor,
    values: Tensor,
    position_keys: Tensor,
    key_padding_mask: Tensor,
    dropout: float,
    legacy_indices: Tensor | None = None,
) -> Tensor:
    """Return the output (B, T, heads * D) of attention with relative positions.

    The queries, `keys` and `values` are (B, heads, T, D), `position_keys` is (1, heads, 2T - 1, D), and
    `key_padding_mask` is (B, T).
    """
    offset_scores = position_queries @ (position_keys * keys.size(-1) ** -0.5).mT
    if legacy_indices is None:
        position_scores = _apply_relative_shift(offset_scores)
    else:
        position_scores = _apply_legacy_shift(offset_scores, legacy_indices)
    bias = position_scores.masked_fill(key_padding_mask[:, None, None], float("-inf"))
    return compute_attention(content_queries, keys, values, bias, dropout)


def _apply_relative_shift(offset_scores: Tensor) -> Tensor:
    """View (B, heads, T, 2T - 1) as (B, heads, T, T), where [i, j] is the score of the offset i - j."""
    frame_count = offset_scores.size(2)
    if torch.compiler.is_exporting():  # One exported graph must serve every length.
        positions = torch.arange(frame_count, device=offset_scores.device)
        indices = frame_count - 1 - positions[:, None] + positions
        return offset_scores.gather(3, indices.expand(*offset_scores.shape[:3], -1))
    if frame_count == 1:
        return offset_scores
    # With a row stride that is one element shorter, each row starts one column further left.
    flat_scores = offset_scores.flatten(2)[..., frame_count - 1 : -1]
    return flat_scores.unflatten(2, (frame_count, 2 * frame_count - 2))[..., :frame_count]


def compute_legacy_indices(lengths: Tensor, padded_length: int) -> Tensor:
    """Return (B, 1, T * T): the flat index, from 1, of each score under ESPnet's legacy shift, or 0 for none.

    That shift is applied to a table of T columns, so its rows wrap around. The indices use each utterance's
    own length, which gives the result that the utterance has in a batch of one.
    """
    key = torch.arange(padded_length, device=lengths.device)
    query = key[:, None]
    past_indices = query * padded_length + (lengths[:, None, None] - 1 - query + key).clamp(min=0) + 1
    future_indices = ((query + 1) * padded_length + key - query - 1) * (key > query + 1)
    return torch.where(key <= query, past_indices, future_indices).flatten(1)[:, None]


def _apply_legacy_shift(offset_scores: Tensor, legacy_indices: Tensor) -> Tensor:
    flat_scores = F.pad(offset_scores.flatten(2), (1, 0))
    return flat_scores.gather(2, legacy_indices.expand(-1, offset_scores.size(1), -1)).view_as(offset_scores)
