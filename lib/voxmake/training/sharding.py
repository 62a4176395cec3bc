"""Shards a model's parameters, gradients and optimizer state over ranks, with PyTorch's FSDP2."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.decoder import DecoderBlock
from voxmake.training.distributed import DistributedContext
from voxmake.training.loss import LossModule
from voxmake.training.shards import SHARD_MESH_DIMENSION

# Fewer shards leave too much on each GPU, so nodes with fewer GPUs than this shard together.
MIN_SHARD_COUNT = 4
# A trained parameter, its gradient and Adam's two moments.
COPIES_PER_TRAINED_PARAMETER = 4
# Gathered parameters, their gradients, and the buffer from which those are reduced.
COPIES_PER_GATHERED_PARAMETER = 3


def get_shard_count(distributed: DistributedContext) -> int:
    """Return how many consecutive ranks hold one copy of the model. They span as few nodes as possible."""
    local_world_size = distributed.local_world_size or distributed.world_size
    counts = range(local_world_size, distributed.world_size, local_world_size)
    return next(
        (count for count in counts if count >= MIN_SHARD_COUNT and distributed.world_size % count == 0),
        distributed.world_size,
    )


def shard_model(loss_module: LossModule[Any], distributed: DistributedContext) -> FSDPModule:
    """Replace the parameters with their shards, in place. Every later forward pass is a collective."""
    model = loss_module.model
    # Views are a problem only if they are modified in place, and no module's output is.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    mesh = _create_mesh(model.device, distributed)
    for block in model.get_layers(include_pretrained=True):
        if isinstance(block, DecoderBlock) and hasattr(block, "source_kv"):
            fully_shard(block.source_kv, mesh=mesh)  # `create_cache` calls it outside `forward`.
        fully_shard(block, mesh=mesh)
    # The remaining parameters stay gathered for a whole pass, so any module may read them.
    return fully_shard(loss_module, mesh=mesh, ignored_params=_get_replicated_parameters(model))


@contextmanager
def simulate_sharded_memory(model: TrainableModel, distributed: DistributedContext) -> Iterator[None]:
    """Make passes of the unsharded `model` need at least the memory that they will need once it is sharded.

    A micro-batch size can then be found by trial. A sharded pass cannot be retried, as other ranks wait in
    its collectives.
    """
    missing_bytes = estimate_sharded_bytes(model, get_shard_count(distributed)) - _count_bytes(model)
    reserved = torch.empty(max(0, missing_bytes), dtype=torch.uint8, device=model.device)
    with ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(_discard_gradient))
        yield
    del reserved


def estimate_sharded_bytes(model: TrainableModel, shard_count: int) -> int:
    """Return a rank's peak memory, excluding activations."""
    replicated = _get_replicated_parameters(model)
    replicated_bytes = sum(parameter.nbytes for parameter in replicated)
    state_bytes = sum(
        parameter.nbytes * (COPIES_PER_TRAINED_PARAMETER if parameter.requires_grad else 1)
        for parameter in model.parameters()
        if parameter not in replicated
    )
    block_bytes = [_count_bytes(block) for block in model.get_layers(include_pretrained=True)]
    root_bytes = _count_bytes(model) - replicated_bytes - sum(block_bytes)
    # The next block is gathered while one runs.
    gathered_bytes = root_bytes + 2 * max(block_bytes, default=0)
    return replicated_bytes + state_bytes // shard_count + COPIES_PER_GATHERED_PARAMETER * gathered_bytes


def _create_mesh(device: torch.device, distributed: DistributedContext) -> DeviceMesh:
    shard_count = get_shard_count(distributed)
    if shard_count == distributed.world_size:
        return init_device_mesh(device.type, (shard_count,), mesh_dim_names=(SHARD_MESH_DIMENSION,))
    shape = distributed.world_size // shard_count, shard_count
    return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", SHARD_MESH_DIMENSION))


def _get_replicated_parameters(model: TrainableModel) -> set[nn.Parameter]:
    """A frozen upstream has no gradients or moments to shard, and does not run if its layers are cached."""
    return {parameter for module in model.get_frozen_modules().values() for parameter in module.parameters()}


def _count_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _discard_gradient(parameter: Tensor) -> None:
    parameter.grad = None
