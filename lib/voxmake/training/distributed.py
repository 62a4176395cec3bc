"""The processes that train one model together, and their collective operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank. The default is a single process, for which collectives are no-ops.

    Host tensors use gloo, so a collective on Python numbers never synchronises with a GPU.
    """

    rank: int = 0
    world_size: int = 1
    local_world_size: int | None = None  # ranks on each node, or None if all are on one node

    @property
    def is_main_process(self) -> bool:
        """True on rank 0, which alone writes the run's files, apart from shards."""
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum over the ranks. It is differentiable."""
        return _AllReduceSum.apply(values) if self.world_size > 1 else values

    def all_reduce_max(self, values: Sequence[float]) -> list[float]:
        """Return each value's maximum over the ranks. No rank returns before all have called."""
        if self.world_size == 1:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
        return maxima.tolist()

    def barrier(self) -> None:
        """Wait for all ranks on the host. `dist.barrier` would also wait for the GPU."""
        self.all_reduce_max([0])

    def broadcast_text(self, text: str) -> str:
        """Return rank 0's `text`. PyTorch's broadcast of objects would unpickle data from the network."""
        if self.world_size == 1:
            return text
        encoded = list(text.encode()) if self.is_main_process else []
        (byte_count,) = self.all_reduce_max([len(encoded)])
        buffer = torch.tensor(encoded or [0] * int(byte_count), dtype=torch.uint8)
        if byte_count:
            dist.broadcast(buffer, 0)
        return bytes(buffer.tolist()).decode()


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _AllReduceSum.apply(gradients[0])
