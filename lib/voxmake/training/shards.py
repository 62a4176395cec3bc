"""Operations on tensors that are sharded over ranks. Each also accepts a plain tensor."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

# Importing it takes half a second, which the stages that only read a run need not spend.
if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# The last dimension of the device mesh, along which tensors are sharded. Any other replicates them.
SHARD_MESH_DIMENSION = "shard"


def is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    return hasattr(tensor, "device_mesh")


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard, as a view."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_shards(tensor: Tensor) -> Tensor:
    """Return the full tensor. For a sharded one, every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def select_local_shard(full_tensor: Tensor, like: Tensor) -> Tensor:
    """Return the part of `full_tensor` that this rank holds of `like`. It needs no communication."""
    if not is_sharded(like):
        return full_tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full_tensor, like.device_mesh, like.placements, src_data_rank=None).to_local()


def stack_shards(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` without communication, which DTensor's own does not guarantee for uneven shards."""
    first, stacked = tensors[0], torch.stack([get_local_shard(tensor) for tensor in tensors])
    if not is_sharded(first):
        return stacked
    from torch.distributed.tensor import DTensor, Shard

    placements = [Shard(1) if placement.is_shard() else placement for placement in first.placements]
    shape, stride = torch.Size((len(tensors), *first.shape)), (first.numel(), *first.stride())
    return DTensor.from_local(stacked, first.device_mesh, placements, shape=shape, stride=stride)


def is_first_replica(tensor: Tensor) -> bool:
    """True on exactly one of the ranks that hold the same part of `tensor`."""
    if not is_sharded(tensor):
        return dist.get_rank() == 0
    return dist.get_rank() < tensor.device_mesh.size(-1)


@torch.no_grad()
def clip_gradient_norm(parameters: Sequence[Tensor], max_norm: float) -> Tensor:
    """As `clip_grad_norm_`. The norm is a plain tensor, and for sharded parameters costs one all-reduce."""
    first = parameters[0]
    if not is_sharded(first):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=True)
    gradients = [get_local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]
    squared_norm = torch.nn.utils.get_total_norm(gradients, foreach=True).square()
    dist.all_reduce(squared_norm, group=first.device_mesh.get_group(SHARD_MESH_DIMENSION))
    norm = squared_norm.sqrt()
    torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm
