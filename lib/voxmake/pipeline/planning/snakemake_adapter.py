"""The only module that reads Snakemake's `workflow` object, most of which is not a public API."""

from pathlib import Path
from typing import Any, Protocol


class Wildcards(Protocol):
    """A job's wildcard values, as attributes."""

    def __getattr__(self, name: str) -> str: ...


class SnakemakeAdapter:
    """Create it while the Snakefile is parsed. The DAG and the executor exist only later."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        # Whether another Snakefile includes voxmake's with `module`.
        self.is_module: bool = not workflow.modifier.is_main_snakefile()

    @property
    def main_snakefile(self) -> Path:
        return Path(self._workflow.main_snakefile)

    @property
    def config_files(self) -> list[Path]:
        return [Path(path) for path in self._workflow.configfiles]

    @property
    def core_count(self) -> int:
        return self._workflow.cores

    @property
    def submits_to_slurm(self) -> bool:
        return getattr(self._workflow.executor_plugin, "name", "") == "slurm"

    @property
    def is_inside_cluster_job(self) -> bool:
        return self._workflow.remote_exec

    @property
    def targets_cluster(self) -> bool:
        """Whether jobs run on a cluster or, in a dry run, would."""
        # A dry run replaces the executor, but only an executor that submits jobs limits their number.
        return bool(
            self.submits_to_slurm
            or self.is_inside_cluster_job
            or (self._workflow.dryrun and self._workflow.resource_settings.nodes)
        )

    @property
    def has_resource_overrides(self) -> bool:
        """Whether --set-resources was given."""
        return bool(self._workflow.resource_settings.overwrite_resources)

    def is_output_forced(self, path: str) -> bool:
        """Return whether a flag such as --forcerun, or an interrupted job, makes Snakemake rewrite `path`.

        Call this from an input function, while the DAG is built.
        """
        dag = self._workflow.dag
        if path in dag.forcefiles or any(rule.is_producer(path) for rule in dag.forcerules):
            return True
        # Snakemake adds the incomplete outputs to `forcefiles` only after it has built the DAG.
        is_marked = not dag.ignore_incomplete and self._workflow.persistence._filter_incomplete_keys([path])
        return bool(is_marked) and Path(path).exists()

    def force_output(self, path: str) -> None:
        """Rerun the job that writes `path`. Call this from an input function, while the DAG is built."""
        self._workflow.dag.forcefiles.add(path)

    def list_pending_outputs(self) -> list[str]:
        """List the outputs of every job that will run."""
        return [str(path) for job in self._workflow.dag.needrun_jobs() for path in job.output]
