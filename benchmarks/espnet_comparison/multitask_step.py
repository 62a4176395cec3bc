"""A training step of the published OWSM-CTC network on a GPU. Only voxmake's side reads and decodes audio."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from harness import Benchmark, Comparison, Timing
from multitask import CONFIG_FILE, write_config
from voxmake.cli.benchmark.hardware import time_call
from voxmake.cli.benchmark.training import open_training_session
from voxmake.cli.benchmark.workload import (
    TOKENS_PER_SECOND,
    create_random_bundle,
    generate_utterances,
    repeat_utterances,
    store_as_shard,
)
from voxmake.config.loading import Config
from voxmake.utils.devices import get_device_name, select_device

TASK = "An OWSM-CTC training step on a GPU"
# The published batch of one GPU, and a batch at which neither side is bound by kernel launches.
WINDOW_COUNTS = (4, 16)
UTTERANCE_S = 24
WARMUP_STEPS, TIMED_STEPS = 4, 10


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    if (device := select_device()).type != "cuda":
        yield Comparison(TASK, note="There is no GPU")
        return
    write_config(benchmark.temp_directory)
    for window_count in WINDOW_COUNTS:
        with benchmark.start_peer("multitask_training_side") as peer:
            peer("prepare", CONFIG_FILE)
            yield compare_steps(benchmark, peer, device, window_count)
        torch.cuda.empty_cache()


def compare_steps(
    benchmark: Benchmark, peer: Callable[..., Timing], device: torch.device, window_count: int
) -> Comparison:
    recipe = Config({}).get_recipe("owsm-ctc", "multi")
    bundle = create_random_bundle(recipe, device)
    batch_s = window_count * recipe.model.multitask.window_s
    settings = recipe.train.model_copy(update={"batch_s": batch_s, "compile": True})
    utterances = generate_utterances(bundle, np.full(window_count, UTTERANCE_S))
    utterances, _ = store_as_shard(
        utterances, bundle.model.sample_rate, benchmark.temp_directory / f"audio-{window_count}"
    )
    utterances, _ = repeat_utterances(utterances, 100 * window_count)
    label_count = TOKENS_PER_SECOND * UTTERANCE_S

    def time_peer_step() -> Timing:
        return Timing(
            peer("train_steps", window_count, TIMED_STEPS, label_count, label_count).seconds / TIMED_STEPS
        )

    with open_training_session(bundle.model, utterances, settings, benchmark.temp_directory) as session:

        def time_step() -> Timing:
            return Timing(time_call(lambda: session.run_steps(TIMED_STEPS), device)[1] / TIMED_STEPS)

        peer("train_steps", window_count, WARMUP_STEPS, label_count, label_count)
        session.run_steps(3 * TIMED_STEPS)
        task = f"{TASK}, {window_count} windows"
        return benchmark.compare_timings(
            task, time_step, time_peer_step, lambda *_: "", f"{get_device_name(device)}, bf16"
        )
