"""Trains small versions of `kathbath` and `kathbath-fast` for equal times, ablating one feature at a time.

TABLE is a TSV file with the columns audio, text and speaker, for 16 kHz audio. A third of the speakers are
held out, and are scored both clean and with reverberation and the recording NOISE. Each run prints a line
of JSON. Without TABLE, the two recipes' full-size models are timed on noise.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile
import torch
from torchaudio.functional import fftconvolve
from voxmake.config.loading import Config
from voxmake.config.recipe import Recipe
from voxmake.data.utterances import UtteranceSet, Waveform
from voxmake.evaluation.scoring.errors import compute_error_rate
from voxmake.inference.decode import decode_utterances
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.speech_data import create_speech_data
from voxmake.training.throughput import measure_throughput
from voxmake.training.trainer import Trainer
from voxmake.utils.devices import select_device

SAMPLE_RATE = 16000
# A full-size step takes minutes on a CPU. These have the same micro-batches, but overstate optimizer time.
CPU_BATCH_S = {"kathbath": 240, "kathbath-fast": 720}
# Overrides with which either recipe learns in minutes on one core.
SMALL = {
    "tokens": {"size": 120},
    "model": {
        "normalize": "utterance",
        "encoder": {"blocks": 3, "width": 64, "heads": 2, "ffn_units": 128, "cgmlp_units": 128},
        "decoder": {"heads": 2, "ffn_units": 128},
    },
    "train": {
        "batch_s": 20,
        "buckets": 1,
        "epochs": 1,
        "optimizer": {"warmup_steps": 100},
        "augment": {"frequency_mask_bins": 10, "time_masks": 2},
    },
    "decode": {"beam": 4},
}
DEEP_DECODER = {"model": {"decoder": {"blocks": 3}}}
REVERB_AND_NOISE = {"train": {"augment": {"noise": 0.4, "reverberation": 0.3}}}
NARROW = {
    "model": {"encoder": {"subsampling_channels": [8, 16], "intermediate_ctc": [2]}, "decoder": {"blocks": 1}}
}
FAST = ("kathbath-fast", SMALL, NARROW)
ALL = (*FAST, REVERB_AND_NOISE)
NO_INTERMEDIATE = {"model": {"encoder": {"intermediate_ctc": []}}}
# `an4` converges much further in the same time, so augmentation can have an effect.
AN4 = ("an4", {"languages": ["urdu"], "train": {"epochs": 1, "batch_s": 30}})
# A recipe name, followed by the overrides to apply in order.
VARIANTS: dict[str, tuple[Any, ...]] = {
    "kathbath": ("kathbath", SMALL, DEEP_DECODER),
    "all": ALL,
    "4x": (*ALL, {"model": {"encoder": {"subsampling": 4}}}),
    "deep-decoder": (*ALL, DEEP_DECODER),
    "adamw": (*ALL, {"train": {"optimizer": {"type": "adamw"}}}),
    "no-intermediate": (*ALL, NO_INTERMEDIATE),
    "kathbath-fast": FAST,
    "fast-no-intermediate": (*FAST, NO_INTERMEDIATE),
    "an4": AN4,
    "an4-room": (*AN4, REVERB_AND_NOISE),
}


def build_recipe(variant: str) -> Recipe:
    name, *override_layers = VARIANTS[variant]
    recipes = {}
    for overrides in override_layers:
        derived_name = f"{name}-"
        recipes[derived_name] = {"extends": name, **overrides}
        name = derived_name
    return Config({"recipes": recipes}).get_recipe(name, "urdu")


def add_reverb_and_noise(waveform: Waveform, noise: Waveform, rng: np.random.Generator) -> Waveform:
    """Augment the waveform at an SNR of 5 to 15 dB, independently of training's augmentation code."""
    tap_count = int(rng.uniform(0.2, 0.6) * SAMPLE_RATE)
    impulse_response = rng.standard_normal(tap_count) * np.logspace(0, -3, tap_count)
    impulse_response *= 0.5 / np.linalg.norm(impulse_response)
    impulse_response[0] = 1
    reverberant = fftconvolve(torch.tensor(waveform).double(), torch.tensor(impulse_response)).numpy()[
        : len(waveform)
    ]
    noise_segment = noise[rng.integers(len(noise) - len(waveform)) :][: len(waveform)]
    return (
        reverberant
        + noise_segment * reverberant.std() / noise_segment.std() * 10 ** (-rng.uniform(5, 15) / 20)
    ).astype(np.float32)


def create_trainer(
    recipe: Recipe, utterances: UtteranceSet, vocabulary_size: int, directory: str, **overrides: Any
) -> Trainer:
    settings = recipe.train.model_copy(update=overrides)
    torch.manual_seed(settings.seed)
    model = AsrModel(recipe.model, vocabulary_size).to(select_device())
    valid = UtteranceSet.from_arrays(utterances.read_waveforms([0]), utterances.labels[:1])
    return Trainer(
        model,
        create_speech_data(model, utterances, valid, settings),
        settings,
        CheckpointManager(Path(directory)),
    )


def select_alignable(recipe: Recipe, audio: list[Waveform], labels: list[list[int]]) -> UtteranceSet:
    """Drop utterances that have too few frames for CTC, as the `labels` rule does."""
    pairs = [
        (waveform, token_ids)
        for waveform, token_ids in zip(audio, labels, strict=True)
        if recipe.model.framing.count_encoder_frames(len(waveform))
        >= len(token_ids) + (np.diff(token_ids) == 0).sum()
    ]
    return UtteranceSet.from_arrays(*zip(*pairs, strict=True))


def run_trial(
    variant: str, seed: int, seconds: float, train: pd.DataFrame, held_out: pd.DataFrame
) -> dict[str, Any]:
    recipe = build_recipe(variant)
    tokenizer = Tokenizer.train(list(train["text"]), recipe.tokens)
    utterances = select_alignable(recipe, list(train["clean"]), tokenizer.encode(list(train["text"])))
    with tempfile.TemporaryDirectory() as directory:
        probe = create_trainer(recipe, utterances, len(tokenizer), directory, epoch_steps=1000)
        step_s, _ = measure_throughput(probe, 4)
        del probe
        steps = int(seconds / step_s)
        trainer = create_trainer(recipe, utterances, len(tokenizer), directory, epoch_steps=steps, seed=seed)
        row = {
            "variant": variant,
            "seed": seed,
            "utterances": len(utterances),
            "steps": steps,
            "seconds": round(trainer.train().seconds),
        }
    for column, search in (("clean", "joint"), ("clean", "greedy"), ("noisy", "greedy")):
        if search == "joint" and not recipe.model.decoder:
            continue
        settings = recipe.decode.model_copy(update={"search": search})
        results = decode_utterances(
            trainer.model.eval(), UtteranceSet.from_arrays(list(held_out[column])), settings
        )
        hypotheses = [tokenizer.decode(result.hypotheses[0].tokens) for result in results]
        for metric, splitter in (("WER", str.split), ("CER", str)):
            row[f"{column} {search} {metric}"] = round(
                compute_error_rate(list(held_out["text"]), hypotheses, splitter), 2
            )
    return row


def run_ablation(arguments: argparse.Namespace) -> None:
    table = pd.read_csv(arguments.table, sep="\t", keep_default_na=False)
    table["clean"] = [
        soundfile.read(arguments.table.parent / path, dtype="float32")[0] for path in table["audio"]
    ]
    is_held_out = table["speaker"].factorize(sort=True)[0] % 3 == 0
    noise, rng = soundfile.read(arguments.noise, dtype="float32")[0], np.random.default_rng(0)
    held_out = table[is_held_out].assign(
        noisy=[add_reverb_and_noise(waveform, noise, rng) for waveform in table["clean"][is_held_out]]
    )
    for seed in arguments.seeds:
        for variant in arguments.only:
            print(
                json.dumps(run_trial(variant, seed, arguments.seconds, table[~is_held_out], held_out)),
                flush=True,
            )


def time_full_size(repeats: int) -> None:
    """Measure training throughput on utterances of 5 to 9 s, with 5 tokens a second."""
    rng = np.random.default_rng(0)
    durations_s = rng.uniform(5, 9, 3000)
    noise = (0.1 * rng.standard_normal(9 * SAMPLE_RATE)).astype(np.float32)
    labels = [rng.integers(2, 499, int(5 * duration_s)).tolist() for duration_s in durations_s]
    utterances = UtteranceSet.from_arrays(
        [noise[: int(duration_s * SAMPLE_RATE)] for duration_s in durations_s], labels
    )
    for name in ("kathbath", "kathbath-fast") * repeats:
        with tempfile.TemporaryDirectory() as directory:
            recipe = Config({}).get_recipe(name, "urdu")
            overrides = {"batch_s": CPU_BATCH_S[name]} if select_device().type == "cpu" else {}
            step_s, audio_s = measure_throughput(
                create_trainer(recipe, utterances, 500, directory, **overrides), 10
            )
        print(f"{name}: {audio_s / step_s:.1f} s of audio a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?")
    parser.add_argument("noise", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    if arguments.table:
        run_ablation(arguments)
    else:
        time_full_size(len(arguments.seeds))


if __name__ == "__main__":
    main()
