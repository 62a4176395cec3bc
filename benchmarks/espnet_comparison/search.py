"""Joint CTC/attention search with a beam of 20, from samples to words, on a GPU if there is one."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import voxmake
from an4 import read_an4
from harness import Benchmark, Comparison, Timing, time_function
from voxmake.cli.benchmark.workload import create_random_bundle, generate_waveforms
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.loading import Config
from voxmake.data.utterances import Waveform
from voxmake.models.importers.espnet.pack import find_pack
from voxmake.models.nn.lm import LanguageModel
from voxmake.utils.devices import select_device

# Random weights never end a sentence, so both sides stop at the length of a real one.
STEP_COUNT = 35
SAMPLE_RATE = 16000


class Workload(NamedTuple):
    utterance_count: int  # at Kathbath's size
    lm_utterance_count: int
    # ESPnet's batch size and CTC window margin. Outputs are compared with those of the first.
    espnet_settings: tuple[tuple[int, int], ...]


WORKLOADS = {
    "cpu": Workload(4, 6, ((1, 0), (4, 0), (8, 0), (16, 0), (8, 100))),
    "cuda": Workload(256, 128, ((64, 0), (256, 0))),
}


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    workload = WORKLOADS[select_device().type]
    with benchmark.start_peer("search_side") as peer:
        speech = [
            utterance.waveform
            for utterance in read_an4(benchmark.data_directory)
            if utterance.split == "test"
        ]
        for name in ("conformer", "ebranchformer"):
            yield compare_search(
                benchmark,
                peer,
                f"Joint search, the shared {name}",
                benchmark.data_directory / "espnet-an4" / name,
                speech,
            )
        bundle = create_random_bundle(Config({}).get_recipe("kathbath", "urdu"), torch.device("cpu"))
        model, utterances = (
            benchmark.export_to_espnet(bundle, "alone"),
            generate_utterances(workload.utterance_count),
        )
        yield compare_search(
            benchmark, peer, "Joint search at Kathbath's size", model, utterances, STEP_COUNT
        )
        lm = LanguageModel(TransformerLmSettings(), len(bundle.tokenizer))
        fused = replace(bundle, settings=bundle.settings.model_copy(update={"lm": lm.settings}), lm=lm)
        model, utterances = (
            benchmark.export_to_espnet(fused, "fused"),
            generate_utterances(workload.lm_utterance_count),
        )
        yield compare_search(
            benchmark, peer, "The same with a Transformer LM of 51M weights", model, utterances, STEP_COUNT
        )


def generate_utterances(count: int) -> list[Waveform]:
    return generate_waveforms(np.linspace(6, 8, count), SAMPLE_RATE)


def compare_search(
    benchmark: Benchmark,
    peer: Callable[..., Timing],
    task: str,
    model: Path,
    utterances: list[Waveform],
    step_count: int = 0,
) -> Comparison:
    """Both sides run in fp32, and ESPnet with the fastest of the workload's settings."""
    recognizer, pack = voxmake.load(model, precision="fp32"), find_pack(model)
    device_type = recognizer.model.device.type
    workload = WORKLOADS[device_type]
    names = ("asr_train_config", "asr_model_file", "lm_train_config", "lm_file")
    paths = pack.config, pack.weights, pack.lm_config, pack.lm_weights
    options: dict[str, object] = {name: str(path) for name, path in zip(names, paths, strict=True) if path}
    options |= {"device": device_type, "maxlenratio": float(-step_count)}

    def transcribe_utterances() -> list[list[str]]:
        transcripts = recognizer.transcribe(
            utterances, words=False, search="joint", max_length_ratio=-step_count
        )
        return [transcript.text.split() for transcript in transcripts]

    trials: dict[tuple[int, int], Timing] = {}
    loaded_margin = None
    for size, margin in dict.fromkeys(
        (min(size, len(utterances)), margin) for size, margin in workload.espnet_settings
    ):
        if margin != loaded_margin:
            peer("load", str(model), options, utterances, loaded_margin := margin)
            if device_type == "cuda":
                transcribe_utterances(), peer("warm_up")
        trials[size, margin] = peer("transcribe", size)
        print(
            f"ESPnet at batch {size}, window {margin}: {trials[size, margin].seconds:.2f} s", file=sys.stderr
        )
    size, margin = min(trials, key=lambda setting: trials[setting].seconds)
    if margin != loaded_margin:
        peer("load", str(model), options, utterances, margin)
    expected = next(iter(trials.values())).output
    return benchmark.compare_timings(
        task,
        lambda: time_function(transcribe_utterances),
        lambda: peer("transcribe", size),
        lambda actual, _: count_equal_items(actual, expected),
        f"{len(utterances)} utterances, {sum(map(len, expected))} words; "
        f"ESPnet at batch {size}, window {margin}",
    )


def count_equal_items(actual: Sequence[list[str]], expected: Sequence[list[str]]) -> str:
    equal_count = sum(first == second for first, second in zip(actual, expected, strict=True))
    return f"{equal_count} of {len(actual)} equal"
