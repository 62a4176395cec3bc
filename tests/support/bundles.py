"""Tiny bundles."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from voxmake.config.bundle import BundleSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.models.bundle import Bundle
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

from support.models import make_noise, make_peaked_model, make_tiny_model, make_tone_dataset
from support.training import make_trainer

TONE_WORDS = ("do", "re", "mi", "<fa&>")


def make_bundle_without_vad(model, tokenizer):
    """Tiny models transcribe tones and noise, in which voice activity detection finds no speech."""
    decode = {"search": "joint" if model.decoder else "greedy", "vad": False}
    return Bundle(BundleSettings(text={}, model=model.settings, decode=decode), tokenizer, model)


def save_bundle(directory, model, tokenizer):
    directory.mkdir(parents=True)
    make_bundle_without_vad(model, tokenizer).save(directory)
    return directory


def save_random_bundle(directory, **overrides):
    model = make_peaked_model(9, seed=0, **overrides)
    with torch.no_grad():
        model.ctc.bias[[1, -1]] = -20
    return save_bundle(directory, model, Tokenizer.from_vocabulary([WORD_MARK, *"abcde"], "char"))


def save_tone_bundle(directory):
    """Save a trained model that transcribes each tone of `make_tone_dataset` as one of `TONE_WORDS`."""
    return save_bundle(
        directory,
        _train_tone_model(),
        Tokenizer.from_vocabulary([WORD_MARK + word for word in (*TONE_WORDS, "so")], "word"),
    )


def make_background_noise(duration_s):
    return make_noise(duration_s, seed=round(1000 * duration_s))[0] / 10


def get_tone_words(labels):
    return [TONE_WORDS[label - 2] for label in labels]


@cache
def _train_tone_model():
    model = make_tiny_model(normalize="utterance")
    utterances, rng = make_tone_dataset(160), np.random.default_rng(0)
    waveforms = list(utterances.read_waveforms(range(160)))
    for index in range(1, len(waveforms), 2):
        leading_noise = make_background_noise(rng.uniform(0, 0.4))
        trailing_noise = make_background_noise(rng.uniform(0, 0.3))
        waveforms[index] = np.concatenate([leading_noise, waveforms[index], trailing_noise])
    train_set = UtteranceSet.from_arrays(waveforms, utterances.labels)
    with TemporaryDirectory() as directory:
        make_trainer(Path(directory), model, train_set, epochs=12).train()
    return model.eval()
