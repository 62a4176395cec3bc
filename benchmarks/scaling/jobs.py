"""Runs the pipeline's jobs individually, with the commands that Snakemake would run."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from measurement import ResourceUsage
from processes import measure_command
from voxmake import SNAKEFILE

JOB_PATTERN = re.compile(r"^(?:local)?rule (\w+):$.*?^    log: (\S+).*?^Shell command: ([^\n]+)", re.M | re.S)
CONFIG_FILE = "config.json"
SNAKEMAKE = ("snakemake", "--snakefile", SNAKEFILE, "--configfile", CONFIG_FILE, "--cores", "1")


class Job(NamedTuple):
    rule_name: str
    log_path: str
    command: str

    def measure(self) -> ResourceUsage:
        Path(self.log_path).parent.mkdir(parents=True, exist_ok=True)
        return measure_command("sh", "-c", self.command)


def write_config(**config: object) -> None:
    Path(CONFIG_FILE).write_text(json.dumps(config, default=str))


def plan_jobs(*targets: str) -> Iterator[Job]:
    """Return the jobs of a dry run, in dependency order."""
    dry_run = subprocess.run([*SNAKEMAKE, "-np", *targets], encoding="utf-8", capture_output=True)
    if dry_run.returncode:
        sys.exit(dry_run.stdout + dry_run.stderr)
    return map(Job._make, JOB_PATTERN.findall(dry_run.stdout))


def measure_stage(
    name: str, settings: Mapping[str, object], output_directory: str | None = None
) -> ResourceUsage:
    """Run one stage directly, on inputs that were not built by rules."""
    arguments = json.dumps({**settings, "output_directory": output_directory or name}, default=str)
    return measure_command("python", "-m", "voxmake.pipeline.stages", name, "--settings", arguments)
