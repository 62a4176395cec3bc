"""A recipe's model with random weights, and noise with random labels in place of its corpus."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray

from voxmake.config.bundle import BundleSettings
from voxmake.config.model import ModelSettings
from voxmake.config.recipe import Recipe
from voxmake.data.shards import AUDIO_FILE, ShardReader, write_shard
from voxmake.data.utterances import MultitaskAnnotations, UtteranceSet
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import BLANK, AsrModel
from voxmake.text.symbols import ASR, NO_LANGUAGE, NO_TEXT, format_symbol, list_symbols
from voxmake.text.tokenizer import SPECIAL_TOKEN_COUNT, UNKNOWN_ID, WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

# About Kathbath's rate with 500 unigram tokens.
TOKENS_PER_SECOND = 5
LANGUAGE = "eng"
# Many frames are then blank, as those of a trained multitask model are.
MULTITASK_BLANK_BIAS = 2.0


def create_random_bundle(recipe: Recipe, device: torch.device) -> Bundle:
    """The recipe's model and search, without language models, on `tokens.size` synthetic words."""
    settings = recipe.model
    if recipe.adapt or not (isinstance(settings, ModelSettings) and recipe.tokens) or settings.upstream:
        raise UserError(
            "This recipe's model depends on its corpus or on a pretrained model, through `adapt`, "
            "model.from or model.upstream. Name a recipe that defines its model, such as an4 or kathbath."
        )
    symbols = list_symbols([LANGUAGE], []) if settings.multitask else []
    word_count = max(1, recipe.tokens.size - SPECIAL_TOKEN_COUNT - len(symbols))
    words = [f"{WORD_MARK}w{index}" for index in range(word_count)]
    tokenizer = Tokenizer.from_vocabulary(words, "word").with_symbols(symbols)
    torch.manual_seed(0)
    with device:
        model = AsrModel(settings, len(tokenizer)).eval()
    if settings.multitask:
        model.ctc.bias.detach()[BLANK] = MULTITASK_BLANK_BIAS
    return Bundle(BundleSettings(text=recipe.text, model=settings, decode=recipe.decode), tokenizer, model)


def generate_waveforms(durations_s: NDArray[np.floating], sample_rate: int) -> list[NDArray[np.float32]]:
    """16-bit noise whose level changes ten times a second, so that a model's frames differ."""
    rng = np.random.default_rng(0)
    segment_count = round(10 * float(durations_s.max())) + 11
    levels = (
        rng.standard_normal((segment_count, sample_rate // 10)) * 3000 * rng.random((segment_count, 1)) ** 3
    )
    noise = (levels.round().ravel() / 2**15).astype(np.float32)
    return [noise[rng.integers(sample_rate) :][: int(seconds * sample_rate)] for seconds in durations_s]


def generate_utterances(bundle: Bundle, durations_s: NDArray[np.floating]) -> UtteranceSet:
    """Labelled utterances in memory. For a multitask model, each is prompted with its own labels."""
    rng, symbols = np.random.default_rng(0), bundle.tokenizer.symbols
    word_ids = UNKNOWN_ID + 1, len(bundle.tokenizer) - 1 - len(symbols)
    labels = [
        rng.integers(*word_ids, max(1, int(TOKENS_PER_SECOND * seconds))).tolist() for seconds in durations_s
    ]
    waveforms = generate_waveforms(durations_s, bundle.model.sample_rate)
    if not bundle.settings.model.multitask:
        return UtteranceSet.from_arrays(waveforms, labels)
    prefixed = [[symbols[format_symbol(LANGUAGE)], symbols[format_symbol(ASR)], *tokens] for tokens in labels]
    kinds = np.zeros(len(labels), np.int64)
    multitask = MultitaskAnnotations(
        prefixed, labels, kinds, 1.0, symbols[format_symbol(NO_TEXT)], symbols[format_symbol(NO_LANGUAGE)]
    )
    return replace(UtteranceSet.from_arrays(waveforms, prefixed), multitask=multitask)


def store_as_shard(
    utterances: UtteranceSet, sample_rate: int, directory: Path
) -> tuple[UtteranceSet, list[Path]]:
    """The same utterances, read from a shard as in a real training, and the FLAC file of each."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index}.flac" for index in range(len(utterances))]
    for path, waveform in zip(paths, utterances.read_waveforms(range(len(utterances))), strict=True):
        soundfile.write(path, waveform, sample_rate)
    offsets, sizes = np.array(write_shard(paths, directory / AUDIO_FILE)).T
    return replace(
        utterances, read_waveforms=ShardReader([directory], np.zeros_like(sizes), offsets, sizes)
    ), paths


def repeat_utterances(utterances: UtteranceSet, count: int) -> tuple[UtteranceSet, list[int]]:
    """`count` utterances on the same disk space, and the index of the one that each repeats."""
    sources = np.linspace(0, len(utterances) - 1, count).round().astype(int).tolist()
    multitask = utterances.multitask and utterances.multitask._replace(
        transcripts=[utterances.multitask.transcripts[index] for index in sources],
        prompts=[utterances.multitask.prompts[index] for index in sources],
        group_ids=utterances.multitask.group_ids[sources],
    )
    repeated = UtteranceSet(
        ids=list(map(str, range(count))),
        sample_counts=utterances.sample_counts[sources],
        # One read for each copy, as a shard would decode a repeated index only once.
        read_waveforms=lambda indices: [utterances.read_waveforms([sources[index]])[0] for index in indices],
        labels=[utterances.labels[index] for index in sources],
        label_counts=utterances.label_counts[sources],
        multitask=multitask,
    )
    return repeated, sources
