"""What a job requests from a cluster. Memory and runtime follow its input's size, and grow on a retry."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from voxmake.config.cluster import ClusterSettings
from voxmake.pipeline.cluster.slurm import NodeType
from voxmake.pipeline.planning.names import SOURCE_INPUT
from voxmake.pipeline.planning.resource_estimates import ResourceEstimate, Workload
from voxmake.pipeline.planning.stage import Stage

# Snakemake resources by name. None leaves one unset.
Placement = dict[str, str | int | None]

PLACEMENT_RESOURCES = ("slurm_account", "qos", "slurm_partition")
GPU_RESOURCES = ("cpus_per_task", "gpu", "gpu_model", "gres", "nodes", "mpi", "tasks", "tasks_per_gpu")

# For a GPU stage under `cluster.cpu_only`.
CPU_SLOWDOWN = 20
CPU_ACTIVATION_MB = 2000
# A site may reserve part of a node's memory.
USABLE_MEMORY_FRACTION = 0.9
# One data loader core keeps up with this much of `train.batch_s`.
BATCH_S_PER_CORE = 250


@dataclass(frozen=True)
class ResourceEstimator:
    """Computes Snakemake's resources for a job, capped at the limits of its partition.

    `attempt` counts from 1, as Snakemake's does.
    """

    cluster: ClusterSettings
    list_node_types: Callable[[str | None], list[NodeType]]  # for a partition; empty if they are unknown

    def estimate_memory_mb(self, stage: Stage, attempt: int) -> int:
        memory_mb = _estimate_first_attempt(stage).memory_mb
        if self._falls_back_to_cpu(stage):
            memory_mb += CPU_ACTIVATION_MB
        limits = [USABLE_MEMORY_FRACTION * node.memory_mb for node in self._list_eligible_nodes(stage)]
        return _cap_request(memory_mb * (1 + attempt) / 2, limits)

    def estimate_runtime_minutes(self, stage: Stage, attempt: int) -> int:
        minutes = _estimate_first_attempt(stage).minutes
        if self._falls_back_to_cpu(stage):
            minutes *= CPU_SLOWDOWN
        limits = [node.time_limit_minutes for node in self._list_eligible_nodes(stage)]
        return _cap_request(min(minutes * 2 ** (attempt - 1), self.cluster.max_minutes), limits)

    def get_placement(self, stage: Stage) -> Placement:
        """Return the `PLACEMENT_RESOURCES` and, for a GPU stage, those of the `GPU_RESOURCES` that apply."""
        cluster = self.cluster
        placement: Placement = {
            "slurm_account": cluster.account,
            "qos": cluster.qos,
            "slurm_partition": self._get_partition(stage),
        }
        if not stage.spec.uses_gpu:
            return placement
        train = stage.get_train_settings()
        gpu_count, node_count, batch_s = (train.gpus or 1, train.nodes, train.batch_s) if train else (1, 1, 0)
        useful_cores = math.inf if cluster.cpu_only else 2 + batch_s // BATCH_S_PER_CORE
        placement["cpus_per_task"] = _cap_request(
            gpu_count * min(useful_cores, cluster.cpus_per_gpu),
            [node.cpu_count for node in self._list_eligible_nodes(stage)],
        )
        return placement | _make_node_request(
            0 if cluster.cpu_only else gpu_count, node_count, cluster.gpu_type
        )

    def _falls_back_to_cpu(self, stage: Stage) -> bool:
        return stage.spec.uses_gpu and self.cluster.cpu_only

    def _get_partition(self, stage: Stage) -> str | None:
        runs_on_gpu = stage.spec.uses_gpu and not self.cluster.cpu_only
        return self.cluster.gpu_partition if runs_on_gpu else self.cluster.cpu_partition

    def _list_eligible_nodes(self, stage: Stage) -> list[NodeType]:
        return self.list_node_types(self._get_partition(stage))


def _make_node_request(gpus_per_node: int, node_count: int, gpu_type: str | None) -> Placement:
    if node_count == 1:
        return {"nodes": 1, "gpu": gpus_per_node or None, "gpu_model": gpu_type if gpus_per_node else None}
    # With `mpi`, Snakemake leaves srun to the stage. Unlike `gpu`, `gres` is a count per node.
    gres = ":".join(filter(None, ["gpu", gpu_type, str(gpus_per_node)])) if gpus_per_node else None
    return {"nodes": node_count, "mpi": "srun", "tasks": node_count, "tasks_per_gpu": 0, "gres": gres}


def _cap_request(requested: float, limits: Iterable[float]) -> int:
    """Return `requested`, rounded up, or the largest of the `limits` if that is less."""
    return math.ceil(min(requested, max(limits, default=math.inf)))


def _estimate_first_attempt(stage: Stage) -> ResourceEstimate:
    if not stage.spec.estimate_resources:
        raise ValueError(f"The StageSpec of {stage.rule_name} has no `estimate_resources`.")
    return stage.spec.estimate_resources(_measure_workload(stage))


def _measure_workload(stage: Stage) -> Workload:
    """An input that does not exist yet counts as empty. Snakemake evaluates resources again on submission."""
    shard_bytes = table_bytes = 0
    for input_name in stage.inputs.keys() - {SOURCE_INPUT, *stage.spec.unsized_inputs}:
        for directory in stage.inputs[input_name]:
            for path in Path(directory).rglob("*.*"):
                if path.suffix != ".tar":
                    table_bytes += path.stat().st_size
                elif input_name.endswith("shards"):
                    shard_bytes += path.stat().st_size
    source_bytes = stage.source.get_size_bytes() if stage.source else 0
    source_gb = (source_bytes + shard_bytes) * stage.input_fraction / 1e9
    return Workload(source_gb, table_bytes / 1e6, stage.settings, stage.inputs)
