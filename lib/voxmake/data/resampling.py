"""Bicubic resampling of features, whose time and frequency axes are warped independently."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.models.nn.cpu_kernels import is_eager_on_cpu

# The parameter of Keys's cubic convolution kernel that `grid_sample` uses.
CUBIC_COEFFICIENT = -0.75


def resample_features(features: Tensor, times: Tensor, bins: Tensor) -> Tensor:
    """Sample `features` (B, T, F) at each pair of `times` (B, T') and `bins` (B, F').

    Cell i spans the positions from i to i + 1, and the cells at the borders repeat.
    """
    _, frame_count, bin_count = features.shape
    if is_eager_on_cpu(features):  # One axis at a time is five times as fast there.
        identity = torch.eye(bin_count, dtype=features.dtype).expand(len(features), -1, -1)
        with torch.autocast("cpu", enabled=False):
            return _interpolate_rows(features, times) @ _interpolate_rows(identity, bins).mT
    axes = torch.broadcast_tensors(
        bins[:, None] * (2 / bin_count) - 1, times[..., None] * (2 / frame_count) - 1
    )
    grid = torch.stack(axes, -1)
    return F.grid_sample(features[:, None], grid, "bicubic", padding_mode="border", align_corners=False)[:, 0]


def _interpolate_rows(matrices: Tensor, positions: Tensor) -> Tensor:
    """Map `matrices` (B, rows, columns) to their values (B, P, columns) at the row `positions` (B, P)."""
    batch_size, row_count, _ = matrices.shape
    centers = positions[..., None] - 0.5
    neighbours = centers.floor() + torch.arange(-1, 3)
    distances, a = (neighbours - centers).abs(), CUBIC_COEFFICIENT
    near_weights = ((a + 2) * distances - (a + 3)) * distances.square() + 1
    far_weights = a * (distances - 1) * (distances - 2).square()
    weights = torch.where(distances <= 1, near_weights, far_weights).to(matrices.dtype)
    indices = neighbours.long().clamp(0, row_count - 1) + row_count * torch.arange(batch_size)[:, None, None]
    rows = F.embedding_bag(
        indices.flatten(0, 1), matrices.flatten(0, 1), mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return rows.unflatten(0, positions.shape)
