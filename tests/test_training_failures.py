"""Batches that do not fit in memory, losses that are not finite, and loaders that fail."""

import multiprocessing
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.models import SAMPLE_RATE, make_noise, make_tiny_model, make_tone_dataset
from support.training import (
    MUON,
    assert_same_weights,
    make_deterministic_lm,
    make_deterministic_model,
    make_lm_trainer,
    make_trainer,
    record_gradients,
)
from voxmake.data.batching import RankBatch
from voxmake.data.loader import load_batches
from voxmake.data.speech_dataset import create_waveform_split
from voxmake.data.utterances import UtteranceSet
from voxmake.utils.errors import UserError


def limit_memory(model, max_audio_s=10, from_micro_batch=0):
    """Make larger micro-batches run out of memory. Returns a list of the row counts of those that fit."""
    row_counts = []

    def check_memory(module, inputs):
        features, _ = inputs
        audio_s = features.shape[:2].numel() * model.hop_length / SAMPLE_RATE
        if module.training and len(row_counts) >= from_micro_batch and audio_s > max_audio_s:
            raise torch.OutOfMemoryError
        if module.training:
            row_counts.append(len(features))

    model.normalize.register_forward_pre_hook(check_memory)
    return row_counts


def make_limited_lm(max_tokens):
    """Return a language model that runs out of memory on a training micro-batch of more tokens."""

    def check_memory(module, inputs):
        if module.training and inputs[0].numel() > max_tokens:
            raise torch.OutOfMemoryError

    model = make_deterministic_lm()
    model.decoder.embedding.register_forward_pre_hook(check_memory)
    return model


@pytest.mark.parametrize("from_micro_batch", [0, 1], ids=["before step 1", "within the step"])
def test_a_batch_that_does_not_fit_is_split_within_one_step(tmp_path, from_micro_batch):
    utterances = UtteranceSet.from_arrays(make_noise(*[2] * 8), [[2, 3, index % 5 + 2] for index in range(8)])
    model, settings = make_deterministic_model(), {"epochs": 1, "batch_s": 16}
    row_counts = limit_memory(model, from_micro_batch=from_micro_batch)
    actual = record_gradients(make_trainer(tmp_path / "split", model, utterances, **settings))
    expected = record_gradients(
        make_trainer(tmp_path / "unsplit", make_deterministic_model(), utterances, **settings)
    )
    assert row_counts[1:] == [4, 4]
    assert len(actual) == 1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_an_utterance_that_cannot_fit_is_named_before_step_1(tmp_path):
    utterances = UtteranceSet.from_arrays(make_noise(*[2] * 8, 12), [[2]] * 9)
    trainer = make_trainer(tmp_path, utterances=utterances, batch_s=16)
    limit_memory(trainer.model)
    with pytest.raises(UserError, match=r"utterance 'utterance-8' has 12 s of audio.*durations\.max_s"):
        trainer.train()
    assert trainer.state.step == 0


def test_a_language_model_reports_smaller_micro_batches_in_tokens(tmp_path, caplog):
    caplog.set_level("INFO")
    make_lm_trainer(tmp_path, make_limited_lm(max_tokens=30), [[2, 3, 4, 5]] * 10, epochs=1).train()
    assert "reducing micro-batches to 25 tokens" in caplog.text
    assert "audio" not in caplog.text


def test_a_sentence_that_cannot_fit_is_reported_in_tokens(tmp_path):
    trainer = make_lm_trainer(tmp_path, make_limited_lm(max_tokens=30), [[2, 3], [4] * 39])
    with pytest.raises(UserError, match=r"sentence 'sentence-1' has 40 tokens.*lm\.transformer"):
        trainer.train()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_nonfinite_steps_name_their_utterance_keep_the_weights_and_end_the_run(tmp_path, caplog, optimizer):
    utterances = make_tone_dataset(3)
    utterances.read_waveforms([1])[0][100] = np.nan
    trainer = make_trainer(
        tmp_path, utterances=utterances, epochs=70, optimizer=MUON | {"type": optimizer, "weight_decay": 0.1}
    )
    with pytest.raises(UserError, match="10 consecutive steps"):
        trainer.train()
    assert caplog.messages == [
        f"Step {step} is skipped: the loss is not finite for utterance-1." for step in range(1, 11)
    ]
    assert_same_weights(trainer.model, make_tiny_model())


def test_training_converges_despite_one_nonfinite_utterance(tmp_path):
    utterances = make_tone_dataset(40)
    utterances.read_waveforms([1])[0][100] = np.nan
    epochs = make_trainer(tmp_path, make_tiny_model(block="conformer"), utterances, epochs=4).train().epochs
    assert epochs[-1].valid_loss < 0.8 * epochs[0].valid_loss


@pytest.mark.filterwarnings("ignore")
def test_a_failed_loader_leaves_no_worker_process(monkeypatch):
    def fail_to_read(_indices):
        raise OSError("a stale file handle")

    # Only a GPU's loader has workers. No batch reaches the copy stream, so this runs without one.
    splits = {"train": create_waveform_split(replace(make_tone_dataset(2), read_waveforms=fail_to_read))}
    requests = [("train", RankBatch(np.arange(2), 2, 16000))] * 9
    with pytest.raises(OSError, match=r"(?s)DataLoader worker.*stale") as error_info:
        list(load_batches(splits, requests, torch.device("cuda")))
    # The traceback keeps the loader alive, so garbage collection cannot have stopped the workers.
    assert not multiprocessing.active_children(), error_info.value
