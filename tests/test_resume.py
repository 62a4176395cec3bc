"""Training loses nothing to an interruption, a corrupt checkpoint, a full disk or a second trainer."""

import os
import resource
import shutil
import signal
import time

import pandas as pd
import pytest
from support.models import make_tiny_model
from support.training import AUGMENT, StopAtStep, assert_same_weights, make_trainer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.signals import StopCondition
from voxmake.utils import locks
from voxmake.utils.errors import UserError

SETTINGS = {"augment": AUGMENT, "epochs": 70, "max_steps": 20, "keep_best": 1}


def create_trainer(directory, seed=0, **overrides):
    return make_trainer(directory, make_tiny_model(seed=seed, block="conformer"), **SETTINGS | overrides)


def train_until(step, directory, **overrides):
    trainer = create_trainer(directory, **overrides)
    trainer.train(StopAtStep(trainer, step))
    return trainer


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    trainer = create_trainer(tmp_path_factory.mktemp("uninterrupted"))
    trainer.train()
    return trainer


def assert_resumed_run_equals(expected, directory):
    resumed = create_trainer(directory, seed=1)
    resumed.train()
    assert_same_weights(resumed.model, expected.model)
    for metric in ("step", "train_loss", "valid_loss"):
        assert [getattr(epoch, metric) for epoch in resumed.state.epochs] == [
            getattr(epoch, metric) for epoch in expected.state.epochs
        ]
    assert pd.read_csv(directory / "metrics.tsv", sep="\t")["epoch"].dropna().is_unique


def test_a_run_resumes_bit_for_bit_after_sigterm(tmp_path, uninterrupted):
    trainer = create_trainer(tmp_path)
    update = trainer.train_step.update

    def signal_and_update(batches, example_count, step, lr_factor):
        if step == 7:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(batches, example_count, step, lr_factor)

    trainer.train_step.update = signal_and_update
    trainer.train()
    checkpoints = CheckpointManager(tmp_path)
    assert (checkpoints.get_latest_step(), checkpoints.read_final_state()) == (7, None)
    assert_resumed_run_equals(uninterrupted, tmp_path)


def test_a_second_sigterm_does_not_interrupt_the_save(tmp_path):
    trainer = create_trainer(tmp_path)
    save = trainer.checkpoints.save

    def signal_and_save(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        save(*arguments)

    trainer.checkpoints.save = signal_and_save
    trainer.train(StopAtStep(trainer, 1))
    assert CheckpointManager(tmp_path).get_latest_step() == 1


def test_a_run_resumes_bit_for_bit_from_every_step(tmp_path, uninterrupted):
    for step in range(1, 21):
        train_until(step, tmp_path)
    assert_resumed_run_equals(uninterrupted, tmp_path)


def test_training_saves_and_stops_at_its_deadline(tmp_path):
    create_trainer(tmp_path).train(StopCondition(deadline=time.time()))
    assert CheckpointManager(tmp_path).get_latest_step() == 1


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:90000] + b"?" * 900 + content[90900:],
    ],
    ids=["truncated", "overwritten"],
)
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(tmp_path, uninterrupted, caplog, corrupt):
    train_until(12, tmp_path, save_every_s=1e-9)
    previous, newest = CheckpointManager(tmp_path).list_checkpoints()
    newest.write_bytes(corrupt(newest.read_bytes()))
    caplog.set_level("INFO")
    assert_resumed_run_equals(uninterrupted, tmp_path)
    assert f"{newest} is corrupt; renamed to step-12.damaged" in caplog.text
    assert previous.name == "step-11.pt"
    assert "Resuming after step 11." in caplog.text


def test_a_run_does_not_restart_when_all_its_checkpoints_are_corrupt(tmp_path):
    train_until(3, tmp_path, save_every_s=1e-9)
    for path in CheckpointManager(tmp_path).list_checkpoints():
        path.write_bytes(b"")
    with pytest.raises(UserError, match=r"Every checkpoint in .* is corrupt"):
        create_trainer(tmp_path).train()


def test_a_full_disk_loses_no_earlier_checkpoint(tmp_path, uninterrupted):
    train_until(3, tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "step-3.pt").stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not write .*step-5\.pt: File too large"):
            train_until(5, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.glob("*step*")] == ["step-3.pt"]
    assert_resumed_run_equals(uninterrupted, tmp_path)


def test_the_best_epochs_of_every_stored_checkpoint_are_retained(tmp_path):
    for step in (8, 30, 45):
        train_until(step, tmp_path, criterion="latest", max_steps=None)
    checkpoints = CheckpointManager(tmp_path)
    for state in checkpoints.read_all_states():
        assert checkpoints.average_weights([len(state.epochs)])
    assert len(list(tmp_path.glob("epoch-*"))) <= 3


def test_a_finished_run_is_not_trained_again(uninterrupted):
    trainer = create_trainer(uninterrupted.checkpoints.directory)
    assert trainer.train() == uninterrupted.state
    assert_same_weights(trainer.model, make_tiny_model(block="conformer"))


def test_two_trainers_do_not_share_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_S", 0.1)
    with (
        CheckpointManager(tmp_path).acquire_ownership(),
        pytest.raises(UserError, match="Another job is still training"),
    ):
        create_trainer(tmp_path).train()


def test_without_cross_node_locks_the_earlier_trainer_stops(tmp_path):
    trainer = create_trainer(tmp_path / "run", save_every_s=1e-9)
    update = trainer.train_step.update

    def replace_owner_and_update(batches, example_count, step, lr_factor):
        if step == 3:
            with CheckpointManager(tmp_path / "another node").acquire_ownership():
                shutil.copy(tmp_path / "another node/owner", tmp_path / "run")
        return update(batches, example_count, step, lr_factor)

    trainer.train_step.update = replace_owner_and_update
    with pytest.raises(UserError, match="has taken over"):
        trainer.train()
    assert trainer.checkpoints.get_latest_step() == 2
