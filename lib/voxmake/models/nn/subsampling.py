"""The layers that reduce the frame rate of the features, and project them to the encoder's width."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import (
    MIN_SUBSAMPLING_FRAMES,
    SUBSAMPLING_STRIDES,
    EncoderSettings,
    get_subsampled_length,
)
from voxmake.models.nn import cpu_kernels
from voxmake.models.nn.layers import Linear, create_layer_norm, is_half_on_gpu, to_autocast_dtype

PATCH_BINS, PATCH_BIN_STRIDE = 8, 4


class Subsampling(nn.Module):
    """Strided 3x3 convolutions. They are unpadded, so no retained frame depends on the batch's padding."""

    # Set where a Triton kernel for the first convolution and its ReLU has passed its check.
    kernel: Callable[..., Tensor] | None = None

    def __init__(self, bin_count: int, settings: EncoderSettings) -> None:
        super().__init__()
        d_model = settings.width
        first_channel_count, later_channel_count = settings.subsampling_channels or (d_model, d_model)
        self.factor = settings.subsampling
        self.bin_count = bin_count
        self.first_channel_count = first_channel_count
        self.scale = d_model**0.5
        channel_counts = (1, first_channel_count, later_channel_count, later_channel_count)
        self.convs = nn.ModuleList(
            nn.Conv2d(channel_counts[index], channel_counts[index + 1], 3, stride)
            for index, stride in enumerate(SUBSAMPLING_STRIDES[self.factor])
        )
        self.project = Linear(later_channel_count * get_subsampled_length(bin_count, self.factor), d_model)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, T, bin_count) to (B, about T / factor, d_model)."""
        features = _pad_to_one_output_frame(features, self.factor)
        first, second, *_ = convs = cast(list[nn.Conv2d], list(self.convs))
        if cpu_kernels.prefers_matmul_convolution(features, self.first_channel_count):
            image, remaining_convs = cpu_kernels.convolve_twice_by_matmul(features, first, second), convs[2:]
        elif self.kernel and is_half_on_gpu(features) and not features.requires_grad:
            image = self.kernel(to_autocast_dtype(features), first.weight, first.bias)
            remaining_convs = convs[1:]
        else:
            image, remaining_convs = features.unsqueeze(-1), convs
        # The convolutions preserve these channels-last strides, so their fast kernels need no reordering.
        image = image.permute(0, 3, 1, 2)
        for conv in remaining_convs:
            image = conv(image).relu_()  # (B, channels, T, bins)
        return self.project(image.transpose(1, 2).flatten(2)) * self.scale

    def subsample_windows(self, features: Tensor) -> Tensor:
        """As `forward`, but the constant frames of silence that end every row are subsampled only once."""
        frame_count = features.size(1)
        differs_from_last = (features != features[:, -1:]).any(2).any(0)
        frame_numbers = torch.arange(1, frame_count + 1, device=features.device)
        silence_start = int((differs_from_last * frame_numbers).max())
        x = self(features[:, : silence_start + self.factor + MIN_SUBSAMPLING_FRAMES[self.factor]])
        repeat_count = get_subsampled_length(frame_count, self.factor) - x.size(1)
        return torch.cat((x, x[:, -1:].expand(-1, repeat_count, -1)), dim=1)


class PatchSubsampling(nn.Module):
    """One convolution over overlapping patches. It gives the frames of `Subsampling` at a lower cost."""

    def __init__(self, bin_count: int, settings: EncoderSettings) -> None:
        super().__init__()
        _, channel_count = settings.subsampling_channels or (settings.width, settings.width)
        self.factor = settings.subsampling
        self.patch_bins = min(PATCH_BINS, bin_count)
        patch_count = (bin_count - self.patch_bins) // PATCH_BIN_STRIDE + 1
        # With one input channel, a matrix product is faster than a convolution.
        self.embed = Linear(MIN_SUBSAMPLING_FRAMES[self.factor] * self.patch_bins, channel_count)
        self.project = Linear(patch_count * channel_count, settings.width)
        self.norm = create_layer_norm(settings.width)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, T, bin_count) to (B, about T / factor, d_model)."""
        features = _pad_to_one_output_frame(features, self.factor)
        windows = features.unfold(1, MIN_SUBSAMPLING_FRAMES[self.factor], self.factor)
        patches = windows.unfold(2, self.patch_bins, PATCH_BIN_STRIDE).flatten(3)
        return self.norm(self.project(self.embed(patches).relu().flatten(2)))


def _pad_to_one_output_frame(features: Tensor, factor: int) -> Tensor:
    if torch.compiler.is_exporting() or features.size(1) >= MIN_SUBSAMPLING_FRAMES[factor]:
        return features
    return F.pad(features, (0, 0, 0, MIN_SUBSAMPLING_FRAMES[factor] - features.size(1)))
