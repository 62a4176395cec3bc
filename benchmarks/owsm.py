"""Times the published OWSM-CTC model on a GPU: one rank's training steps, and saving a checkpoint.

The weights are random and the audio is noise, so this needs no corpus and no FFmpeg.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from voxmake.config.bundle import BundleSettings
from voxmake.config.loading import Config
from voxmake.config.recipe import Recipe
from voxmake.data.utterances import MultitaskAnnotations, UtteranceSet
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.symbols import list_symbols
from voxmake.text.tokenizer import SPECIAL_TOKEN_COUNT, WORD_MARK, Tokenizer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer
from voxmake.utils.devices import select_device

SAMPLE_RATE = 16000
SYMBOLS = list_symbols(["eng"], [])
TOKENS_PER_WINDOW = 80
WARM_UP_STEPS, TIMED_STEPS = 5, 20


def generate_noise(seconds: float) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(round(seconds * SAMPLE_RATE), np.float32) / 10


def generate_windows(tokenizer: Tokenizer, count: int) -> UtteranceSet:
    no_text, no_language, *prefix = tokenizer.symbols.values()
    words = np.random.default_rng(0).integers(2, no_text, (count, TOKENS_PER_WINDOW)).tolist()
    labels = [prefix + token_ids for token_ids in words]
    multitask = MultitaskAnnotations(labels, words, np.zeros(count, int), 1.0, no_text, no_language)
    return replace(UtteranceSet.from_arrays([generate_noise(25)] * count, labels), multitask=multitask)


def time_training(
    recipe: Recipe, bundle: Bundle, label: str, saves_checkpoint: bool = False, **overrides: object
) -> None:
    """Time the batch of one of the 64 ranks, without gradient synchronization."""
    train = recipe.train
    settings = train.model_copy(update={"batch_s": train.batch_s / train.nodes / train.gpus, **overrides})
    utterances = generate_windows(bundle.tokenizer, 200)
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        data = create_speech_data(bundle.model, utterances, utterances, settings)
        checkpoints = CheckpointManager(Path(directory))
        trainer = Trainer(bundle.model, data, settings, checkpoints)
        trainer.prepare()
        step_iterator = trainer.iter_steps()
        times = []
        for steps in (WARM_UP_STEPS, TIMED_STEPS):
            for step_plan, batches, _ in islice(step_iterator, steps):
                trainer.run_step(step_plan, batches)
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        step_iterator.close()
        step_s, peak_gb = (times[1] - times[0]) / TIMED_STEPS, torch.cuda.max_memory_allocated() / 1e9
        print(f"{label}: {step_s:.3f} s a step, {peak_gb:.1f} GB, {times[0] - started:.0f} s to start")
        if saves_checkpoint:
            with checkpoints.acquire_ownership():
                trainer._save_checkpoint()
            size_gb = checkpoints.list_checkpoints()[0].stat().st_size / 1e9
            print(f"saving a checkpoint: {size_gb:.1f} GB in {time.perf_counter() - times[1]:.0f} s")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    recipe, device = Config({}).get_recipe("owsm-ctc", "multi"), select_device()
    if device.type != "cuda":
        raise SystemExit("This needs a GPU.")
    print(torch.cuda.get_device_name(), torch.__version__)
    words = [
        f"{WORD_MARK}{index}" for index in range(recipe.tokens.size - SPECIAL_TOKEN_COUNT - len(SYMBOLS))
    ]
    tokenizer = Tokenizer.from_vocabulary(words, "word").with_symbols(SYMBOLS)
    model = AsrModel(recipe.model, len(tokenizer)).to(device).eval()
    bundle = Bundle(BundleSettings(text=recipe.text, model=recipe.model), tokenizer, model)
    time_training(recipe, bundle, "training", saves_checkpoint=True, compile=False)
    time_training(
        recipe, bundle, "with activation checkpointing", compile=False, activation_checkpointing=True
    )
    time_training(recipe, bundle, "compiled", compile=True)


if __name__ == "__main__":
    main()
