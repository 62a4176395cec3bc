"""`--profile slurm` on a real SLURM of two nodes. Its GPUs are placeholders: ranks train on the CPU."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import chdir
from itertools import chain
from pathlib import Path

import pytest
import torch
import yaml
from support import ROOT, require_dependency
from support.corpus import make_kathbath_archives, make_kathbath_files, write_tree
from support.stages import TINY_RECIPE, build_stage, read_tsv_rows
from support.workflow import (
    load_epoch_weights,
    make_fault_injection_env,
    run_snakemake,
    start_snakemake,
    wait_for_output,
    wait_until,
)
from voxmake.config.loading import Config
from voxmake.pipeline.cluster import slurm
from voxmake.pipeline.planning.planner import Planner

pytestmark = pytest.mark.xdist_group("cluster")

TRAIN_TARGET = "results/tiny/hindi/model", "--until", "train"
SLURM_PROFILE = "--profile", "slurm"


@pytest.fixture(scope="module", autouse=True)
def cluster():
    script = ROOT / "tests/support/local-slurm"
    require_dependency(
        os.geteuid() == 0 and shutil.which("sbatch"), "root, and Debian's slurm-wlm, munge and iproute2"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = 10000 + probe.getsockname()[1] % 6000
    # Not under tmp_path, which is too long for a socket's path.
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        subprocess.run(
            [script, "start", directory], env={**os.environ, "LOCAL_SLURM_PORT": str(port)}, check=True
        )
        patch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
        Path(directory).chmod(0o755)  # An ordinary user reads the configuration, and uses munge's socket.
        yield
        subprocess.run([script, "stop", directory], check=True)


@pytest.fixture(scope="module")
def prepared_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    write_tree(directory / "corpus", make_kathbath_archives(make_kathbath_files()))
    with chdir(directory):
        experiment = plan_tiny_experiment()
        for path in chain.from_iterable(experiment.model.train.inputs.values()):
            build_stage(experiment, experiment.store.stages[path])
    return directory


@pytest.fixture(autouse=True)
def clear_slurm_caches():
    yield
    slurm.list_node_types.cache_clear()
    slurm.list_user_jobs.cache_clear()


@pytest.fixture
def directory(tmp_path, prepared_directory):
    return shutil.copytree(prepared_directory, tmp_path / "work", symlinks=True)


def make_site_config(cluster=(), **train):
    train = {**TINY_RECIPE["train"], "epochs": 1000, "max_steps": 60, "batch_s": 2, **train}
    corpus = {**TINY_RECIPE["corpus"], "test_sets": ["test"], "test_parts": 2}
    return {
        "sources": {"kathbath": "corpus"},
        "recipes": {"tiny": {**TINY_RECIPE, "train": train, "corpus": corpus}},
        "cluster": {"gpu_partition": "gpu", "cpus_per_gpu": 1, **dict(cluster)},
    }


def plan_tiny_experiment(**train):
    return Planner(Config(make_site_config(**train))).get_experiment("tiny", "hindi")


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def query_submitted_jobs(directory, fields):
    """Return the squeue `fields` of each job that Snakemake submitted from `directory`, in that order."""
    job_ids = re.findall(r"submitted with SLURM jobid (\d+)", (directory / "snakemake.out").read_text())
    return [
        run_slurm_command("squeue", "-h", "-t", "all", "-j", job, "-o", fields).strip() for job in job_ids
    ]


def read_train_log(directory):
    return (directory / "results/tiny/hindi/training/train.log").read_text()


@pytest.mark.slow
def test_two_gpus_give_two_ranks_and_each_rule_runs_in_its_partition(directory):
    run_snakemake(directory, "results/tiny/hindi/wer.tsv", "--omit-from", "train", **make_site_config())
    run_snakemake(
        directory, "results/tiny/hindi/wer.tsv", *SLURM_PROFILE, **make_site_config(gpus=2, max_steps=4)
    )
    assert sorted(re.findall(r"Rank \d of \d", read_train_log(directory))) == ["Rank 0 of 2", "Rank 1 of 2"]
    placements = [
        re.sub(r"rule_(\w+?)_wild\S+", r"\1", job) for job in query_submitted_jobs(directory, "%k %P %T")
    ]
    assert placements == ["train gpu COMPLETED", "average cpu COMPLETED", *["decode gpu COMPLETED"] * 2]
    assert read_tsv_rows(directory / "results/tiny/hindi/wer.tsv")[0]["sentences"] == "2"


def test_two_nodes_resume_exactly_after_preemption(
    directory, tmp_path, prepared_directory, monkeypatch, voxmake_command
):
    train = {"max_steps": 8, "save_every_s": 1e-6}
    with start_snakemake(
        directory,
        *TRAIN_TARGET,
        *SLURM_PROFILE,
        # With this filter of the user's, squeue would list none of the jobs.
        env=make_fault_injection_env(wait_for_signal_once_at=4) | {"SQUEUE_PARTITION": "cpu"},
        **make_site_config(nodes=2, **train),
    ) as process:
        wait_until(lambda: len(list(directory.glob("waiting-*"))) == 2, process)
        monkeypatch.chdir(directory)
        job_id = query_submitted_jobs(directory, "%i")[0]
        assert f"train running; SLURM job {job_id}" in voxmake_command("status")
        run_slurm_command("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")

        # Two ranks of one machine train while SLURM delays the requeued job.
        workstation = shutil.copytree(prepared_directory, tmp_path / "workstation", symlinks=True)
        monkeypatch.chdir(workstation)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
        experiment = plan_tiny_experiment(gpus=2, **train)
        build_stage(experiment, experiment.model.train)
        wait_for_output(directory, process)
    (resumed_at,) = re.findall(r"Resuming after step (\d+)", read_train_log(directory))
    # srun is signalled too, and sometimes terminates the ranks before they have saved.
    assert re.findall(r"Stopped and saved after step (\d+)", read_train_log(directory)) in ([resumed_at], [])
    assert query_submitted_jobs(directory, "%D %T") == ["2 COMPLETED"]
    torch.testing.assert_close(load_epoch_weights(directory), load_epoch_weights(workstation), atol=0, rtol=0)


def test_an_ordinary_user_sees_a_job_in_a_hidden_partition(tmp_path, monkeypatch):
    as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"
    for program in ("sbatch", "squeue", "sinfo", "scontrol"):
        (tmp_path / program).write_text(f'#!/bin/sh\nexec {as_nobody} {shutil.which(program)} "$@"\n')
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir("/")
    job_id = run_slurm_command(
        "sbatch", "--parsable", "--hold", "-p", "hidden", "-J", "run", "--wrap", "true"
    )
    job_id = job_id.strip()
    # The plugin queries SLURM when it is imported, so the cluster must be running.
    from snakemake_executor_plugin_slurm.job_status_query import query_job_status_squeue

    plugin_command, environment = shlex.split(query_job_status_squeue("run")), dict(os.environ)
    assert not subprocess.check_output(plugin_command, env=environment)
    slurm.remove_query_filters(environment)
    assert subprocess.check_output(plugin_command, env=environment, text=True) == f"{job_id}|PENDING\n"
    assert [job.job_id for job in slurm.list_user_jobs()] == [job_id]
    assert slurm.list_partition_node_types("hidden")
    assert not slurm.is_preempt_mode_cancel("hidden")
    run_slurm_command("scancel", job_id)


@pytest.mark.slow
def test_a_training_that_exceeds_its_time_limit_needs_no_retry(directory):
    config = make_site_config({"max_minutes": 1}, max_steps=45)
    run_snakemake(
        directory,
        *TRAIN_TARGET,
        *SLURM_PROFILE,
        "--retries",
        "0",
        env=make_fault_injection_env(pause_s=1),
        **config,
    )
    assert "Requeuing SLURM job" in read_train_log(directory)
    assert query_submitted_jobs(directory, "%l %T") == ["1:00 COMPLETED"]


@pytest.mark.slow
def test_a_job_that_times_out_resumes_with_more_memory_and_time(directory):
    with start_snakemake(
        directory,
        *TRAIN_TARGET,
        *SLURM_PROFILE,
        env=make_fault_injection_env(hang_once_at=9),
        **make_site_config(save_every_s=1e-6),
    ) as process:
        wait_until((directory / "hung").exists, process)
        run_slurm_command(
            "scontrol", "update", f"JobId={query_submitted_jobs(directory, '%i')[0]}", "EndTime=now+1"
        )
        output = wait_for_output(directory, process)
    assert query_submitted_jobs(directory, "%T") == ["TIMEOUT", "COMPLETED"]
    assert "Resuming after step 8." in read_train_log(directory)
    first_mb, second_mb = (int(memory.rstrip("M")) for memory in query_submitted_jobs(directory, "%m"))
    assert second_mb == pytest.approx(1.5 * first_mb, abs=2)
    assert re.findall(r"runtime=(\d+)", output)[-1] == "61"


@pytest.mark.slow
def test_a_crash_fails_after_three_attempts_and_names_its_log(directory):
    output = run_snakemake(
        directory,
        *TRAIN_TARGET,
        *SLURM_PROFILE,
        env=make_fault_injection_env(crash_at=3),
        succeeds=False,
        **make_site_config(),
    )
    assert query_submitted_jobs(directory, "%T") == ["FAILED"] * 3
    assert f"SLURM-job '{query_submitted_jobs(directory, '%i')[-1]}' failed" in output
    log_path = re.findall(r"log: (results/store/logs/train/\S+\.log)", output)[-1]
    assert "an injected crash" in (directory / log_path).read_text()
    assert "an injected crash" in output.rpartition("train failed")[2]


def test_a_job_that_could_never_start_is_not_submitted(directory):
    output = run_snakemake(
        directory,
        *TRAIN_TARGET,
        *SLURM_PROFILE,
        succeeds=False,
        **make_site_config({"gpu_partition": "gpus"}),
    )
    assert "Unknown partition 'gpus'. Did you mean 'gpu'?" in output
    assert not query_submitted_jobs(directory, "%i")


@pytest.mark.parametrize(
    ("overrides", "fails", "message"),
    [
        ({}, False, "sbatch accepts a `train` job (--partition=gpu"),
        ({"gpus": 3}, True, "a node of gpu has at most 2"),
        ({"nodes": 3}, True, "sbatch rejects a `train` job"),
        ({"cluster": {"gpu_type": "a100"}}, True, "Remove cluster.gpu_type"),
    ],
)
def test_doctor_validates_the_settings_on_the_cluster(
    directory, monkeypatch, voxmake_command, overrides, fails, message
):
    monkeypatch.chdir(directory)
    Path("site.yaml").write_text(yaml.safe_dump(make_site_config(**overrides)))
    output = voxmake_command("doctor", "tiny", "--configfile", "site.yaml", fails=fails)
    assert message in (output[0] if fails else output)
