"""Runs Snakemake as a user does, in a separate working directory."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml
from safetensors.torch import load_file

from support import ROOT
from support.fork_server import make_fork_server_env

RUN_TIMEOUT_S = 900
WAIT_TIMEOUT_S = 300


@contextmanager
def start_snakemake(directory, *arguments, env=None, **config):
    """Yield a Snakemake process that writes to snakemake.out. Its process group is killed on exit."""
    (directory / "site.yaml").write_text(yaml.safe_dump(config or {"recipes": {}}))
    command = [
        sys.executable,
        "-m",
        "snakemake",
        *arguments,
        # Tests run in parallel, and PyTorch is many times slower when its threads share a core.
        *(() if {"--cores", "--profile"} & set(arguments) else ("--cores", "1")),
        "--directory",
        directory,
        "--configfile",
        directory / "site.yaml",
    ]
    with (directory / "snakemake.out").open("w") as output_file:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            stdout=output_file,
            stderr=output_file,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_output(directory, process, succeeds=True):
    process.wait(RUN_TIMEOUT_S)
    output = (directory / "snakemake.out").read_text()
    assert (process.returncode == 0) == succeeds, output
    return output


def run_snakemake(directory, *arguments, succeeds=True, uses_fork_server=True, env=None, **config):
    """Return Snakemake's output. A run with a profile or its own PYTHONPATH never uses the fork server."""
    if uses_fork_server and "--profile" not in arguments:
        env = make_fork_server_env(os.getenv("PYTHONPATH")) | (env or {})
    with start_snakemake(directory, *arguments, env=env, **config) as process:
        return wait_for_output(directory, process, succeeds)


def parse_job_counts(output):
    """Map each rule in Snakemake's job table to its job count."""
    table = output.partition("Job stats:")[2].partition("total")[0]
    return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", table, re.MULTILINE)}


def make_fault_injection_env(**faults):
    return {
        "PYTHONPATH": str(Path(__file__).with_name("fault_injection")),
        "INJECTED_FAULTS": json.dumps(faults),
    }


def wait_until(condition, process):
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not condition():
        assert process.poll() is None, "Snakemake exited before the condition held"
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_checkpoint_step(directory):
    return max(
        (int(path.stem.removeprefix("step-")) for path in directory.glob("results/store/runs/*/step-*.pt")),
        default=0,
    )


def load_epoch_weights(directory):
    weights = {path.name: load_file(path) for path in directory.glob("results/store/runs/*/epoch-*")}
    assert weights
    return weights
