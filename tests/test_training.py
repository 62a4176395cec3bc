"""The training loop, its losses, optimizers and metrics."""

import os
import subprocess
import sys

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from support.models import make_tiny_model, make_tone_dataset, measure_tone_accuracy
from support.training import collate_utterances, make_trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from voxmake.config.training import OptimizerSettings, TrainSettings
from voxmake.models.nn.batch_norm import MaskedBatchNorm
from voxmake.models.nn.layers import make_padding_mask
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.head_losses import compute_label_smoothing_loss
from voxmake.training.loss import AsrLoss
from voxmake.training.muon import Muon
from voxmake.training.optimizer import compute_lr_factor
from voxmake.training.state import EpochResult, TrainerState


@pytest.mark.parametrize(
    ("overrides", "search"),
    [({}, "joint"), ({"block": "conformer"}, "joint"), ({"decoder": None, "block": "gated_conv"}, "greedy")],
)
def test_a_model_learns_to_recognize_unseen_tone_sequences(tmp_path, overrides, search):
    model = make_tiny_model(normalize="utterance", **overrides)
    make_trainer(tmp_path, model, make_tone_dataset(80), epochs=20).train()
    assert measure_tone_accuracy(model.eval(), search) >= 0.8


def test_max_steps_ends_within_an_epoch(tmp_path):
    state = make_trainer(tmp_path, max_steps=2, epochs=70).train()
    assert [(result.epoch, result.step) for result in state.epochs] == [(1, 2)]


def test_only_the_best_epochs_are_kept(tmp_path):
    state = make_trainer(tmp_path, epochs=5, keep_best=2).train()
    best = sorted(state.epochs, key=lambda result: result.valid_loss)[:2]
    assert {path.name for path in tmp_path.glob("epoch-*")} == {
        f"epoch-{result.epoch}.safetensors" for result in best
    }


def test_averaging_takes_the_mean(tmp_path):
    models = [make_tiny_model(seed=seed) for seed in range(3)]
    checkpoints = CheckpointManager(tmp_path)
    with checkpoints.acquire_ownership():
        for epoch, model in enumerate(models):
            checkpoints.save_epoch_weights(epoch, model)
    first, _, last = (model.state_dict() for model in models)
    torch.testing.assert_close(
        CheckpointManager(tmp_path).average_weights([0, 2]),
        {key: (first[key] + last[key]) / 2 for key in first},
    )


@pytest.mark.parametrize(
    ("losses", "should_stop"), [([5, 4, 4.5, 4.2], False), ([5, 4, 4.5, 4.2, 4], True), ([5, 6, 6, 4], False)]
)
def test_early_stopping_follows_the_patience_setting(losses, should_stop):
    other_fields = {"step": 1, "seconds": 1, "train_loss": 1, "valid_accuracy": None, "valid_ctc_error": 1}
    epochs = [
        EpochResult(epoch=number, valid_loss=loss, **other_fields) for number, loss in enumerate(losses, 1)
    ]
    assert bool(TrainerState(epochs=epochs).get_stop_reason(TrainSettings(patience=2))) == should_stop


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_attention_loss_is_the_kl_divergence(smoothing):
    logits, targets = torch.randn(6, 9), torch.arange(6)
    smoothed_targets = torch.full((6, 9), smoothing / 8).scatter(1, targets[:, None], 1 - smoothing)
    expected = F.kl_div(logits.log_softmax(-1), smoothed_targets, reduction="none").sum(-1)
    torch.testing.assert_close(compute_label_smoothing_loss(logits, targets, smoothing), expected)


def test_the_published_schedule_peaks_at_the_end_of_its_warm_up():
    factors = [
        compute_lr_factor(OptimizerSettings(warmup_steps=15000), step, 0) for step in (1500, 15000, 60000)
    ]
    assert factors == pytest.approx([0.1, 1, 0.5])


def test_muon_matches_torch_optim_muon():
    torch.manual_seed(0)
    initial_matrices = [torch.randn(shape) for shape in ((8, 24), (24, 8), (8, 24))]
    actual, expected = ([torch.nn.Parameter(matrix.clone()) for matrix in initial_matrices] for _ in range(2))
    optimizers = Muon(actual, 0.02, 0.1, 5), torch.optim.Muon(expected, 0.02, 0.1)
    for _ in range(3):
        for actual_matrix, expected_matrix in zip(actual, expected, strict=True):
            actual_matrix.grad = torch.randn_like(actual_matrix)
            expected_matrix.grad = actual_matrix.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # torch.optim.Muon computes in bfloat16. The weights have moved about ten times this far.
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_the_loss_of_an_utterance_does_not_depend_on_its_batch():
    loss_module, utterances = AsrLoss(make_tiny_model(), TrainSettings()), make_tone_dataset(5)

    def evaluate_batch(batch):
        output = loss_module(batch)
        accuracy = loss_module.head_losses["decoder"].count_metric(output.heads["decoder"], batch)
        return output.losses, accuracy.numerator

    losses, correct_count = evaluate_batch(collate_utterances(utterances, empty_rows=2))
    single_results = [evaluate_batch(collate_utterances(utterances, [index])) for index in range(5)]
    single_losses, single_correct_counts = zip(*single_results, strict=True)
    torch.testing.assert_close(losses, torch.cat([*single_losses, torch.zeros(2)]))
    assert correct_count == sum(single_correct_counts)


def test_masked_batch_norm_matches_pytorch_on_the_unpadded_frames():
    x, is_padding = torch.randn(3, 9, 4) + 2, make_padding_mask(torch.tensor([9, 4, 0]), 9)
    batch_norm, reference = MaskedBatchNorm(4), torch.nn.BatchNorm1d(4)
    for training in (True, False):
        expected = reference.train(training)(x[~is_padding])
        torch.testing.assert_close(batch_norm.train(training)(x, is_padding)[~is_padding], expected)


def test_metrics_are_written_to_a_table_and_to_tensorboard(tmp_path):
    epochs = make_trainer(tmp_path, epochs=3).train().epochs
    table = pd.read_csv(tmp_path / "metrics.tsv", sep="\t")
    events = EventAccumulator(str(tmp_path)).Reload()
    losses = pytest.approx([result.valid_loss for result in epochs], abs=1e-3)
    assert table["valid_loss"].tolist() == losses
    assert [event.value for event in events.Scalars("valid/loss")] == losses
    assert table["step"].tolist() == [result.step for result in epochs]
    assert table.notna().all(axis=None)
    assert table["data_wait_percent"].between(0, 100).all()
    assert table["seconds_left"].iloc[-1] == 0


def test_the_triton_kernels_match_pytorch_in_the_interpreter():
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "lib")}
    process = subprocess.run(
        [sys.executable, "-m", "support.kernel_checks"], cwd=ROOT / "tests", env=environment
    )
    assert process.returncode == 0
