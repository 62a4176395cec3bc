"""Queries SLURM about the cluster and about the current job."""

import logging
import math
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

TIMEOUT_S = 120
UNKNOWN_JOB_MESSAGE = "Invalid job id"
# Matches each entry of, for example, gpu:4, gpu:a100:4(S:0-1) or gpu:a100:2,gpu:v100:2.
GPU_GRES_PATTERN = re.compile(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)")


def remove_query_filters(environment: MutableMapping[str, str]) -> None:
    """Make SLURM's commands report every job and partition, including those of hidden partitions.

    A user's variables, such as SQUEUE_PARTITION, would also hide jobs or change the output's format.
    """
    for name in [name for name in environment if name.startswith(("SQUEUE_", "SINFO_"))]:
        del environment[name]
    environment.update(dict.fromkeys(("SQUEUE_ALL", "SINFO_ALL", "SCONTROL_ALL"), "1"))


def run_command(*command: str) -> str:
    """Return the standard output of a SLURM command, or raise `UserError`."""
    # With this format, SLURM prints times as Unix timestamps.
    environment = {**os.environ, "SLURM_TIME_FORMAT": "%s"}
    remove_query_filters(environment)
    try:
        result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=TIMEOUT_S)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        raise UserError(
            f"SLURM's {command[0]} is missing, or timed out after {TIMEOUT_S} s. Use a login node."
        ) from None
    if result.returncode:
        raise UserError(f"SLURM's {command[0]} failed: {' '.join(result.stderr.split()).rstrip('.')}.")
    return result.stdout


class NodeType(NamedTuple):
    """The nodes of one partition that have the same resources."""

    partition: str
    is_default: bool  # whether that is the default partition
    time_limit_minutes: float
    memory_mb: int
    cpu_count: int
    gpu_counts: dict[str, int]  # by GPU type, which is "" if the site names none


@cache
def list_node_types() -> list[NodeType]:
    node_types = []
    for line in run_command("sinfo", "--noheader", "--exact", "--format=%P|%l|%m|%c|%G").splitlines():
        partition, time_limit, memory_mb, cpu_count, gres = line.split("|")
        node_types.append(
            NodeType(
                partition=partition.rstrip("*"),
                is_default=partition.endswith("*"),
                time_limit_minutes=_parse_time_limit(time_limit),
                memory_mb=int(memory_mb.rstrip("+")),
                cpu_count=int(cpu_count.rstrip("+")),
                gpu_counts={gpu_type: int(count) for gpu_type, count in GPU_GRES_PATTERN.findall(gres)},
            )
        )
    return node_types


def list_partition_node_types(partitions: str | None) -> list[NodeType]:
    """`partitions` is a comma-separated list of names, or None for the default partition."""
    if not partitions:
        return [node for node in list_node_types() if node.is_default]
    return [node for node in list_node_types() if node.partition in partitions.split(",")]


@dataclass(frozen=True)
class Allocation:
    """A running SLURM job. Its times are Unix timestamps, and `end_time` is infinite without a limit."""

    job_id: str
    node_count: int
    node_list: str  # a host list, such as n[1-4]
    start_time: float
    end_time: float

    @classmethod
    def from_environment(cls) -> Self | None:
        """Return the allocation that this process runs in, if any.

        A shell, such as one in tmux, can keep SLURM_JOB_ID after that job has ended.
        """
        # Snakemake's job step deletes most other SLURM variables.
        job_id = os.getenv("SLURM_JOB_ID")
        if not job_id or not shutil.which("squeue"):
            return None
        try:
            output = run_command("squeue", "-h", "-j", job_id, "-o", "%A|%D|%N|%S|%e")
        except UserError as error:
            if UNKNOWN_JOB_MESSAGE in str(error):
                return None
            raise
        # One task of a job array has the array's id, for which squeue lists every task.
        rows = [line.split("|") for line in output.splitlines() if line.startswith(f"{job_id}|")]
        if not rows:
            return None
        _, node_count, node_list, start, end = rows[0]
        return cls(
            job_id, int(node_count), node_list, float(start), float(end) if end.isdigit() else math.inf
        )

    def iter_node_addresses(self) -> Iterator[str]:
        """Yield the host name or IP address at which SLURM reaches each node."""
        for node in run_command("scontrol", "show", "hostnames", self.node_list).split():
            yield _query_field("NodeAddr", "node", node) or node

    def is_preempted(self) -> bool:
        return _query_field("PreemptTime", "job", self.job_id).isdigit()

    def requeue(self) -> None:
        """Return this job to the queue under the same id. SLURM then terminates its processes."""
        run_command("scontrol", "requeue", self.job_id)


class QueuedJob(NamedTuple):
    job_id: str
    is_running: bool
    reason: str
    comment: str  # Snakemake writes the rule and its wildcards here.


@cache
def list_user_jobs() -> list[QueuedJob]:
    try:
        output = run_command("squeue", "--me", "-h", "-o", "%i|%T|%r|%k")
    except UserError as error:  # The results may have been copied off the cluster.
        log.warning("%s Its jobs may show as stopped or waiting.", error)
        return []
    rows = (line.split("|", 3) for line in output.splitlines())
    return [QueuedJob(job_id, state != "PENDING", reason, comment) for job_id, state, reason, comment in rows]


def is_preempt_mode_cancel(partition: str) -> bool:
    return "CANCEL" in _query_field("PreemptMode", "partition", partition)


def get_config_value(name: str) -> str:
    return _query_field(name, "config")


def _query_field(name: str, *entity: str) -> str:
    """Return the value of `name` in the output of `scontrol show ENTITY`, or "" if it is absent."""
    match = re.search(rf"\b{name} *= *(\S+)", run_command("scontrol", "show", *entity))
    return match[1] if match else ""


def _parse_time_limit(time_limit: str) -> float:
    """Convert [[days-]hours:]minutes:seconds, or a word such as `infinite`, to minutes."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", time_limit)
    if not match:
        return math.inf
    days, hours, minutes = (int(group or 0) for group in match.groups())
    return (days * 24 + hours) * 60 + minutes
