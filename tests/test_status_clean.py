"""`voxmake status` and `clean`, with a real Snakemake."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import voxmake
from support.finished import TARGETS, make_site_config
from support.stages import read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake, start_snakemake, wait_until
from voxmake.pipeline.planning.jobs import get_job_statuses
from voxmake.pipeline.planning.run_record import RunRecord, RunRequest
from voxmake.pipeline.planning.stage import get_log_path
from voxmake.utils.locks import get_lock_path, hold_lock

pytestmark = pytest.mark.xdist_group("finished")

STORE = Path("results/store")


@pytest.fixture
def workdir_copy(finished_workdir, workdir):
    return shutil.copytree(finished_workdir, workdir, symlinks=True, dirs_exist_ok=True)


def list_store_entries(stage_name="*"):
    return {path for path in STORE.glob(f"{stage_name}/[!.]*") if path.parent.name != "logs"}


def test_status_tracks_a_training_and_clean_keeps_it(workdir_copy, voxmake_command):
    initial_entries = list_store_entries()
    wer = read_tsv_rows(workdir_copy / "results/an4/en/wer.tsv")[0]["err"]
    assert voxmake_command("status", "an4") == f"an4/en: done, test WER {wer}\n"
    assert (
        "nothing to free" in voxmake_command("clean", "--delete") and list_store_entries() == initial_entries
    )
    with start_snakemake(workdir_copy, TARGETS[1], **make_site_config(epochs=5000)) as process:
        wait_until(
            lambda: any(len(read_tsv_rows(path)) > 5 for path in STORE.glob("runs/*/metrics.tsv")), process
        )
        assert re.fullmatch(
            r"an4-base/en: 1 running, 3 queued, \d+ done\n"
            r"  train running; epoch \d+, step \d+, loss [\d.]+; \d+%, .*\d:\d\d:\d\d left\n"
            r"  queued: average, decode, score\n",
            voxmake_command("status", "results/an4-base/en"),
        )
        during_training = list_store_entries()
        voxmake_command("clean", "--delete")
        assert list_store_entries() == during_training
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    while "running" in (status := voxmake_command("status")):
        time.sleep(0.05)
    assert "train stopped" in status and "waiting for Snakemake to be run again: average" in status
    voxmake_command("clean", "--delete")
    assert list_store_entries() == during_training and list(STORE.glob("train/.*.draft"))

    run_snakemake(workdir_copy, "--unlock", **make_site_config())
    assert "train" not in parse_job_counts(run_snakemake(workdir_copy, TARGETS[1], **make_site_config()))
    assert voxmake_command("status", "an4-base").startswith("an4-base/en: done")
    voxmake_command("clean", "--delete")
    assert not list(STORE.glob("train/.*.draft"))


def test_clean_deletes_only_specified_models_and_keeps_results_complete(workdir_copy, voxmake_command):
    initial_entries = list_store_entries()
    run_directory = STORE / "runs" / Path("results/an4-base/en/training").resolve().name
    assert "results/an4-base/en needs" in voxmake_command("clean", "--delete", run_directory, fails=True)[1]
    shutil.rmtree("results/an4-base")
    preview = voxmake_command("clean")
    assert (
        "would free" in preview and str(run_directory) in preview and list_store_entries() == initial_entries
    )

    assert "Freed" in voxmake_command("clean", "--delete")
    assert {path.parent.name for path in initial_entries - list_store_entries()} == {
        "labels",
        "train",
        "decode",
        "score",
        "summary",
    }
    assert "Nothing to be done" in run_snakemake(workdir_copy, "-n", TARGETS[0], **make_site_config())
    assert "Did you mean" in voxmake_command("clean", "--delete", "results", fails=True)[1]
    (average,) = re.findall(r"results/store/average/\S+", preview)
    voxmake_command("clean", "--delete", run_directory)
    assert not {"train", "average"} & set(
        parse_job_counts(run_snakemake(workdir_copy, "-n", *TARGETS, **make_site_config()))
    )
    voxmake_command("clean", "--delete", average)
    assert len(list_store_entries("runs")) == len(list_store_entries("average")) == 1
    job_counts = parse_job_counts(run_snakemake(workdir_copy, "-n", *TARGETS, **make_site_config()))
    assert {"train", "labels"} <= set(job_counts)
    assert "convert" not in job_counts


def test_clean_refuses_while_dependencies_are_unknown(workdir_copy, voxmake_command):
    (STORE / "decode/.orphan.0123abcd.draft").mkdir()
    with hold_lock(get_lock_path(STORE / "decode/orphan"), "testing"):
        assert "still writing" in voxmake_command("clean", "--delete", fails=True)[1]
    record = Path("results/an4/en/.plan.json")
    record.write_text(json.dumps({"format": 2}))
    assert f"{record} has format version 2" in voxmake_command("clean", "--delete", fails=True)[1]
    record.unlink()
    assert "is not recorded" in voxmake_command("clean", "--delete", fails=True)[1]


def test_clean_keeps_the_link_targets_of_a_referenced_stored_model(workdir_copy, voxmake_command):
    (fused,) = list_store_entries("fuse")
    config = make_site_config()
    config["recipes"]["again"] = {"extends": "an4-base", "model": {"from": str(fused)}, "train": None}
    run_snakemake(workdir_copy, "results/again/en/model", **config)
    shutil.rmtree("results/an4")
    voxmake_command("clean", "--delete")
    assert voxmake.load(fused).bundle.ngram


def test_crash_is_reported_by_its_exception(workdir):
    log_path = get_log_path("results/store/train/one")
    log_path.parent.mkdir(parents=True)
    traceback = 'Traceback (most recent call last):\n  File "x.py", line 1\n    step()\n'
    log_path.write_text(
        f"2027-01-01 10:00:00,000 ERROR The stage crashed.\n{traceback}RuntimeError: no memory\nTry less.\n"
    )
    request = RunRequest(
        wanted=["results/store/average/one"], asked_at=0, host="", process=0, born_at=0, on_slurm=False
    )
    inputs = {"results/store/average/one": ["results/store/train/one"], "results/store/train/one": []}
    assert [
        job[1:] for job in get_job_statuses(RunRecord(requests=[request], inputs=inputs), is_live=True)
    ] == [
        ("failed", "The stage crashed. RuntimeError: no memory\nTry less."),
        ("waiting", ""),
    ]


def test_status_and_clean_suggest_the_directory_flag_outside_a_working_directory(workdir, voxmake_command):
    assert all("--directory" in voxmake_command(name, fails=True)[1] for name in ("status", "clean"))
