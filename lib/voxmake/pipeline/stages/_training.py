"""Runs a training job to completion: in this process, on several GPUs, or across SLURM allocations."""

import logging
import math
import os
import sys
import time
from pathlib import Path

import torch

from voxmake.evaluation.results.software import record_software_versions
from voxmake.pipeline.cluster import launch
from voxmake.pipeline.cluster.slurm import Allocation
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.distributed import DistributedContext
from voxmake.training.job import TrainingJob, train_on_rank
from voxmake.training.state import TrainerState
from voxmake.utils.devices import count_granted_gpus, select_device
from voxmake.utils.errors import StoppedError, UserError
from voxmake.utils.logs import add_log_file, get_log_files
from voxmake.utils.startup import import_and_freeze_gc

log = logging.getLogger(__name__)

# Training stops this long before its allocation ends, or a quarter of the allocation if that is less.
DEADLINE_MARGIN_S = 300
# With a smaller part of `train.batch_s`, a further GPU adds more overhead than throughput.
MIN_BATCH_S_PER_GPU = 200
# How long to wait for SLURM to terminate this process after a requeue.
REQUEUE_TIMEOUT_S = 120
LOG_FILE = "train.log"
RANK_COMMAND = (sys.executable, "-m", "voxmake.pipeline.stages", "train_rank")


def train_until_finished(
    job: TrainingJob, threads: int, temp_directory: Path, is_submitted: bool
) -> TrainerState:
    """Return the run's final state, training first unless it is finished.

    `is_submitted` means that the SLURM job was submitted for this stage alone, and so may be requeued.
    """
    checkpoints = CheckpointManager(job.run_directory)
    job.run_directory.mkdir(parents=True, exist_ok=True)
    # Snakemake truncates a job's own log in each allocation.
    add_log_file(job.run_directory / LOG_FILE)
    if checkpoints.read_final_state():
        log.info("The same settings and data were already trained in %s.", job.run_directory)
    else:
        record_software_versions(job.run_directory)
        allocation = Allocation.from_environment()
        job.deadline = _compute_deadline(allocation) if allocation else None
        _train_or_requeue(job, allocation if is_submitted else None, threads, temp_directory / "job.json")
    state = checkpoints.read_final_state()
    assert state
    return state


def _compute_deadline(allocation: Allocation) -> float | None:
    margin_s = min(DEADLINE_MARGIN_S, (allocation.end_time - allocation.start_time) / 4)
    return allocation.end_time - margin_s if math.isfinite(allocation.end_time) else None


def _train_or_requeue(job: TrainingJob, allocation: Allocation | None, threads: int, job_path: Path) -> None:
    """Return only if the run is finished. `allocation` is None unless it belongs to this stage alone."""
    checkpoints = CheckpointManager(job.run_directory)
    initial_step = checkpoints.get_latest_step()
    has_succeeded = _run_ranks(job, allocation, threads, job_path)
    if checkpoints.read_final_state():
        return
    step = checkpoints.get_latest_step()
    is_past_deadline = has_succeeded and job.deadline and time.time() >= job.deadline
    if allocation and is_past_deadline and step == initial_step:
        raise UserError("This allocation was too short to make progress. Raise cluster.max_minutes.")
    # A requeued job keeps its id, so Snakemake continues to wait, and keeps its retries for real crashes.
    if allocation and (is_past_deadline or allocation.is_preempted()):
        log.info("Requeuing SLURM job %s, to resume after step %d.", allocation.job_id, step)
        allocation.requeue()
        time.sleep(REQUEUE_TIMEOUT_S)
    location = f" in SLURM job {allocation.job_id}" if allocation else ""
    details = f"{location}; see {job.run_directory / LOG_FILE}. The same command resumes after step {step}."
    if not has_succeeded:
        raise UserError(f"Training failed{details}")
    if is_past_deadline:
        raise UserError(f"Training ran out of time{details}")
    raise StoppedError(f"Training was stopped{details}")


def _run_ranks(job: TrainingJob, allocation: Allocation | None, threads: int, job_path: Path) -> bool:
    """Run one rank for each GPU. Returns whether all have succeeded."""
    # Speech batches vary in shape, which otherwise fragments the GPU's memory.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    process_count = torch.cuda.device_count() or count_granted_gpus() or 1
    if not allocation:
        # A sharded model uses further GPUs for their memory, however small the batch is.
        useful_count = (
            process_count if job.train.shard else max(1, int(job.train.batch_s // MIN_BATCH_S_PER_GPU))
        )
        process_count = min(process_count, job.train.gpus or useful_count)
        if job.train.gpus and job.train.gpus > process_count:
            log.warning("train.gpus is %d, but this machine has fewer GPUs.", job.train.gpus)
        if job.train.nodes > 1:
            log.warning("train.nodes has no effect without --profile slurm. Training on this machine.")
    if process_count == 1 and not (allocation and allocation.node_count > 1):
        if job.train.shard:
            log.warning("train.shard has no effect with one process. Use several GPUs, with train.gpus.")
        import_and_freeze_gc("torch._dynamo")  # PyTorch's optimizers would import it anyway, more slowly.
        train_on_rank(job, DistributedContext(), select_device())
        return True
    job_path.write_text(job.model_dump_json())
    command = [*RANK_COMMAND, "--job", str(job_path), "--log", *get_log_files()]
    try:
        if allocation and allocation.node_count > 1:
            return launch.launch_on_all_nodes(allocation, process_count, threads, command)
        return launch.launch_on_this_node(process_count, threads, command)
    finally:
        job_path.unlink()
