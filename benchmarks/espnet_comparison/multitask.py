"""Greedy inference with the published OWSM-CTC network and random weights, on a GPU if there is one."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from harness import Benchmark, Comparison, Timing, time_function
from peer.random_weights import draw_weight
from rapidfuzz.distance import Levenshtein
from voxmake.cli.benchmark.workload import generate_waveforms
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TextSettings
from voxmake.inference.recognizer import Recognizer
from voxmake.models.bundle import Bundle
from voxmake.models.importers.espnet.convert import OWSM_FINAL_TOKENS, get_token_list
from voxmake.models.importers.espnet.owsm_options import parse_owsm_settings
from voxmake.models.importers.espnet.weights import load_espnet_state_dict
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.symbols import list_symbols
from voxmake.text.tokenizer import WORD_MARK, Tokenizer
from voxmake.utils.devices import get_device_name, select_device

CONFIG_FILE = "config.yaml"
ARCHITECTURE_PATH = Path(__file__).with_name("peer") / "owsm.yaml"
WORD_COUNT = 49_990
SAMPLE_RATE = 16000
UTTERANCE_S = 8
CONTEXT_S = 2  # ESPnet's default


class Workload(NamedTuple):
    utterance_count: int
    recording_s: int
    espnet_batch_sizes: tuple[int, ...]
    precisions: tuple[str, ...]
    # The length of a recording that only voxmake decodes. ESPnet would keep 9 GB an hour on the host.
    throughput_s: int = 0


WORKLOADS = {
    "cpu": Workload(2, 51, (2,), ("fp32",)),
    "cuda": Workload(64, 600, (8, 32), ("fp32", "bf16"), 3600),
}


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    device = select_device()
    workload = WORKLOADS[device.type]
    durations = np.array([UTTERANCE_S] * workload.utterance_count + [workload.recording_s])
    *utterances, recording = generate_waveforms(durations, SAMPLE_RATE)
    tokenizer = write_config(benchmark.temp_directory)
    with benchmark.start_peer("multitask_side") as peer:
        shapes = peer("load", CONFIG_FILE, device.type, utterances, recording).output
        bundle = build_bundle(tokenizer, shapes, device)
        for precision in workload.precisions:
            recognizer = Recognizer(bundle, device, precision)
            for function, audio, note in (
                ("short", utterances, f"{len(utterances)} utterances of {UTTERANCE_S} s"),
                ("long", [recording], f"{workload.recording_s} s"),
            ):
                run_voxmake = partial(transcribe, recognizer, audio)
                espnet_runs = {
                    size: partial(peer, function, size, precision) for size in workload.espnet_batch_sizes
                }
                batch_size = max(espnet_runs)
                if device.type == "cuda":
                    run_voxmake(), espnet_runs[batch_size]()  # warm-up
                    batch_size = min(espnet_runs, key=lambda size: espnet_runs[size]().seconds)
                note += f"; ESPnet at batch {batch_size}"
                if function == "long" and workload.throughput_s:
                    rtfx = measure_rtfx(recognizer, np.resize(recording, workload.throughput_s * SAMPLE_RATE))
                    note += f"; voxmake's RTFx on {workload.throughput_s} s is {rtfx:,.0f}"
                task = f"OWSM-CTC, {function} audio, {get_device_name(device)}, {precision}"
                yield benchmark.compare_timings(
                    task, run_voxmake, espnet_runs[batch_size], compare_words, note
                )


def transcribe(recognizer: Recognizer, audio: list[Any]) -> Timing:
    options = {"lang": "eng", "words": False, "context_s": CONTEXT_S}
    return time_function(
        lambda: [transcript.text.split() for transcript in recognizer.transcribe(audio, **options)]
    )


def measure_rtfx(recognizer: Recognizer, recording: np.ndarray) -> float:
    """From samples in memory to text, after one warm-up run."""
    transcribe(recognizer, [recording])
    return len(recording) / SAMPLE_RATE / transcribe(recognizer, [recording]).seconds


def compare_words(actual: list[list[str]], expected: list[list[str]]) -> str:
    return f"{sum(map(Levenshtein.distance, actual, expected))} of {sum(map(len, expected))} words differ"


def write_config(directory: Path) -> Tokenizer:
    """Write ESPnet's config and SentencePiece model. Returns voxmake's tokenizer for the same tokens."""
    words = [f"{WORD_MARK}w{index}" for index in range(WORD_COUNT)]
    tokenizer = Tokenizer.from_vocabulary(words, "word").with_symbols(list_symbols(["eng"], []))
    (directory / "bpe.model").write_bytes(tokenizer.model)
    tokens = json.dumps([*get_token_list(tokenizer)[:-1], *OWSM_FINAL_TOKENS], ensure_ascii=False)
    (directory / CONFIG_FILE).write_text(
        f"{ARCHITECTURE_PATH.read_text()}token_list: {tokens}\n", encoding="utf-8"
    )
    return tokenizer.with_symbols(OWSM_FINAL_TOKENS[:-1])


def build_bundle(tokenizer: Tokenizer, shapes: dict[str, tuple[int, ...]], device: torch.device) -> Bundle:
    """With the weights that ESPnet's side has drawn."""
    settings = parse_owsm_settings(yaml.safe_load(ARCHITECTURE_PATH.read_text()), ARCHITECTURE_PATH)
    with device:
        model = AsrModel(settings, len(tokenizer)).eval()
    weights = {name: draw_weight(name, shape, device.type) for name, shape in shapes.items()}
    load_espnet_state_dict(model, weights, "The random weights")
    return Bundle(BundleSettings(text=TextSettings(), model=settings), tokenizer, model)
