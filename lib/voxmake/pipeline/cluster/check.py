"""Validates a site's `cluster` settings against SLURM's partitions."""

import re
from collections.abc import Iterator

from voxmake.config.cluster import ClusterSettings
from voxmake.pipeline.cluster.slurm import list_node_types, list_partition_node_types
from voxmake.utils.errors import format_unknown_name

# The GPU types that Snakemake's SLURM plugin accepts.
PLUGIN_GPU_TYPE_PATTERN = re.compile(r"[\w.]+")


def find_partition_errors(cluster: ClusterSettings, gpu_count: int) -> Iterator[str]:
    """Yield each reason why a job could never start, if the largest needs `gpu_count` GPUs on one node."""
    partitions = {node.partition for node in list_node_types()}
    for key in ("cpu_partition", "gpu_partition"):
        requested_partitions = set((getattr(cluster, key) or "").split(",")) - {""}
        if unknown_partitions := requested_partitions - partitions:
            yield f"cluster.{key}: {format_unknown_name('partition', min(unknown_partitions), partitions)}"
    if gpu_count and (error := _find_gpu_error(cluster, gpu_count)):
        yield error


def _find_gpu_error(cluster: ClusterSettings, gpu_count: int) -> str | None:
    nodes = list_partition_node_types(cluster.gpu_partition)
    if not nodes:
        return None
    partition, requested_type = cluster.gpu_partition or nodes[0].partition, cluster.gpu_type
    gpu_types = {gpu_type for node in nodes for gpu_type in node.gpu_counts}
    if not gpu_types:
        gpu_partitions = ", ".join(sorted({node.partition for node in list_node_types() if node.gpu_counts}))
        hint = (
            f"Set cluster.gpu_partition to one of: {gpu_partitions}."
            if gpu_partitions
            else "Set cluster.cpu_only to true, and cluster.gpu_partition to null."
        )
        return f"The partition {partition} has no GPUs. {hint}"
    if requested_type and requested_type not in gpu_types:
        if named_types := gpu_types - {""}:
            return f"cluster.gpu_type: {format_unknown_name('GPU type', requested_type, named_types)}"
        return f"The partition {partition} names no GPU types. Remove cluster.gpu_type."
    if requested_type and not PLUGIN_GPU_TYPE_PATTERN.fullmatch(requested_type):
        return (
            f"Snakemake's SLURM plugin cannot request the GPU type {requested_type}. Remove "
            "cluster.gpu_type, and select it by partition or with --default-resources constraint=FEATURE."
        )
    max_gpu_count = max(
        node.gpu_counts.get(requested_type, 0) if requested_type else sum(node.gpu_counts.values())
        for node in nodes
    )
    if gpu_count > max_gpu_count:
        return (
            f"train.gpus is {gpu_count}, but a node of {partition} has at most {max_gpu_count}. "
            "Lower it, and raise train.nodes."
        )
    return None
