"""Killing or interrupting Snakemake changes no bit of the result."""

import os
import random
import signal
import time

import pytest
import torch
from support.corpus import make_kathbath_archives, make_kathbath_files, write_tree
from support.stages import TINY_RECIPE
from support.workflow import (
    get_checkpoint_step,
    load_epoch_weights,
    make_fault_injection_env,
    run_snakemake,
    start_snakemake,
    wait_for_output,
    wait_until,
)

TARGET = "results/tiny/hindi/model", "--cores", "1"
STEP_COUNT = 200


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    source = write_tree(tmp_path_factory.mktemp("corpus"), make_kathbath_archives(make_kathbath_files()))
    train = {
        **TINY_RECIPE["train"],
        "epochs": 1000,
        "max_steps": STEP_COUNT,
        "batch_s": 2,
        "save_every_s": 0.03,
    }
    return {"sources": {"kathbath": str(source)}, "recipes": {"tiny": {**TINY_RECIPE, "train": train}}}


@pytest.fixture(scope="module")
def uninterrupted_directory(tmp_path_factory, config):
    directory = tmp_path_factory.mktemp("uninterrupted")
    run_snakemake(directory, *TARGET, **config)
    return directory


def assert_same_result(directory, uninterrupted_directory):
    torch.testing.assert_close(
        load_epoch_weights(directory), load_epoch_weights(uninterrupted_directory), atol=0, rtol=0
    )
    weights_path = "results/tiny/hindi/model/model.safetensors"
    assert (directory / weights_path).read_bytes() == (uninterrupted_directory / weights_path).read_bytes()


@pytest.mark.xdist_group("interruptions")
@pytest.mark.slow
@pytest.mark.parametrize("kill_count", [3, 20])
def test_sigkill_at_seeded_points_does_not_change_the_weights(
    tmp_path, config, uninterrupted_directory, kill_count
):
    rng = random.Random(0)
    # A fifth of the kills occur during data preparation, and the rest in training, which saves very often.
    temp_patterns = [
        f"results/store/{stage}/.*.draft" for stage in ("convert", "shard", "manifest", "labels")
    ]
    kill_points = [
        *temp_patterns[: kill_count // 5],
        *sorted(rng.sample(range(1, STEP_COUNT - 40), kill_count * 4 // 5)),
    ]
    for point in kill_points:
        with start_snakemake(tmp_path, *TARGET, **config) as process:
            if point in temp_patterns:
                wait_until(lambda point=point: any(tmp_path.glob(point)), process)
            else:
                min_step = max(point, get_checkpoint_step(tmp_path) + 1)
                wait_until(lambda min_step=min_step: get_checkpoint_step(tmp_path) >= min_step, process)
            time.sleep(rng.uniform(0, 0.06))
            os.killpg(process.pid, signal.SIGKILL)
        if point == kill_points[-1]:
            assert "cannot be locked" in run_snakemake(tmp_path, *TARGET, succeeds=False, **config)
        run_snakemake(tmp_path, "--unlock", **config)
    assert "Resuming after step" in run_snakemake(tmp_path, *TARGET, **config)
    assert_same_result(tmp_path, uninterrupted_directory)


@pytest.mark.slow
@pytest.mark.xdist_group("interruptions")
def test_ctrl_c_saves_and_a_trainer_that_outlives_snakemake_is_waited_for(
    tmp_path, config, uninterrupted_directory
):
    slow_options = {"env": make_fault_injection_env(pause_s=0.1), **config}
    with start_snakemake(tmp_path, *TARGET, **slow_options) as process:
        wait_until(lambda: get_checkpoint_step(tmp_path), process)
        os.killpg(process.pid, signal.SIGINT)
        wait_for_output(tmp_path, process, succeeds=False)
        log_path = tmp_path / "results/tiny/hindi/training/train.log"
        stopped_at = get_checkpoint_step(tmp_path)
        assert f"Stopped and saved after step {stopped_at}." in log_path.read_text()
    with start_snakemake(tmp_path, *TARGET, **slow_options) as process:
        wait_until(lambda: get_checkpoint_step(tmp_path) > stopped_at, process)
        process.kill()
        run_snakemake(tmp_path, "--unlock", **config)
        run_snakemake(tmp_path, *TARGET, **config)
    assert log_path.read_text().count("Resuming") == 1
    assert_same_result(tmp_path, uninterrupted_directory)
