"""The input, parameter and resource functions of the rules that write to the store."""

import math
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from textwrap import indent
from typing import Any

from snakemake.io import ancient

from voxmake.config.loading import Config
from voxmake.config.upstream_choice import Machine
from voxmake.config.yaml_file import read_yaml
from voxmake.pipeline.cluster.check import find_partition_errors
from voxmake.pipeline.cluster.slurm import NodeType, list_partition_node_types, remove_query_filters
from voxmake.pipeline.planning.jobs import get_job_statuses
from voxmake.pipeline.planning.names import RESULTS, STORE
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.resources import (
    GPU_RESOURCES,
    PLACEMENT_RESOURCES,
    Placement,
    ResourceEstimator,
)
from voxmake.pipeline.planning.run_links import create_training_link
from voxmake.pipeline.planning.run_record import RunRecord, list_input_paths
from voxmake.pipeline.planning.snakemake_adapter import SnakemakeAdapter, Wildcards
from voxmake.pipeline.planning.stage import Stage, get_log_path, list_required_programs
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS
from voxmake.pipeline.planning.targets import Targets, exit_on_user_error
from voxmake.pipeline.planning.upstream_chooser import UpstreamChooser, describe_cluster, detect_machine
from voxmake.text.phonemes import create_pronouncer
from voxmake.utils.errors import UserError
from voxmake.utils.programs import describe_missing_programs

MAX_CONVERSION_THREADS = 4


class Rules:
    """Snakemake passes `wildcards`, `input`, `output` and `attempt` to these functions by name."""

    def __init__(self, snakemake: SnakemakeAdapter, site_config: Mapping[str, Any]) -> None:
        self.snakemake = snakemake
        # A directory that `voxmake init` made has recipes of its own.
        recipe_directory = (
            None if snakemake.is_module else snakemake.main_snakefile.parent / "config" / "recipes"
        )
        with exit_on_user_error():
            for path in snakemake.config_files:
                read_yaml(path)  # Snakemake's own parser accepts a duplicate key.
            self.planner = Planner(
                Config(site_config, recipe_directory), UpstreamChooser(self._detect_machine)
            )
        self.estimator = ResourceEstimator(self.planner.config.cluster, self._list_node_types)
        self.targets = Targets(self.planner, snakemake.force_output)
        self._records: dict[str, RunRecord] = {}
        self._forced_flags: dict[str, bool] = {}

    def declare_inputs(self, rule_name: str) -> Callable[[Wildcards], dict[str, list[str]]]:
        """A stage's path determines its result, so a finished one ignores its inputs' modification times.

        After a forced or incomplete job, Snakemake considers only the jobs that it reaches through inputs
        that are not `ancient`. No such input may lie between that job and the target, or Snakemake would exit
        successfully without making the target.
        """

        def get_inputs(wildcards: Wildcards) -> dict[str, list[str]]:
            stage = self._get_stage(rule_name, wildcards)
            is_finished = Path(stage.path).exists()
            if not (is_finished or stage.spec.may_be_unneeded):
                return stage.inputs
            # Snakemake would rerun a finished stage, even a training, along with a deleted input.
            omits_missing_inputs = is_finished and not (
                stage.spec.has_temporary_input
                or self.snakemake.is_inside_cluster_job
                or self._is_forced(stage.path)
            )
            return {
                name: [
                    path if self._is_forced(path) else ancient(path)
                    for path in paths
                    if not omits_missing_inputs or Path(path).exists()
                ]
                for name, paths in stage.inputs.items()
            }

        return get_inputs

    def declare_settings(self, rule_name: str) -> Callable[[Wildcards, object], str]:
        # Snakemake does not track a function that takes `output`, so a moved corpus reruns nothing.
        return lambda wildcards, output: self._get_stage(rule_name, wildcards).serialize_settings()

    def declare_resources(self, rule_name: str) -> dict[str, Callable[..., object]]:
        def declare_estimate(estimate: Callable[[Stage, int], int]) -> Callable[..., int]:
            return lambda wildcards, input, attempt: estimate(self._get_stage(rule_name, wildcards), attempt)

        def declare_placement(resource: str) -> Callable[[Wildcards], object]:
            return lambda wildcards: self._get_placement(rule_name, wildcards).get(resource)

        gpu_resources = GPU_RESOURCES if STAGE_SPECS[rule_name].uses_gpu else ()
        return {
            "mem_mb": declare_estimate(self.estimator.estimate_memory_mb),
            "runtime": declare_estimate(self.estimator.estimate_runtime_minutes),
            **{resource: declare_placement(resource) for resource in (*PLACEMENT_RESOURCES, *gpu_resources)},
        }

    def declare_training_threads(self, rule_name: str) -> Callable[[Wildcards], int]:
        """On one machine, a training takes every core, so that two never share a GPU."""
        return lambda wildcards: int(
            self._get_placement(rule_name, wildcards).get("cpus_per_task") or self.snakemake.core_count
        )

    def get_conversion_threads(self, wildcards: Wildcards) -> int:
        """On one machine a split's shards share the cores, and small splits leave some for other jobs."""
        if self.snakemake.targets_cluster:
            return MAX_CONVERSION_THREADS
        settings = self._get_stage("convert", wildcards).settings
        concurrent_jobs = max(settings["shard_count"], 1 if settings["split"] == "train" else 2)
        return min(MAX_CONVERSION_THREADS, math.ceil(self.snakemake.core_count / concurrent_jobs))

    def get_conversion_priority(self, wildcards: Wildcards) -> float:
        """Below other jobs, but above training. Small splits run last, with the large one's later stages."""
        return -0.5 / self._get_stage("convert", wildcards).settings["shard_count"]

    def is_submitted(self, wildcards: Wildcards, output: object) -> bool:
        return self.snakemake.is_inside_cluster_job

    def on_start(self) -> None:
        """Exit before the first job if any job could never run, and record what was requested."""
        # Jobs are matched by output, because a module's rules may have been renamed.
        stages = self.planner.store.stages
        pending_stages = [stages[path] for path in self.snakemake.list_pending_outputs() if path in stages]
        with exit_on_user_error():
            _check_prerequisites(pending_stages)
            if self.snakemake.submits_to_slurm:
                # The executor plugin polls with this environment, and waits indefinitely for a hidden job.
                remove_query_filters(os.environ)
                self._check_cluster(pending_stages)
            self._record_requests()
            self.planner.upstream_chooser.record_choices()

    def on_error(self) -> None:
        """Print why each job failed. Snakemake names only a log, and a cluster job prints nothing here."""
        failures = {
            job.path: (experiment_name, job)
            for experiment_name, record in self._records.items()
            for job in get_job_statuses(record, is_live=False)
            if job.state in ("failed", "stopped")
        }
        for experiment_name, job in failures.values():
            heading = f"{experiment_name}: {job.rule_name} {job.state}. Its log is {get_log_path(job.path)}"
            print("", heading, indent(job.detail, "  "), "", sep="\n", file=sys.stderr)

    def _is_forced(self, path: str) -> bool:
        """Return whether the stage at `path`, or any stage that it depends on, is forced or incomplete."""
        if path not in self._forced_flags:
            inputs = self.planner.store.stages[path].inputs.values()
            self._forced_flags[path] = self.snakemake.is_output_forced(path) or any(
                self._is_forced(input_path) for input_paths in inputs for input_path in input_paths
            )
        return self._forced_flags[path]

    def _check_cluster(self, stages: list[Stage]) -> None:
        if self.snakemake.has_resource_overrides:
            return  # They take precedence over the `cluster` section.
        cluster, max_gpu_count = self.planner.config.cluster, 0
        for stage in stages:
            if stage.spec.uses_gpu and not cluster.cpu_only:
                train = stage.get_train_settings()
                max_gpu_count = max(max_gpu_count, train.gpus if train and train.gpus else 1)
        if errors := list(find_partition_errors(cluster, max_gpu_count)):
            raise UserError("\n".join(errors))

    def _record_requests(self) -> None:
        planned_inputs = {path: list_input_paths(stage) for path, stage in self.planner.store.stages.items()}
        for (recipe_name, language), requested_paths in self.targets.requested_paths.items():
            directory = Path(RESULTS, recipe_name, language)
            self._records[f"{recipe_name}/{language}"] = RunRecord.write(
                directory, requested_paths, planned_inputs, self.snakemake.submits_to_slurm
            )
            train_stage = self.planner.get_experiment(recipe_name, language).model.planned_train_stage
            if train_stage:
                create_training_link(directory, train_stage.path)

    def _detect_machine(self) -> Machine:
        if self.snakemake.targets_cluster:
            return describe_cluster(self.planner.config.cluster)
        return detect_machine(self.snakemake.core_count)

    def _list_node_types(self, partition: str | None) -> list[NodeType]:
        with exit_on_user_error():
            return list_partition_node_types(partition) if self.snakemake.submits_to_slurm else []

    def _get_placement(self, rule_name: str, wildcards: Wildcards) -> Placement:
        if not self.snakemake.targets_cluster:
            return {}
        return self.estimator.get_placement(self._get_stage(rule_name, wildcards))

    def _get_stage(self, rule_name: str, wildcards: Wildcards) -> Stage:
        with exit_on_user_error():
            return self.planner.get_stage(f"{STORE}/{rule_name}/{wildcards.stage}")


def _check_prerequisites(stages: list[Stage]) -> None:
    """Raise `UserError` if a stage lacks its source, a system program or an eSpeak NG language."""
    for stage in stages:
        if stage.source and stage.source.unavailable_reason:
            raise UserError(stage.source.unavailable_reason)
    if error := describe_missing_programs(list_required_programs(stages)):
        raise UserError(error)
    for phonemes in {stage.settings.get("phonemes") for stage in stages}:
        if phonemes and phonemes.espeak:
            create_pronouncer(phonemes)
