"""Muon: momentum, with each matrix's update made orthogonal (Jordan et al., 2024).

torch.optim.Muon works on one matrix at a time and always in bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import torch
from torch import Tensor

from voxmake.training.shards import gather_shards, get_local_shard, select_local_shard, stack_shards

MOMENTUM = 0.95
# The quintic that pushes every singular value towards 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    # As for PyTorch's fused optimizers: 1 turns the step into a no-op, with no host synchronisation.
    found_inf: Tensor | None = None
    executor: Executor | None = None
    thread_count = 1  # of `executor`

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, iteration_count: int
    ) -> None:
        self.iteration_count = iteration_count
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        groups = [{"params": group} for group in matrices_by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def allocate_state(self) -> None:
        """A group's first matrix holds the stacked momentum of all of them."""
        for group in self.param_groups:
            state = self.state[group["params"][0]]
            if not state:
                state["momentum"] = torch.zeros_like(stack_shards(group["params"]))

    def step(self) -> None:  # type: ignore[override]
        self.allocate_state()
        # Each thread takes a slice of every group, as the groups differ in size.
        slices = [slice(index, None, self.thread_count) for index in range(self.thread_count)]
        list((self.executor.map if self.executor else map)(self._update_slices, slices))

    def _update_slices(self, selection: slice) -> None:
        for group in self.param_groups:
            if group["params"][selection]:
                self._update_matrices(group, selection)

    @torch.no_grad()
    def _update_matrices(self, group: dict[str, Any], selection: slice) -> None:
        """With sharded matrices, only the orthogonalisation works on full ones."""
        matrices = group["params"][selection]
        stacked = stack_shards([matrix.grad for matrix in matrices])
        gradients = get_local_shard(stacked)
        is_applied = gradients.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        gradients.nan_to_num_(0.0, 0.0, 0.0)  # Multiplying by 0 would not remove these.
        momentum = get_local_shard(self.state[group["params"][0]]["momentum"])[selection]
        gradients.lerp_(momentum.lerp_(gradients, (1 - MOMENTUM) * is_applied), MOMENTUM)
        orthogonal = orthogonalize_matrices(gather_shards(stacked), self.iteration_count)
        updates = select_local_shard(orthogonal, stacked)
        row_count, column_count = matrices[0].shape
        gain = max(1, row_count / column_count) ** 0.5
        weights = [get_local_shard(matrix) for matrix in matrices]
        updates = torch.stack(weights).mul_(group["weight_decay"]).add_(updates, alpha=gain)
        torch._foreach_sub_(weights, updates.mul_(group["lr"] * is_applied).unbind())


def orthogonalize_matrices(matrices: Tensor, iteration_count: int) -> Tensor:
    """Bring the singular values of (N, rows, columns) near 1. More iterations reach smaller ones."""
    is_tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(iteration_count):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
