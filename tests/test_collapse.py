"""Detecting a collapsed training, and restarting it."""

import pytest
from support.models import TINY_MODEL, make_tiny_model, make_tone_dataset
from support.training import MUON, StopAtStep, assert_same_weights, make_trainer
from voxmake.config.training import TrainSettings
from voxmake.training import collapse
from voxmake.training.state import EpochResult, TrainerState


def make_state(train_losses, error=100, valid_loss=100, restart_steps=()):
    epochs = [
        EpochResult(
            epoch=number,
            step=300 * number,
            seconds=1,
            train_loss=loss,
            valid_loss=valid_loss,
            valid_accuracy=None,
            valid_ctc_error=error,
        )
        for number, loss in enumerate(train_losses, 1)
    ]
    return TrainerState(epochs=epochs, restart_steps=restart_steps)


@pytest.mark.parametrize(
    ("state", "completed_fraction", "expected"),
    [
        pytest.param(make_state([100, 100, 99]), 0.2, True, id="stalled"),
        pytest.param(make_state([60, 40, 100]), 0.2, True, id="diverged"),
        pytest.param(make_state([100, 100]), 0.2, False, id="the initial plateau"),
        pytest.param(make_state([100, 95, 90]), 0.2, False, id="slow"),
        pytest.param(make_state([100, 100, 99], error=40), 0.2, False, id="converged"),
        pytest.param(make_state([1, 1, 1]), 0.2, False, id="overfitted"),
        pytest.param(make_state([100, 100, 99]), 0.9, False, id="too late"),
        pytest.param(make_state([100] * 5, restart_steps=[900]), 0.3, False, id="just restarted"),
        pytest.param(make_state([100] * 9, restart_steps=[600, 1500]), 0.5, False, id="no restart left"),
    ],
)
def test_only_a_collapsed_run_restarts(state, completed_fraction, expected):
    assert collapse.should_restart(state, TrainSettings(max_restarts=2), completed_fraction) == expected


@pytest.mark.parametrize(
    ("min_stalled_steps", "expected"),
    [
        (1, "If so, lower train.optimizer.lr to 3e-07, or raise"),
        (400, "after 2 steps. A CTC model starts by"),
    ],
)
def test_a_run_that_emits_only_blanks_says_what_to_change(
    tmp_path, monkeypatch, caplog, min_stalled_steps, expected
):
    monkeypatch.setattr(collapse, "MIN_STALLED_STEPS", min_stalled_steps)
    model = make_tiny_model(decoder=None)
    model.ctc.bias.data[0] = 20
    make_trainer(tmp_path, model, epoch_steps=1, optimizer={"lr": 1e-6}).train()
    assert expected in caplog.text


def test_a_collapsed_run_restarts_and_learns(tmp_path, monkeypatch):
    monkeypatch.setattr(collapse, "MIN_STALLED_STEPS", 20)

    def create_trainer(name, max_restarts):
        encoder = TINY_MODEL["encoder"] | {"block": "separable_conv", "conv_kernel": 7, "dropout": 0}
        model, optimizer = make_tiny_model(encoder=encoder, decoder=None), MUON | {"type": "adam", "lr": 0.18}
        settings = {"epochs": 12, "epoch_steps": 20, "optimizer": optimizer, "max_restarts": max_restarts}
        return make_trainer(tmp_path / name, model, make_tone_dataset(32), **settings)

    collapsed = create_trainer("collapsed", 0).train()
    whole = create_trainer("whole", 2)
    state = whole.train()
    stopped, resumed = (create_trainer("resumed", 2) for _ in range(2))
    stopped.train(StopAtStep(stopped, state.restart_steps[0] - 1))
    resumed.train()

    assert collapsed.epochs[-1].valid_ctc_error > 60 > 20 > state.epochs[-1].valid_ctc_error
    assert all(epoch.step > state.restart_steps[-1] for epoch in state.get_best_epochs("latest", 20))
    assert_same_weights(resumed.model, whole.model)
