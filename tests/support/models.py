"""Tiny models, and synthetic utterances in memory."""

import numpy as np
import torch
from voxmake.config.decoding import DecodeSettings
from voxmake.config.model import ModelSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.decode import decode_utterances
from voxmake.models.nn.asr_model import AsrModel

SAMPLE_RATE = 16000
TINY_MODEL = {
    "frontend": {"n_mels": 20},
    "encoder": {
        "blocks": 2,
        "width": 16,
        "heads": 2,
        "ffn_units": 32,
        "cgmlp_units": 32,
        "cgmlp_kernel": 7,
        "merge_kernel": 5,
        "subsampling_channels": [4, 4],
    },
    "decoder": {"blocks": 2, "heads": 2, "ffn_units": 32},
}


def make_tiny_model(vocab_size=8, seed=0, block="e_branchformer", **overrides):
    torch.manual_seed(seed)
    settings = {
        **TINY_MODEL,
        "encoder": {**TINY_MODEL["encoder"], "block": block, "conv_kernel": 7},
        **overrides,
    }
    return AsrModel(ModelSettings(**settings), vocab_size).eval()


def make_peaked_model(vocab_size, seed, **overrides):
    """Random weights, scaled so that hypotheses differ clearly and end at various lengths."""
    model = make_tiny_model(vocab_size, seed, **overrides)
    with torch.no_grad():
        model.ctc.weight *= 6
        if model.decoder:
            model.decoder.output.weight *= 4
            model.decoder.embedding.weight /= 4
    return model


def make_noise(*durations_s, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (0.1 * rng.standard_normal(round(duration_s * SAMPLE_RATE))).astype(np.float32)
        for duration_s in durations_s
    ]


def make_tone_dataset(count, seed=0):
    """Utterances in which each of the labels 2 to 5 is a tone, which a tiny model learns in seconds."""
    rng = np.random.default_rng(seed)
    times = np.arange(SAMPLE_RATE // 5) / SAMPLE_RATE
    labels = [rng.integers(2, 6, rng.integers(2, 5)).tolist() for _ in range(count)]
    tones = [
        np.concatenate([np.sin(2200 * label**1.5 * times) * np.hanning(len(times)) for label in sequence])
        for sequence in labels
    ]
    waveforms = [(0.3 * tone + 0.01 * rng.standard_normal(len(tone))).astype(np.float32) for tone in tones]
    return UtteranceSet.from_arrays(waveforms, labels)


def decode_best_tokens(model, utterances, settings):
    return [result.hypotheses[0].tokens for result in decode_utterances(model, utterances, settings)]


def measure_tone_accuracy(model, search):
    """The fraction of unseen tone sequences that the model decodes without error."""
    test_set = make_tone_dataset(40, seed=2)
    hypotheses = decode_best_tokens(model, test_set, DecodeSettings(search=search, beam=4))
    return np.mean([tokens == labels for tokens, labels in zip(hypotheses, test_set.labels, strict=True)])
