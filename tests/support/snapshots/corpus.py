"""A user's corpus whose bytes are the same on every machine, and recipes that use it."""

import shutil
import wave
from pathlib import Path

import numpy as np

from support.models import TINY_MODEL
from support.snapshots import RELEASED_DIRECTORY

SAMPLE_RATE = 16000
SAMPLES_PER_LETTER = 3200
# The period, in samples, of the sawtooth wave that stands for each letter.
PERIODS = {"a": 32, "b": 50, "c": 80}
UTTERANCE_COUNTS = {"train": 24, "valid": 4, "test": 4}

SPLITS = {split: f"{split}.csv" for split in UTTERANCE_COUNTS}
TABLE_CORPUS = {"name": "own", "reader": "listed", "splits": SPLITS}
# Between them, these plan every stage, and give every optional stage argument a value.
USER_RECIPES = {
    "table-quick": {"extends": "quick", "corpus": {"splits": {"train": "train.csv", "test": "test.csv"}}},
    "table-plain": {
        "languages": ["und"],
        "corpus": TABLE_CORPUS,
        "tokens": {"type": "char"},
        # The recorded hashes include this unused setting, as those of a user's finished training may.
        "model": TINY_MODEL | {"encoder": TINY_MODEL["encoder"] | {"conv_kernel": 7}},
        "allow_unused": ["model.encoder.conv_kernel"],
    },
    "table-options": {
        "extends": "table-plain",
        "corpus": {"columns": {"text": "text"}, "allow_commands": True, "test_parts": 2},
        "text": {"lowercase": True},
        "durations": {"max_s": 20},
        "train": {"other_criteria": ["latest"], "weights": {"own": 2}, "gpus": 2},
        "lm": {"text": ["text.txt"], "ngram": {"order": 2}, "transformer": {"blocks": 1}},
        "decode": {"tune": True},
    },
    "table-unlabeled": {
        "extends": "table-options",
        "corpus": {"unlabeled": ["test-*.wav", "valid.csv"], "unlabeled_parts": 2},
        "pseudo_labels": {"rounds": 2},
    },
    "table-dictionary": {
        "extends": "table-plain",
        "phonemes": {"dictionary": "dictionary.txt"},
        "lm": {"ngram": {"arpa": "text.txt"}},
    },
    "table-mix": {
        "extends": "table-plain",
        "mix": [{"name": "an4", "reader": "an4", "languages": ["en"]}],
    },
    "table-multitask": {
        "extends": "demo-owsm",
        "corpus": TABLE_CORPUS | {"synthesis": None, "test_sets": ["test"]},
    },
    "table-finetune": {"extends": "table-plain", "model": {"from": "bundle"}},
    "table-finetune-quick": {"extends": "table-quick", "model": {"from": "bundle"}},
    "table-finetune-multitask": {"extends": "table-finetune", "tasks": {}},
    "table-finetune-lm": {
        "extends": "table-finetune",
        "model": {"encoder": {"dropout": 0.2}},
        "lm": {"transformer": {"blocks": 1}, "train": {"epochs": 3}},
    },
    "table-evaluate": {"extends": "table-finetune", "train": None},
}


def write_user_corpus():
    """Write the files that USER_RECIPES name into the working directory."""
    # NumPy guarantees the stream of RandomState, and integer arithmetic has no rounding.
    random = np.random.RandomState(0)
    for split, utterance_count in UTTERANCE_COUNTS.items():
        lines = ["audio,text,speaker"]
        for index in range(utterance_count):
            letters = "".join(random.choice(list(PERIODS), 4 + index % 3))
            _write_waveform(Path(f"{split}-{index}.wav"), _synthesize(letters, random))
            lines.append(f"{split}-{index}.wav,{letters[:2]} {letters[2:]},{split}-{index % 2}")
        Path(SPLITS[split]).write_text("\n".join(lines) + "\n")
    Path("text.txt").write_text("ab ca\nbc ab\n")
    Path("dictionary.txt").write_text("ab\ta b\n")
    shutil.copytree(RELEASED_DIRECTORY / "bundle", "bundle")


def _synthesize(letters, random):
    periods = np.repeat([PERIODS[letter] for letter in letters], SAMPLES_PER_LETTER)
    sawtooth = np.arange(len(periods)) % periods * 8000 // periods - 4000
    return sawtooth + random.randint(-500, 500, len(periods))


def _write_waveform(path, waveform):
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(SAMPLE_RATE)
        file.writeframes(waveform.astype("<i2").tobytes())
