"""From Kathbath-shaped archives to the start of the first training step."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import voxmake
import yaml
from archives import write_kathbath
from commands import SCRIPTS_DIRECTORY, compile_bytecode, time_until_condition
from harness import PEER_SCRIPTS, Benchmark, Comparison, Timing
from safetensors.numpy import load_file
from voxmake.config.loading import Config
from voxmake.config.model import ModelSettings
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.statistics import STATISTICS_FILE
from voxmake.models.importers.espnet.options import build_espnet_config
from voxmake.pipeline.planning.names import STORE
from voxmake.training.run_files import METRICS_FILE

TRAIN_UTTERANCE_COUNT = 2000
# The published recipe's, as far as they bear on the start.
TRAINING_OPTIONS = {"batch_type": "numel", "batch_bins": 10_000_000, "accum_grad": 4, "optim": "adam"}


class PreparedData(NamedTuple):
    utterance_count: int
    mean: Any  # of each mel bin


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    compile_bytecode(benchmark)
    write_kathbath(benchmark.data_directory, TRAIN_UTTERANCE_COUNT, benchmark.temp_directory / "archives")
    note = (
        f"{TRAIN_UTTERANCE_COUNT:,} training utterances and five small sets. ESPnet's shell recipes are "
        "not in its wheel, so peer/prepare_side.py takes their steps with the same tools, on every core."
    )
    task = "Kathbath-shaped archives to the first step"
    yield benchmark.compare_timings(
        task, lambda: _time_voxmake(benchmark), lambda: _time_espnet(benchmark), _compare_prepared_data, note
    )


def _time_voxmake(benchmark: Benchmark) -> Timing:
    """The table of metrics appears once the first step's batches are read."""
    directory = _create_empty_directory(benchmark.temp_directory / "voxmake")
    (directory / "site.yaml").write_text(yaml.safe_dump({"sources": {"kathbath": "../archives"}}))
    command = [
        SCRIPTS_DIRECTORY / "snakemake",
        "results/kathbath/urdu/wer.tsv",
        "--snakefile",
        voxmake.SNAKEFILE,
    ]
    command += ["--cores", str(benchmark.thread_count), "--configfile", "site.yaml"]
    store = directory / STORE
    seconds = time_until_condition(
        benchmark, command, directory, lambda: any(store.glob(f"runs/*/{METRICS_FILE}"))
    )
    examples = read_examples(next(store.glob("labels/*/train")))
    statistics = load_file(next(store.glob(f"statistics/*/{STATISTICS_FILE}")))
    return Timing(seconds, PreparedData(len(examples), statistics["mean"]))


def _time_espnet(benchmark: Benchmark) -> Timing:
    """ESPnet announces its epoch before it reads a batch, so this stops a little early."""
    directory, recipe = (
        _create_empty_directory(benchmark.temp_directory / "espnet"),
        Config({}).get_recipe("kathbath", "urdu"),
    )
    assert isinstance(recipe.model, ModelSettings) and recipe.tokens
    (directory / "config.yaml").write_text(
        yaml.safe_dump(build_espnet_config(recipe.model) | TRAINING_OPTIONS)
    )
    command = [benchmark.espnet_python, PEER_SCRIPTS / "prepare_side.py", "../archives", recipe.tokens.size]
    log = benchmark.temp_directory / "stderr"
    seconds = time_until_condition(
        benchmark, [*command, benchmark.thread_count], directory, lambda: "epoch started" in log.read_text()
    )
    statistics = np.load(directory / "stats/train/feats_stats.npz")
    utterance_count = len((directory / "stats/train/speech_shape").read_text().splitlines())
    return Timing(seconds, PreparedData(utterance_count, statistics["sum"] / statistics["count"]))


def _compare_prepared_data(actual: PreparedData, expected: PreparedData) -> str:
    difference = np.abs(actual.mean - expected.mean).max()
    counts = f"{actual.utterance_count} and {expected.utterance_count} utterances"
    return f"{counts}, mean features within {difference:.1g}"


def _create_empty_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory
