"""The built-in encoder blocks, which `voxmake.config.encoder_blocks` registers.

A block is an `nn.Module` that is constructed from `EncoderSettings`. Its `forward(x, masks)` maps frames
(B, T, d_model) and `EncoderMasks` to (B, T, d_model), and padded frames must not affect the others.
"""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import EncoderSettings
from voxmake.models.nn import cpu_kernels
from voxmake.models.nn.attention import EncoderMasks, PromptAttention, create_self_attention
from voxmake.models.nn.batch_norm import MaskedBatchNorm
from voxmake.models.nn.layers import (
    Dropout,
    FeedForward,
    Linear,
    create_layer_norm,
    is_half_on_gpu,
    to_autocast_dtype,
)


class DepthwiseConv(nn.Conv1d):
    """A depthwise convolution over time, of odd `kernel_size`, that preserves the length."""

    # Set where a Triton kernel has passed its check. It takes half-precision inputs on a GPU.
    kernel: Callable[..., Tensor] | None = None

    def __init__(self, channel_count: int, kernel_size: int) -> None:
        super().__init__(
            channel_count, channel_count, kernel_size, padding=kernel_size // 2, groups=channel_count
        )

    def convolve_frames(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        """Convolve `x` (B, T, channels) along T, treating padded frames as zeros."""
        if self.kernel and is_half_on_gpu(x):
            return self.kernel(to_autocast_dtype(x), self.weight, self.bias, masks.lengths)
        if masks.lengths is not None and not masks.is_unpadded and cpu_kernels.prefers_numba_depthwise(x):
            from voxmake.models.nn import depthwise_cpu  # It imports Numba.

            return depthwise_cpu.convolve_depthwise(x, self.weight, cast(Tensor, self.bias), masks.lengths)
        # The receptive field extends into the padding, which must equal the zeros after a lone utterance.
        if not masks.is_unpadded:
            x = x.masked_fill(masks.padding_mask[..., None], 0.0)
        return cpu_kernels.convolve_depthwise(x, self)


class ConvGatedMlp(nn.Module):
    """The cgMLP branch: half of the hidden units, convolved over time, gate the other half."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        gate_size = settings.cgmlp_units // 2
        self.norm = create_layer_norm(settings.width)
        self.expand = Linear(settings.width, 2 * gate_size)
        self.gate_norm = create_layer_norm(gate_size)
        self.gate_conv = DepthwiseConv(gate_size, settings.cgmlp_kernel)
        self.contract = Linear(gate_size, settings.width)
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        content, gate = F.gelu(self.expand(self.norm(x))).chunk(2, dim=-1)
        gate = self.gate_conv.convolve_frames(self.gate_norm(gate), masks)
        return self.dropout(self.contract(self.dropout(content * gate)))


class EBranchformerBlock(nn.Module):
    """Attention and cgMLP in parallel, between two half-step feed-forward layers (Kim et al., SLT 2022)."""

    def __init__(self, settings: EncoderSettings, has_prompt_attention: bool = False) -> None:
        super().__init__()
        d_model = settings.width
        self.first_ffn = FeedForward(d_model, settings.ffn_units, nn.SiLU(), settings.dropout)
        self.attention = create_self_attention(settings)
        self.cgmlp = ConvGatedMlp(settings)
        self.merge_conv = DepthwiseConv(2 * d_model, settings.merge_kernel)
        self.merge = Linear(2 * d_model, d_model)
        self.second_ffn = FeedForward(d_model, settings.ffn_units, nn.SiLU(), settings.dropout)
        self.cross = PromptAttention(settings) if has_prompt_attention else None
        self.norm = create_layer_norm(d_model)
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        x = x.add(self.first_ffn(x), alpha=0.5)
        branches = torch.cat((self.attention(x, masks), self.cgmlp(x, masks)), dim=-1)
        x = x + self.dropout(self.merge(branches + self.merge_conv.convolve_frames(branches, masks)))
        x = x.add(self.second_ffn(x), alpha=0.5)
        if self.cross:
            x = x + self.cross(x, masks)
        return self.norm(x)


class ConvolutionModule(nn.Module):
    """The Conformer's convolution branch."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        d_model = settings.width
        self.norm = create_layer_norm(d_model)
        self.expand = Linear(d_model, 2 * d_model)
        self.conv = DepthwiseConv(d_model, settings.conv_kernel)
        self.batch_norm = MaskedBatchNorm(d_model)
        self.contract = Linear(d_model, d_model)
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        x = self.conv.convolve_frames(F.glu(self.expand(self.norm(x))), masks)
        return self.dropout(self.contract(F.silu(self.batch_norm(x, masks.padding_mask))))


class ConformerBlock(nn.Module):
    """Attention, then convolution, between two half-step feed-forward layers (Gulati et al., 2020)."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        d_model = settings.width
        self.first_ffn = FeedForward(d_model, settings.ffn_units, nn.SiLU(), settings.dropout)
        self.attention = create_self_attention(settings)
        self.convolution = ConvolutionModule(settings)
        self.second_ffn = FeedForward(d_model, settings.ffn_units, nn.SiLU(), settings.dropout)
        self.norm = create_layer_norm(d_model)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        x = x.add(self.first_ffn(x), alpha=0.5)
        x = x + self.attention(x, masks)
        x = x + self.convolution(x, masks)
        return self.norm(x.add(self.second_ffn(x), alpha=0.5))


class GatedConvBlock(nn.Module):
    """cgMLP and a feed-forward layer, with no attention. It is cheap, and suffices for an hour of speech."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.cgmlp = ConvGatedMlp(settings)
        self.ffn = FeedForward(settings.width, settings.ffn_units, nn.SiLU(), settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        x = x + self.cgmlp(x, masks)
        return x + self.ffn(x)


class SeparableConvBlock(nn.Module):
    """A depthwise convolution, then a gated feed-forward layer. It is the cheapest block."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__()
        self.conv = DepthwiseConv(settings.width, settings.conv_kernel)
        self.norm = create_layer_norm(settings.width)
        self.gate = Linear(settings.width, settings.ffn_units)
        self.expand = Linear(settings.width, settings.ffn_units)
        self.contract = Linear(settings.ffn_units, settings.width)
        self.dropout = Dropout(settings.dropout)

    def forward(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        return x + self.dropout(self.compute_update(x, masks))

    def compute_update(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        context = self.norm(self.conv.convolve_frames(x, masks))
        return self.contract(F.silu(self.gate(context)) * self.expand(context))


class ContextConvBlock(SeparableConvBlock):
    """Adds a projection of the update's mean over the utterance, which adapts to the speaker and channel."""

    def __init__(self, settings: EncoderSettings) -> None:
        super().__init__(settings)
        self.project_mean = Linear(settings.width, settings.width)

    def compute_update(self, x: Tensor, masks: EncoderMasks) -> Tensor:
        update = super().compute_update(x, masks)
        is_valid = (~masks.key_padding_mask[:, None]).to(x.dtype)  # (B, 1, T)
        return update + self.project_mean((is_valid / is_valid.sum(2, keepdim=True)) @ update)
