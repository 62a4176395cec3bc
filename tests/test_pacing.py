"""A run that falls behind `train.minutes` skips steps."""

from types import SimpleNamespace

import pytest
from support.training import make_trainer
from voxmake.training import trainer as trainer_module

STEP_COUNT = 40
BUDGET_S = 600


def train_with_step_duration(directory, monkeypatch, step_s, minutes=BUDGET_S / 60):
    """Return the final state and the learning rate factors, under a clock that only a step advances."""
    trainer, lr_factors = make_trainer(directory, epochs=2, epoch_steps=STEP_COUNT // 2, minutes=minutes), []
    update = trainer.train_step.update

    def record_update(batches, example_count, step, lr_factor):
        lr_factors.append(lr_factor)
        return update(batches, example_count, step, lr_factor)

    monkeypatch.setattr(trainer.train_step, "update", record_update)
    monkeypatch.setattr(trainer_module, "time", SimpleNamespace(monotonic=lambda: step_s * len(lr_factors)))
    return trainer.train(), lr_factors


def test_a_slow_run_completes_its_schedule_within_the_budget(tmp_path, monkeypatch):
    state, lr_factors = train_with_step_duration(tmp_path, monkeypatch, 1.4 * BUDGET_S / STEP_COUNT)
    assert 0.9 * BUDGET_S < state.seconds <= BUDGET_S
    assert (state.step, len(state.epochs)) == (STEP_COUNT, 2)
    assert len(lr_factors) == STEP_COUNT - state.skipped_step_count
    assert lr_factors[-1] <= 0.1


@pytest.mark.parametrize(
    ("step_s", "minutes", "expected_count"), [(13, 10, 0), (1000, None, 0), (1000, 10, STEP_COUNT // 2)]
)
def test_only_a_late_run_skips_steps_and_at_most_half(tmp_path, monkeypatch, step_s, minutes, expected_count):
    state, _ = train_with_step_duration(tmp_path, monkeypatch, step_s, minutes)
    assert state.skipped_step_count == expected_count
