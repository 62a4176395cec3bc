"""Determines the state of each job of an experiment from the store, the logs and SLURM's queue."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from voxmake.pipeline.cluster.slurm import list_user_jobs
from voxmake.pipeline.planning.job_events import JobEvent, get_events_path, read_events
from voxmake.pipeline.planning.legacy_logs import parse_legacy_log
from voxmake.pipeline.planning.run_record import RunRecord, list_dependencies
from voxmake.pipeline.planning.stage import get_log_path, get_rule_name
from voxmake.utils.locks import get_lock_path, is_lock_held

JobState = Literal["failed", "stopped", "running", "queued", "waiting", "done"]

MAX_WARNINGS_SHOWN = 3
# A job opens its log before it takes its lock, and a network file system can delay its output.
LATENCY_S = 30
SILENT_EXIT_MESSAGE = (
    "The job exited with no message, as it does when it is cancelled or exceeds its memory or time limit. "
    "Run the same command again; on a cluster, with --set-resources {rule}:mem_mb=N {rule}:runtime=MINUTES."
)


class JobStatus(NamedTuple):
    path: str
    state: JobState
    detail: str = ""

    @property
    def rule_name(self) -> str:
        return get_rule_name(self.path)


def get_job_statuses(record: RunRecord, is_live: bool) -> Iterator[JobStatus]:
    """Yield each job after its inputs. A job also counts as done once every job that depends on it is.

    `is_live` says whether Snakemake is running, and so will start the jobs whose inputs can be made.
    """
    requested_paths, inputs = record.requested_paths, record.inputs
    unfinished_paths = set(list_dependencies(requested_paths, inputs, lambda path: not Path(path).exists()))
    blocked_paths: set[str] = set()
    for path in list_dependencies(requested_paths, inputs, lambda path: path in inputs):
        if path not in unfinished_paths:
            yield JobStatus(path, "done")
            continue
        will_run = is_live and blocked_paths.isdisjoint(inputs[path])
        status = _get_unfinished_status(path, record, will_run)
        if status.state in ("failed", "stopped", "waiting"):
            blocked_paths.add(path)
        yield status


def _get_unfinished_status(path: str, record: RunRecord, will_run: bool) -> JobStatus:
    _, _, rule_name, stage_name = path.split("/", 3)
    slurm_jobs = list_user_jobs() if any(request.on_slurm for request in record.requests) else []
    for job in slurm_jobs:
        if job.comment.endswith(f"{rule_name}_wildcards_{stage_name}"):
            if job.is_running:
                return JobStatus(path, "running", f"SLURM job {job.job_id}")
            return JobStatus(path, "queued", f"SLURM job {job.job_id}: {job.reason}")
    if is_lock_held(get_lock_path(Path(path))):
        return JobStatus(path, "running")

    log_path = get_log_path(path)
    if not log_path.exists() or (logged_at := log_path.stat().st_mtime) < record.requests[0].requested_at:
        return JobStatus(path, "queued" if will_run else "waiting")
    events = _load_events(log_path)
    event_kinds = {event.kind for event in events}
    if event_kinds & {"error", "stopped"}:
        return JobStatus(path, "stopped" if "stopped" in event_kinds else "failed", _format_cause(events))

    # The comment of a group job has its rules' names, but no wildcards.
    is_in_group_job = any(
        job.is_running and rule_name in job.comment.split("_") and "wildcards" not in job.comment
        for job in slurm_jobs
    )
    if is_in_group_job or (will_run and time.time() - logged_at < LATENCY_S):
        return JobStatus(path, "running")
    return JobStatus(path, "stopped", SILENT_EXIT_MESSAGE.format(rule=rule_name))


def _load_events(log_path: Path) -> list[JobEvent]:
    events_path = get_events_path(log_path)
    return read_events(events_path) if events_path.exists() else parse_legacy_log(log_path)


def _format_cause(events: list[JobEvent]) -> str:
    """List the first warnings and then every error, without the duplicates that several ranks cause."""
    warnings = [event.message for event in events if event.kind == "warning"]
    errors = [event.message for event in events if event.kind != "warning"]
    return "\n".join(dict.fromkeys(warnings[:MAX_WARNINGS_SHOWN] + errors))
