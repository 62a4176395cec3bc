"""Formats the output of `voxmake status`."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from textwrap import indent
from typing import get_args

from voxmake.evaluation.results.files import is_scored_in_characters, is_synthetic
from voxmake.pipeline.planning.jobs import JobState, JobStatus, get_job_statuses
from voxmake.pipeline.planning.names import RESULTS
from voxmake.pipeline.planning.run_links import find_run_directory
from voxmake.pipeline.planning.run_record import (
    RunRecord,
    list_experiment_directories,
    read_origins,
    read_published_paths,
)
from voxmake.pipeline.planning.stage import get_log_path
from voxmake.training.run_files import METRICS_FILE
from voxmake.utils.errors import UserError, format_unknown_name
from voxmake.utils.tsv import read_tsv

# Jobs in these states are listed by rule, on one line for each state.
PENDING_STATE_LABELS = {"queued": "queued", "waiting": "waiting for Snakemake to be run again"}


def format_status(names: Sequence[str]) -> Iterator[str]:
    """Yield the status lines of recipes or `recipe/language` pairs. Empty `names` selects all of them."""
    directories = {f"{path.parent.name}/{path.name}": path for path in list_experiment_directories()}
    if not directories:
        raise UserError(
            f"Snakemake has not run in {Path.cwd()}. Specify its working directory with --directory."
        )
    requested_names = [name.strip("/").removeprefix(f"{RESULTS}/") for name in names]
    valid_names = {*directories, *(directory.parent.name for directory in directories.values())}
    for name in requested_names:
        if name not in valid_names:
            raise UserError(format_unknown_name("experiment", name, valid_names))
    for name, directory in directories.items():
        if not requested_names or name in requested_names or directory.parent.name in requested_names:
            summary, *details = _format_experiment(directory)
            yield f"{name}: {summary}"
            yield from (indent(line, "  ") for line in details)


def _format_experiment(directory: Path) -> Iterator[str]:
    """Yield a summary line, followed by the details of unfinished jobs."""
    record = RunRecord.read(directory)
    if not record:
        yield "no record of its jobs. Run Snakemake on its wer.tsv once."
        return
    jobs = list(get_job_statuses(record, record.is_live))
    state_counts = Counter(job.state for job in jobs)
    if state_counts["done"] == len(jobs):
        unpublished_paths = record.requested_paths - read_published_paths(directory)
        # The `check` stage has no published output.
        if all("/check/" in path for path in unpublished_paths):
            yield ", ".join(["done", *_format_scores(directory, record)])
        else:
            yield "made, but not yet published"
        return
    yield ", ".join(f"{state_counts[state]} {state}" for state in get_args(JobState) if state_counts[state])
    for job in jobs:
        if job.state in ("failed", "stopped"):
            yield f"{job.rule_name} {job.state}; its log is {get_log_path(job.path)}"
            yield indent(job.detail, "  ")
        elif job.state == "running" or job.detail:
            yield "; ".join(filter(None, [f"{job.rule_name} {job.state}", job.detail, _format_progress(job)]))
    for state, label in PENDING_STATE_LABELS.items():
        rule_counts = Counter(job.rule_name for job in jobs if job.state == state and not job.detail)
        if rule_counts:
            rules = (f"{rule} ({count})" if count > 1 else rule for rule, count in rule_counts.items())
            yield f"{label}: {', '.join(rules)}"


def _format_scores(directory: Path, record: RunRecord) -> Iterator[str]:
    test_set_directories = sorted(
        origin_path.parent
        for origin_path, store_path in read_origins(directory).items()
        if store_path in record.requested_paths and origin_path.parent != directory
    )
    for test_set_directory in test_set_directories:
        for row in read_tsv(test_set_directory / "wer.tsv"):
            metric = "CER" if is_scored_in_characters(test_set_directory) else "WER"
            yield f"{row['testset']} {metric} {row['err']}"
    if any(map(is_synthetic, test_set_directories)):
        yield "on synthetic speech"


def _format_progress(job: JobStatus) -> str:
    """Describe the progress of a download or a training. It is empty for other jobs."""
    partial_download = Path(f"{job.path}.partial")
    if partial_download.exists():
        return f"{partial_download.stat().st_size / 1e6:,.0f} MB so far"
    run_directory = find_run_directory(job.path)
    if not run_directory:
        return ""
    metrics_path = run_directory / METRICS_FILE
    rows = [row for row in read_tsv(metrics_path) if row["seconds_left"]]
    if not rows:
        return ""
    last_row = rows[-1]
    row_age_s = time.time() - metrics_path.stat().st_mtime if job.state == "running" else 0.0
    elapsed_s = float(last_row["seconds"]) + row_age_s
    remaining_s = max(0.0, float(last_row["seconds_left"]) - row_age_s)
    loss = next((f", loss {row['train_loss']}" for row in reversed(rows) if row["train_loss"]), "")
    fraction = elapsed_s / max(1.0, elapsed_s + remaining_s)
    remaining = timedelta(seconds=round(remaining_s))
    return f"epoch {last_row['epoch']}, step {last_row['step']}{loss}; {fraction:.0%}, {remaining} left"
