"""Training on AN4 until the validation WER is that of the Conformer that ESPnet trained on it."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

import torch
import torchaudio
import voxmake
import yaml
from an4 import An4Utterance, read_an4
from harness import Benchmark, Comparison, Timing, time_function
from training_options import build_espnet_rows
from voxmake.cli.benchmark.workload import store_as_shard
from voxmake.config.loading import Config
from voxmake.corpora.readers.an4 import VALID_SPEAKERS
from voxmake.data.utterances import UtteranceSet
from voxmake.evaluation.scoring.errors import compute_error_rate
from voxmake.models.importers.espnet.pack import find_pack
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer

# Heavy augmentation pays only in a long run.
SHORT_RUN = {
    "epochs": 1,
    "batch_s": 30,
    "augment": {"contrast": 0, "blend": 0, "frequency_masks": 1, "time_masks": 1},
}
FIRST_STEP_COUNT = 1000


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    utterances = [utterance for utterance in read_an4(benchmark.data_directory) if utterance.split == "train"]
    train, valid = (
        [utterance for utterance in utterances if (utterance.speaker in VALID_SPEAKERS) == is_valid]
        for is_valid in (False, True)
    )
    espnet_model = voxmake.load(directory := benchmark.data_directory / "espnet-an4" / "conformer", "cpu")
    target_wer = min(
        compute_wer(
            valid, espnet_model.transcribe([utterance.waveform for utterance in valid], search=search)
        )
        for search in ("greedy", "joint")
    )
    config = find_pack(directory).config
    epochs = yaml.safe_load(config.read_text())["max_epoch"]
    perturbed = [change_speed(utterance, percent) for percent in (90, 100, 110) for utterance in train]
    utterances, files = store_as_shard(
        label_utterances(perturbed, espnet_model.bundle.tokenizer),
        espnet_model.sample_rate,
        benchmark.temp_directory / "audio",
    )
    seeds = count()
    with benchmark.start_peer("training_side", directory) as peer:
        peer(
            "prepare",
            str(config),
            None,
            build_espnet_rows(utterances, files, espnet_model.bundle.tokenizer.decode),
            {},
        )
        yield benchmark.compare_timings(
            "Training until AN4's validation WER is the shared Conformer's",
            lambda: time_function(lambda: train_until_wer(train, valid, target_wer, next(seeds))),
            lambda: Timing(epochs * peer("epoch").seconds),
            lambda reached, _: f"WER {reached:.1f} and {target_wer:.1f}",
            f"`an4` for {FIRST_STEP_COUNT} steps, new seeds; ESPnet's is {epochs} times an epoch's",
        )


def train_until_wer(
    train: Sequence[An4Utterance], valid: Sequence[An4Utterance], target_wer: float, seed: int
) -> float:
    """A run that falls short is followed by one twice as long, and both count."""
    errors = (train_and_score(train, valid, FIRST_STEP_COUNT << doublings, seed) for doublings in count())
    return next(wer for wer in errors if wer <= target_wer)


def train_and_score(
    train: Sequence[An4Utterance], valid: Sequence[An4Utterance], step_count: int, seed: int
) -> float:
    """The tokens are words, so the validation's token error is its WER."""
    changes = {"train": SHORT_RUN | {"epoch_steps": step_count, "seed": seed}}
    recipe = Config({"recipes": {"an4": changes}}).get_recipe("an4", "en")
    tokenizer = Tokenizer.train([utterance.text for utterance in train], recipe.tokens)
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as directory:
        splits = [
            store_as_shard(
                label_utterances(split, tokenizer),
                recipe.model.frontend.sample_rate,
                Path(directory, str(index)),
            )[0]
            for index, split in enumerate((train, valid))
        ]
        model = AsrModel(recipe.model, len(tokenizer))
        data = create_speech_data(model, *splits, recipe.train)
        trainer = Trainer(model, data, recipe.train, CheckpointManager(Path(directory)))
        return trainer.train().epochs[-1].valid_ctc_error


def label_utterances(utterances: Sequence[An4Utterance], tokenizer: Tokenizer) -> UtteranceSet:
    return UtteranceSet.from_arrays(
        [utterance.waveform for utterance in utterances],
        tokenizer.encode([utterance.text for utterance in utterances]),
    )


def change_speed(utterance: An4Utterance, percent: int) -> An4Utterance:
    return utterance._replace(
        waveform=torchaudio.functional.resample(torch.tensor(utterance.waveform), percent, 100).numpy()
    )


def compute_wer(utterances: Sequence[An4Utterance], transcripts: Sequence) -> float:
    return compute_error_rate(
        [utterance.text for utterance in utterances], [transcript.text for transcript in transcripts]
    )
