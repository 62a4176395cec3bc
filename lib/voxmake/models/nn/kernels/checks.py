"""Compares each Triton kernel, output and gradients, with PyTorch's own operators in float32."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.models.nn.attention import attend_relative
from voxmake.models.nn.kernels.depthwise_conv import convolve_depthwise
from voxmake.models.nn.kernels.first_conv import convolve_first
from voxmake.models.nn.kernels.relative_attention import attend_relative_fused
from voxmake.models.nn.layers import make_padding_mask

# Of a tensor's norm.
MAX_RELATIVE_ERROR = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Rows that end in the third tile, in the second, and at once.
LENGTHS = (150, 70, 1)


def check_depthwise_conv(
    device: torch.device,
    dtype: torch.dtype,
    channel_count: int,
    kernel_size: int,
    lengths: Sequence[int] = LENGTHS,
) -> None:
    length_tensor = torch.tensor(lengths, device=device)
    is_valid = ~make_padding_mask(length_tensor, max(lengths))[..., None]

    def run_kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return convolve_depthwise(x.to(dtype), weight, bias, length_tensor)

    def run_reference(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv1d((x * is_valid).mT, weight, bias, padding="same", groups=channel_count).mT * is_valid

    shapes = (len(lengths), max(lengths), channel_count), (channel_count, 1, kernel_size), (channel_count,)
    _compare_functions(run_kernel, run_reference, shapes, device, dtype)


def check_first_conv(
    device: torch.device, dtype: torch.dtype, channel_count: int, bin_count: int, frame_count: int = 40
) -> None:
    features = _draw_tensor((3, frame_count, bin_count), device, dtype, torch.Generator().manual_seed(1))

    def run_kernel(weight: Tensor, bias: Tensor) -> Tensor:
        return convolve_first(features.to(dtype), weight, bias)

    def run_reference(weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(features[:, None], weight, bias, stride=2).relu().permute(0, 2, 3, 1)

    _compare_functions(run_kernel, run_reference, [(channel_count, 1, 3, 3), (channel_count,)], device, dtype)


def check_relative_attention(
    device: torch.device,
    dtype: torch.dtype,
    head_count: int,
    head_size: int,
    lengths: Sequence[int] = LENGTHS,
) -> None:
    length_tensor, frame_count = torch.tensor(lengths, device=device), max(lengths)
    is_padding = make_padding_mask(length_tensor, frame_count)

    def run_kernel(*inputs: Tensor) -> Tensor:
        content, position, keys, values, offsets = (x.to(dtype) for x in inputs)
        output = attend_relative_fused(content, position, keys, values, offsets, length_tensor, 0.0)
        return output * ~is_padding[..., None]

    def run_reference(
        content: Tensor, position: Tensor, keys: Tensor, values: Tensor, offsets: Tensor
    ) -> Tensor:
        return (
            attend_relative(content, position, keys, values, offsets, is_padding, 0.0)
            * ~is_padding[..., None]
        )

    shapes = [(len(lengths), head_count, frame_count, head_size)] * 4
    shapes.append((1, head_count, 2 * frame_count - 1, head_size))
    _compare_functions(run_kernel, run_reference, shapes, device, dtype)


def _compare_functions(
    run_kernel: Callable[..., Tensor],
    run_reference: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Raise an ArithmeticError if the outputs differ or, where autograd is enabled, any gradient does."""
    generator = torch.Generator().manual_seed(0)
    inputs = [_draw_tensor(shape, device, dtype, generator).requires_grad_() for shape in shapes]
    actual, expected = [run_kernel(*inputs).float()], [run_reference(*inputs)]
    if torch.is_grad_enabled():
        output_gradient = _draw_tensor(expected[0].shape, device, dtype, generator)
        for results in (actual, expected):
            results += torch.autograd.grad(results[0], inputs, output_gradient)
    for index, (actual_tensor, expected_tensor) in enumerate(zip(actual, expected, strict=True)):
        error = torch.dist(actual_tensor, expected_tensor).item() / max(1.0, expected_tensor.norm().item())
        if not error <= MAX_RELATIVE_ERROR[dtype]:
            name = f"the gradient of input {index}" if index else "the output"
            raise ArithmeticError(f"{name} has a relative error of {error:.2g}")


def _draw_tensor(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    """Float32 values that `dtype` represents exactly."""
    return torch.randn(shape, generator=generator).to(dtype).to(device, torch.float32)
