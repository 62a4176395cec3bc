"""Trainers and batches for tiny models."""

import numpy as np
import torch
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.training import TrainSettings
from voxmake.data.batching import RankBatch
from voxmake.data.lm_dataset import TextDataset, create_text_data
from voxmake.data.speech_dataset import create_waveform_split
from voxmake.models.nn.lm import LanguageModel
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.signals import StopCondition
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer

from support.models import TINY_MODEL, make_tiny_model, make_tone_dataset

MUON = {"type": "muon", "lr": 0.01, "schedule": "linear_decay", "warmup_steps": 10}
AUGMENT = {
    "speeds": [0.9, 1.1],
    "time_warp": 3,
    "time_masks": 1,
    "frequency_masks": 1,
    "frequency_mask_bins": 3,
}


def make_trainer(directory, model=None, utterances=None, distributed=None, valid=None, **overrides):
    """Return a trainer of a speech model. `overrides` are training settings."""
    settings = TrainSettings(**{"epochs": 2, "batch_s": 4, "optimizer": MUON, **overrides})
    model = model or make_tiny_model()
    train, valid = utterances or make_tone_dataset(16), valid or make_tone_dataset(6, seed=1)
    data = create_speech_data(model, train, valid, settings)
    return Trainer(model, data, settings, CheckpointManager(directory), distributed)


def make_lm_trainer(directory, model, sentences, **overrides):
    """Return a trainer that trains and validates a language model on lists of token ids."""
    settings = TrainSettings(**{"epochs": 2, "batch_s": 50, "optimizer": MUON, **overrides})
    dataset = make_text_dataset(sentences)
    return Trainer(model, create_text_data(dataset, dataset), settings, CheckpointManager(directory))


def make_text_dataset(sentences):
    ids = [f"sentence-{index}" for index in range(len(sentences))]
    return TextDataset(ids, sentences, np.array([len(tokens) for tokens in sentences]))


def make_deterministic_model(block="e_branchformer"):
    """Return a tiny model without dropout."""
    no_dropout = {"dropout": 0, "attention_dropout": 0}
    encoder = TINY_MODEL["encoder"] | no_dropout | {"block": block}
    return make_tiny_model(encoder=encoder, decoder=TINY_MODEL["decoder"] | no_dropout)


def make_deterministic_lm():
    """Return a tiny language model of 8 tokens, without dropout."""
    torch.manual_seed(0)
    sizes = {"blocks": 1, "heads": 2, "ffn_units": 16, "width": 16, "embedding": 8}
    return LanguageModel(TransformerLmSettings(**sizes, dropout=0, attention_dropout=0), 8)


def read_batch(split, indices=None, empty_rows=0, step=None):
    """Return the examples at `indices`, by default all, as the model receives them."""
    lengths = split.dataset.lengths
    indices = np.arange(len(lengths)) if indices is None else np.array(indices)
    batch = split.read_batch(RankBatch(indices, len(indices) + empty_rows, int(lengths[indices].max()), step))
    return split.transfer_batch(batch, torch.device("cpu"))


def collate_utterances(utterances, indices=None, empty_rows=0):
    return read_batch(create_waveform_split(utterances), indices, empty_rows)


def record_gradients(trainer):
    """Train, and return the gradients that the optimizer received in each step."""
    optimizer, gradients = trainer.train_step.optimizer, []
    step_optimizer = optimizer.step

    def record_and_step(*arguments):
        gradients.append([parameter.grad.clone() for parameter in optimizer.parameters])
        return step_optimizer(*arguments)

    optimizer.step = record_and_step
    trainer.train()
    return gradients


class StopAtStep(StopCondition):
    """Stops `trainer` once it has taken `step`."""

    def __init__(self, trainer, step):
        super().__init__()
        self.trainer = trainer
        self.step = step

    def should_stop(self):
        return self.trainer.state.step >= self.step


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
