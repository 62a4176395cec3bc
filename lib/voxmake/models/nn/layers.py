"""Layers and tensor functions that the encoder and the decoder share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.models.nn import cpu_kernels

# Odd, with well-mixed bits, and within the range of int32.
HASH_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x7FEB352D)


def make_padding_mask(lengths: Tensor, padded_length: int) -> Tensor:
    """Map `lengths` (B,) to a mask (B, padded_length) that is true at the padded positions."""
    return torch.arange(padded_length, device=lengths.device) >= lengths[:, None]


def create_layer_norm(size: int) -> nn.LayerNorm:
    # ESPnet's published models use this epsilon.
    return nn.LayerNorm(size, eps=1e-12)


def encode_positions(positions: Tensor, d_model: int) -> Tensor:
    """Map `positions` (P,) to sinusoidal encodings (P, d_model), with sines and cosines interleaved."""
    exponents = torch.arange(0, d_model, 2, device=positions.device) * (-math.log(10000.0) / d_model)
    angles = positions[:, None] * torch.exp(exponents)
    return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1)


def apply_layer_drop(block_input: Tensor, block_output: Tensor, probability: float) -> Tensor:
    """Return `block_input` with `probability`, and otherwise `block_output`.

    The block runs in either case, so that every rank has a gradient for every parameter.
    """
    if not probability:
        return block_output
    return torch.where(torch.rand((), device=block_input.device) < probability, block_input, block_output)


def split_heads(x: Tensor, fused_count: int, head_count: int) -> tuple[Tensor, ...]:
    """Split (B, T, fused_count * d_model) into `fused_count` tensors of (B, head_count, T, head size)."""
    return x.unflatten(-1, (fused_count, head_count, -1)).permute(2, 0, 3, 1, 4).unbind()


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float
) -> Tensor:
    """Apply scaled dot-product attention, and concatenate the heads into (B, T, d_model)."""
    output = F.scaled_dot_product_attention(queries, keys, values, mask, dropout)
    if torch.compiler.is_exporting():  # ONNX gives the output other strides, so a view of it is invalid.
        return torch.cat(output.unbind(1), dim=-1)
    return output.transpose(1, 2).flatten(2)


def is_half_on_gpu(x: Tensor) -> bool:
    """Whether a matrix product with `x` runs in half precision on a GPU, by its dtype or by autocast."""
    return x.is_cuda and (x.dtype.itemsize == 2 or torch.is_autocast_enabled("cuda"))


def to_autocast_dtype(x: Tensor) -> Tensor:
    """Apply the cast that autocast applies to the inputs of PyTorch's convolutions and matrix products."""
    return x.to(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else x


class Dropout(nn.Dropout):
    """Dropout with cheaper random masks on a CPU and in compiled blocks."""

    # Set in a compiled block, where a hash of one random number fuses into the neighbouring kernels.
    uses_hashed_mask = False

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.p:
            if self.uses_hashed_mask:
                return torch.where(_sample_hashed_mask(x, self.p), x * (1 / (1 - self.p)), 0.0)
            if cpu_kernels.is_eager_on_cpu(x):
                return cpu_kernels.apply_dropout(x, self.p)
        return super().forward(x)


def _sample_hashed_mask(x: Tensor, drop_probability: float) -> Tensor:
    """Return true for each element of `x` to keep. The products of 32-bit integers overflow by design."""
    seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device)
    bits = torch.arange(x.numel(), dtype=torch.int32, device=x.device).view(x.shape) + seed
    for multiplier in HASH_MULTIPLIERS[:-1]:
        bits = bits * multiplier
        bits = bits.bitwise_xor(bits.bitwise_right_shift(16).bitwise_and(0xFFFF))
    return bits * HASH_MULTIPLIERS[-1] >= int(drop_probability * 2**32) - 2**31


class Linear(nn.Linear):
    """A linear layer that uses oneDNN for large inputs on a CPU with AVX-512."""

    # The number of equally sized projections that `weight` concatenates.
    fused_count = 1

    def forward(self, x: Tensor) -> Tensor:
        if cpu_kernels.prefers_onednn_linear(x, self.out_features):
            return cpu_kernels.apply_onednn_linear(x, self.weight, self.bias)
        return F.linear(x, self.weight, self.bias)


class FrameProjection(Linear):
    """Projects each frame to `upsampling` consecutive frames of `output_size`."""

    def __init__(self, input_size: int, output_size: int, upsampling: int) -> None:
        super().__init__(input_size, upsampling * output_size)
        self.output_size, self.upsampling = output_size, upsampling

    def project_frames(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, T, input_size) and lengths (B,) to (B, upsampling * T, output_size) and lengths."""
        frames = self(x).unflatten(2, (self.upsampling, self.output_size)).flatten(1, 2)
        return frames, self.upsampling * lengths


class FusedLinear(Linear):
    """Several projections from `d_model` to `d_model`, such as query, key and value, in one matrix."""

    def __init__(self, d_model: int, fused_count: int) -> None:
        super().__init__(d_model, fused_count * d_model)
        self.fused_count = fused_count


def optimize_for_cpu(model: nn.Module) -> None:
    """Replace each `nn.Linear` in a third-party `model` with a `Linear` that shares its parameters."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                # On the meta device, the constructor allocates nothing and consumes no random numbers.
                replacement = Linear(child.in_features, child.out_features, device="meta")
                replacement.weight, replacement.bias = child.weight, child.bias
                setattr(parent, name, replacement.train(child.training))


class FeedForward(nn.Module):
    """The position-wise feed-forward branch, with its own layer norm. The caller adds the residual."""

    def __init__(self, d_model: int, hidden_size: int, activation: nn.Module, dropout: float) -> None:
        super().__init__()
        self.norm = create_layer_norm(d_model)
        self.expand = Linear(d_model, hidden_size)
        self.activation = activation
        self.contract = Linear(hidden_size, d_model)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.activation(self.expand(self.norm(x))))
        return self.dropout(self.contract(hidden))
