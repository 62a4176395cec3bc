"""Checks the site's SLURM settings by test-submitting the jobs that they produce."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from voxmake.cli.doctor import Finding
from voxmake.config.cluster import ClusterSettings
from voxmake.pipeline.cluster import slurm
from voxmake.pipeline.cluster.check import find_partition_errors
from voxmake.pipeline.planning.experiment import Experiment
from voxmake.pipeline.planning.resources import ResourceEstimator
from voxmake.pipeline.planning.stage import Stage
from voxmake.utils.errors import UserError

# The sbatch flag of each Snakemake resource.
SBATCH_FLAGS = {
    "slurm_account": "--account",
    "qos": "--qos",
    "slurm_partition": "--partition",
    "nodes": "--nodes",
    "tasks": "--ntasks",
    "cpus_per_task": "--cpus-per-task",
    "gres": "--gres",
    "mem_mb": "--mem",
    "runtime": "--time",
}
# The maximum interval at which the executor plugin polls job states.
MAX_POLL_INTERVAL_S = 180


def check_cluster(cluster: ClusterSettings, experiments: Sequence[Experiment]) -> Iterator[Finding]:
    gpu_counts = [getattr(experiment.recipe.train, "gpus", None) or 1 for experiment in experiments]
    gpu_count = 0 if cluster.cpu_only else max(gpu_counts, default=1)
    try:
        partition_errors = list(find_partition_errors(cluster, gpu_count))
        yield from (Finding("FAULT", "SLURM", message) for message in partition_errors)
        yield from _check_status_command()
        yield from _check_plugin_limits(cluster)
    except UserError as error:
        yield Finding("FAULT", "SLURM", str(error))
        return
    if not partition_errors:
        yield from _check_submissions(cluster, experiments)


def _check_submissions(cluster: ClusterSettings, experiments: Sequence[Experiment]) -> Iterator[Finding]:
    """Run `sbatch --test-only` once for each distinct resource request."""
    estimator = ResourceEstimator(cluster, slurm.list_partition_node_types)
    rule_by_flags = {}
    for experiment in experiments:
        for rule_name, stage in _select_representative_stages(experiment).items():
            resources = estimator.get_placement(stage) | {
                "mem_mb": estimator.estimate_memory_mb(stage, 1),
                "runtime": estimator.estimate_runtime_minutes(stage, 1),
            }
            rule_by_flags[tuple(_format_sbatch_flags(resources))] = rule_name
    for flags, rule_name in rule_by_flags.items():
        job = f"a `{rule_name}` job ({' '.join(flags)})"
        try:
            slurm.run_command("sbatch", "--test-only", "--requeue", *flags, "--wrap=true")
            yield Finding("ok", "SLURM", f"sbatch accepts {job}.")
        except UserError as error:
            hint = "Correct the `cluster` section, or train.gpus and train.nodes."
            yield Finding("FAULT", "SLURM", f"sbatch rejects {job}. {error} {hint}")


def _select_representative_stages(experiment: Experiment) -> dict[str, Stage]:
    """Return a CPU stage and a GPU stage, by rule name."""
    test_set = experiment.data.test_sets[0]
    stages = {"manifest": experiment.data.plan_split(test_set).manifest}
    if experiment.recipe.train:
        return stages | {"train": experiment.model.train}
    return stages | {"decode": experiment.evaluation.plan_decoding(test_set)[0]}


def _check_status_command() -> Iterator[Finding]:
    try:
        slurm.run_command("sacct", "-nXj1")
    except UserError:
        min_job_age_s = int(slurm.get_config_value("MinJobAge"))
        if 0 < min_job_age_s <= MAX_POLL_INTERVAL_S:
            yield Finding(
                "FAULT",
                "SLURM",
                f"sacct does not work and MinJobAge is {min_job_age_s} s, so Snakemake can miss a job's "
                "completion. Ask the administrator to enable accounting, or to set MinJobAge to 300 or more.",
            )


def _check_plugin_limits(cluster: ClusterSettings) -> Iterator[Finding]:
    partitions = {
        node_type.partition
        for names in (cluster.cpu_partition, cluster.gpu_partition)
        for node_type in slurm.list_partition_node_types(names)
    }
    if cancelling_partitions := [name for name in sorted(partitions) if slurm.is_preempt_mode_cancel(name)]:
        yield Finding(
            "note",
            "SLURM",
            f"{cancelling_partitions[0]} cancels the jobs that it pre-empts, and Snakemake waits for those "
            "indefinitely. If `voxmake status` shows nothing running, press Ctrl-C and run the same command.",
        )
    if os.getenv("SLURM_CONF"):
        try:
            slurm.run_command("env", "-u", "SLURM_CONF", "sinfo", "--noheader")
        except UserError:
            yield Finding(
                "note",
                "SLURM",
                "SLURM needs SLURM_CONF here, which Snakemake removes inside a job. If jobs fail with no "
                "log, put scripts named srun, squeue and scontrol first on PATH, which set it again.",
            )


def _format_sbatch_flags(resources: dict[str, Any]) -> Iterator[str]:
    yield from (f"{flag}={resources[name]}" for name, flag in SBATCH_FLAGS.items() if resources.get(name))
    if resources.get("gpu"):
        yield f"--gpus={':'.join(str(part) for part in (resources['gpu_model'], resources['gpu']) if part)}"
