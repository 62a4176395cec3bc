"""A training step of the Kathbath model on the CPU."""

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
from voxmake.cli.benchmark.training import open_training_session
from voxmake.cli.benchmark.workload import create_random_bundle, generate_utterances, store_as_shard
from voxmake.config.loading import Config
from voxmake.models.importers.espnet.convert import PACK_PATHS

UTTERANCE_COUNT = 8


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    recipe = Config({}).get_recipe("kathbath", "urdu")
    bundle = create_random_bundle(recipe, torch.device("cpu"))
    utterances = generate_utterances(bundle, np.linspace(6.8, 7.2, UTTERANCE_COUNT))
    utterances, files = store_as_shard(
        utterances, bundle.model.sample_rate, benchmark.temp_directory / "audio"
    )
    settings = recipe.train.model_copy(update={"batch_s": 60, "buckets": 1})
    options = build_espnet_options(settings) | {
        "batch_type": "sorted",
        "batch_size": UTTERANCE_COUNT,
        "num_workers": 0,
    }
    with benchmark.start_peer("training_side", benchmark.export_to_espnet(bundle, "pack")) as peer:
        rows = build_espnet_rows(utterances, files, bundle.tokenizer.decode)
        espnet_loss = peer("prepare", PACK_PATHS["config"], PACK_PATHS["weights"], rows, options).output
        losses = compare_losses(compute_first_loss(bundle.model, utterances, settings), espnet_loss)
        instructions = torch.backends.cpu.get_cpu_capability()
        with open_training_session(bundle.model, utterances, settings, benchmark.temp_directory) as session:
            time_epoch(session), peer("epoch")
            yield benchmark.compare_timings(
                f"A training step of the Kathbath model, {instructions}",
                lambda: time_epoch(session),
                lambda: peer("epoch"),
                lambda *_: losses,
                f"{UTTERANCE_COUNT} utterances of 7 s, fp32",
            )
