"""A site's SLURM settings. They determine where a job runs, and never its result."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from voxmake.config.base import Settings

# These values reach sbatch's command line, so they may contain no shell syntax. Commas separate partitions.
SlurmName = Annotated[str, Field(pattern=r"^\w[\w.,@+-]*$")]


class ClusterSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    account: SlurmName | None = None
    """The SLURM account that jobs are charged to; `null` for the cluster's default"""
    qos: SlurmName | None = None
    """The SLURM quality of service (QOS) of every job; `null` for the cluster's default"""
    cpu_partition: SlurmName | None = None
    """The partition for CPU jobs, or a comma-separated list; `null` for the cluster's default"""
    gpu_partition: SlurmName | None = None
    """The partition for GPU jobs, or a comma-separated list; `null` for the cluster's default"""
    gpu_type: SlurmName | None = None
    """The GPU type to request, as `sinfo -o %G` prints it; `null` for any"""
    cpus_per_gpu: PositiveInt = 8
    """The maximum number of CPU cores requested for each GPU. Jobs with small batches request fewer."""
    max_minutes: PositiveInt = 1440
    """The longest time limit that a job requests. A partition's limit is applied automatically; a QOS's is
    not."""
    cpu_only: bool = False
    """Train and decode on CPUs, and request no GPUs"""

    @model_validator(mode="after")
    def _check_gpu_settings_are_used(self) -> Self:
        for key in ("gpu_partition", "gpu_type"):
            if self.cpu_only and getattr(self, key):
                raise ValueError(
                    f"cluster.{key} has no effect, because cluster.cpu_only is true. Set it to null."
                )
        return self
