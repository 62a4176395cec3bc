"""A Kathbath training epoch on a GPU, loading included. It needs no corpus and no FFmpeg."""

from collections.abc import Iterator

import numpy as np
import torch
from harness import Benchmark, Comparison
from training_options import (
    build_espnet_options,
    build_espnet_rows,
    compare_losses,
    compute_first_loss,
    time_epoch,
)
from voxmake.cli.benchmark.measurements import DURATION_RANGE_S
from voxmake.cli.benchmark.training import open_training_session
from voxmake.cli.benchmark.workload import (
    create_random_bundle,
    generate_utterances,
    repeat_utterances,
    store_as_shard,
)
from voxmake.config.loading import Config
from voxmake.data.loader import MAX_WORKERS
from voxmake.models.importers.espnet.convert import PACK_PATHS
from voxmake.utils.devices import get_device_name, select_device

TASK = "A training epoch on a GPU"
HOURS, DISTINCT_UTTERANCES = 24, 500
# ESPnet's update holds this many elements. It is tried in each of these numbers of micro-batches.
UPDATE_BINS, MICRO_BATCH_COUNTS = 40_000_000, (4, 2, 1)
WARMUP_EPOCHS = 3


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    if (device := select_device()).type != "cuda":
        yield Comparison(TASK, note="There is no GPU")
        return
    recipe = Config({}).get_recipe("kathbath", "urdu")
    settings = recipe.train.model_copy(update={"compile": True})
    bundle = create_random_bundle(recipe, torch.device("cpu"))
    distinct = generate_utterances(bundle, np.linspace(*DURATION_RANGE_S, DISTINCT_UTTERANCES))
    distinct, paths = store_as_shard(distinct, bundle.model.sample_rate, benchmark.temp_directory / "audio")
    utterances, sources = repeat_utterances(distinct, round(HOURS * 3600 / np.mean(DURATION_RANGE_S)))
    rows = build_espnet_rows(utterances, [paths[index] for index in sources], bundle.tokenizer.decode)
    worker_count = min(MAX_WORKERS, benchmark.thread_count - 1)
    options = build_espnet_options(settings) | {"ngpu": 1, "use_amp": True, "num_workers": worker_count}
    with benchmark.start_peer("training_side", benchmark.export_to_espnet(bundle, "pack")) as peer:

        def prepare_peer(micro_batch_count: int, row_stride: int = 1) -> float:
            batch_bins = UPDATE_BINS // micro_batch_count
            sizes = {"batch_type": "numel", "batch_bins": batch_bins, "accum_grad": micro_batch_count}
            return peer(
                "prepare", PACK_PATHS["config"], PACK_PATHS["weights"], rows[::row_stride], options | sizes
            ).output

        def time_trial(micro_batch_count: int) -> float:
            prepare_peer(micro_batch_count, row_stride=3)
            peer("epoch")
            return peer("epoch").seconds

        micro_batch_count = min(MICRO_BATCH_COUNTS, key=time_trial)
        losses = compare_losses(
            compute_first_loss(bundle.model.to(device), utterances, settings), prepare_peer(micro_batch_count)
        )
        peer("epoch")
        with open_training_session(bundle.model, utterances, settings, benchmark.temp_directory) as session:
            for _ in range(WARMUP_EPOCHS):
                time_epoch(session)
            note = f"{HOURS} hours, {get_device_name(device)}, bf16; ESPnet at accum_grad {micro_batch_count}"
            yield benchmark.compare_timings(
                TASK, lambda: time_epoch(session), lambda: peer("epoch"), lambda *_: losses, note
            )
