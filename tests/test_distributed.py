"""Data-parallel training on several ranks over gloo."""

import pytest
import torch
from support.models import make_tiny_model, make_tone_dataset
from support.ranks import run_on_ranks
from support.training import AUGMENT, StopAtStep, make_deterministic_model, make_trainer, record_gradients
from voxmake.training.checkpoint import CheckpointManager

# Seven utterances of unequal length in one step.
ONE_STEP = {"utterances": make_tone_dataset(7), "epochs": 1, "batch_s": 100}


def test_ranks_and_micro_batches_do_not_change_the_gradient(tmp_path):
    def compute_gradients(name, distributed=None, **overrides):
        model = make_deterministic_model()
        return record_gradients(
            make_trainer(tmp_path / name, model, distributed=distributed, **ONE_STEP | overrides)
        )

    expected = compute_gradients("single")
    with_micro_batches = compute_gradients("micro_batches", pass_s=4)
    with_ranks = run_on_ranks(
        2, tmp_path / "ranks", lambda distributed: compute_gradients("two", distributed)
    )
    assert len(expected) == 1
    for actual in (with_micro_batches, *with_ranks):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("block", ["e_branchformer", "conformer"])
def test_the_world_size_changes_no_metric_even_if_some_ranks_have_no_utterances(tmp_path, block):
    def train_one_epoch(name, distributed=None):
        settings = {"batch_s": 3, "buckets": 2, "epochs": 1, "optimizer": {"lr": 1e-5, "warmup_steps": 1}}
        model = make_deterministic_model(block)
        trainer = make_trainer(tmp_path / name, model, make_tone_dataset(9), distributed, **settings)
        gradients = record_gradients(trainer)
        (epoch,) = trainer.state.epochs
        return gradients[0], dict(model.named_buffers()), epoch.model_dump(exclude={"seconds"})

    expected = train_one_epoch("single")
    for actual in run_on_ranks(
        3, tmp_path / "ranks", lambda distributed: train_one_epoch("three", distributed)
    ):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_ranks_resume_exactly_and_any_world_size_keeps_the_data_order(tmp_path):
    def train_until(last_step, name, distributed=None):
        """Return the weights, and each step's learning rate factor and this rank's utterances."""
        trainer = make_trainer(tmp_path / name, make_tiny_model(), distributed=distributed, augment=AUGMENT)
        update, steps = trainer.train_step.update, {}

        def record_and_update(batches, example_count, step, lr_factor):
            steps[step] = lr_factor, [utterance_id for batch in batches for utterance_id in batch.ids]
            return update(batches, example_count, step, lr_factor)

        trainer.train_step.update = record_and_update
        # Only the last rank is told to stop.
        is_last_rank = not distributed or distributed.rank == distributed.world_size - 1
        trainer.train(StopAtStep(trainer, last_step if is_last_rank else 100))
        return trainer.model.state_dict(), steps

    def merge_steps(*results):
        steps_by_rank = [steps for _, steps in results]
        return {
            step: (
                lr_factor,
                sorted(utterance_id for steps in steps_by_rank for utterance_id in steps[step][1]),
            )
            for step, (lr_factor, _) in steps_by_rank[0].items()
        }

    def train_all_runs(distributed):
        runs = (100, "uninterrupted"), (3, "interrupted"), (100, "interrupted"), (4, "resized")
        return [train_until(last_step, name, distributed) for last_step, name in runs]

    results_by_rank = run_on_ranks(3, tmp_path / "ranks", train_all_runs)
    uninterrupted, _, resumed, before_resize = zip(*results_by_rank, strict=True)
    assert CheckpointManager(tmp_path / "resized").get_latest_step() == 4
    after_resize = train_until(100, "resized")
    torch.testing.assert_close(resumed[0][0], uninterrupted[0][0], atol=0, rtol=0)
    assert merge_steps(*before_resize) | merge_steps(after_resize) == merge_steps(*uninterrupted)
