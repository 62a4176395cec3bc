"""A training finds its own allocation in the output of a mock squeue."""

import os

import pytest
from voxmake.pipeline.cluster.slurm import Allocation


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo '71|1|n1|100|200'; echo '7|2|n[2-3]|150|900'", Allocation("7", 2, "n[2-3]", 150, 900)),
        ("true", None),
        ("echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1", None),
    ],
    ids=["job array", "recently ended job", "purged job"],
)
def test_the_allocation_is_that_of_the_running_job_with_this_id(tmp_path, monkeypatch, script, expected):
    (tmp_path / "squeue").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert Allocation.from_environment() == expected
