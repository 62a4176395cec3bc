"""Trains a reduced `kathbath` on AN4 in voxmake and in ESPnet, and compares their curves and test WERs.

Both take the same number of updates, with the same mean amount of audio. Each computes its own feature
statistics and initial weights, averages its own best epochs, and decodes with its own search. A finished
run is reused and an interrupted one resumes, so the runs can be started one at a time. The tables cover
every finished run in DIRECTORY that has the present settings.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import voxmake
import yaml
from an4 import An4Utterance, read_an4
from harness import PEER_SCRIPTS, Benchmark
from voxmake.config.base import compute_hash
from voxmake.config.loading import Config
from voxmake.config.merge import merge_nested
from voxmake.corpora.readers.an4 import ARCHIVE, An4
from voxmake.data.batching import batch_by_length
from voxmake.evaluation.scoring.errors import compute_error_rate
from voxmake.training.run_files import EPOCHS_FILE
from voxmake.utils.files import write_text
from voxmake.utils.tsv import read_tsv

SETTINGS_FILE = "learning.yaml"
TOOLKITS = ("voxmake", "espnet")
METRICS = ("train_loss", "valid_loss", "valid_accuracy")
SEARCHES = ("joint", "greedy")


class RunOutput(NamedTuple):
    epochs: list[dict[str, float]]  # each has METRICS
    hypotheses: dict[str, list[str]]  # of the test set, for each of SEARCHES


@dataclass(frozen=True)
class LearningComparison:
    recipe: dict[str, Any]
    espnet_config: dict[str, Any]
    espnet_python: Path
    data_directory: Path
    base_directory: Path
    thread_count: int

    @property
    def directory(self) -> Path:
        return self.base_directory / compute_hash(self.recipe, self.espnet_config)

    def read_split(self, split: str) -> list[An4Utterance]:
        published_split = "test" if split == "test" else "train"
        return [
            utterance
            for utterance in read_an4(self.data_directory)
            if utterance.split == published_split and An4().holds_utterance(utterance.id, split)
        ]

    def complete_run(self, toolkit: str, seed: int) -> None:
        path = self.directory / f"{toolkit}-{seed}.json"
        if not path.exists():
            output = self._run_voxmake(seed) if toolkit == "voxmake" else self._run_espnet(seed)
            write_text(path, json.dumps(output._asdict()))

    def read_outputs(self, toolkit: str) -> list[RunOutput]:
        paths = sorted(self.directory.glob(f"{toolkit}-*.json"))
        return [RunOutput(**json.loads(path.read_text())) for path in paths]

    def _run_voxmake(self, seed: int) -> RunOutput:
        """Run the pipeline as a user does. All seeds share one work directory, and so the prepared data."""
        name, work_directory = f"seed-{seed}", self.directory / "voxmake"
        config = {
            "sources": {"an4": str(self.data_directory / ARCHIVE)},
            "recipes": {name: merge_nested(self.recipe, {"train": {"seed": seed}})},
        }
        config_path, target = work_directory / f"{name}.yaml", f"results/{name}/en/model"
        write_text(config_path, yaml.safe_dump(config))
        command = [sys.executable, "-m", "snakemake", target, "--cores", str(self.thread_count)]
        command += ["--snakefile", voxmake.SNAKEFILE]
        command += ["--directory", str(work_directory), "--configfile", str(config_path)]
        subprocess.run(command, stdout=sys.stderr, check=True)

        epochs = read_tsv(work_directory / target / EPOCHS_FILE)
        recognizer = voxmake.load(work_directory / target, "cpu")
        waveforms = [utterance.waveform for utterance in self.read_split("test")]
        return RunOutput(
            [{metric: float(row[metric]) for metric in METRICS} for row in epochs],
            {
                search: [transcript.text for transcript in recognizer.transcribe(waveforms, search=search)]
                for search in SEARCHES
            },
        )

    def _run_espnet(self, seed: int) -> RunOutput:
        recipe = Config({"recipes": {"reduced": self.recipe}}).get_recipe("reduced", "en")
        settings = recipe.train
        config = self.espnet_config | {
            "seed": seed,
            "max_epoch": settings.epochs,
            "num_iters_per_epoch": settings.epoch_steps * settings.buckets,
        }
        splits = {
            split: [(utterance.waveform, utterance.text) for utterance in self.read_split(split)]
            for split in ("train", "valid")
        }
        # ESPnet's batches exceed their limit and voxmake's do not, so their counts are matched instead.
        lengths = np.array([len(waveform) for waveform, _ in splits["train"]])
        max_cost = settings.batch_s / settings.buckets * recipe.model.frontend.sample_rate
        batch_count = len(batch_by_length(lengths, max_cost, np.random.default_rng(0)))

        run_directory = self.directory / f"espnet-{seed}"
        run_directory.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(self.espnet_python, self.data_directory, run_directory, self.thread_count, 1)
        waveforms = [utterance.waveform for utterance in self.read_split("test")]
        with benchmark.start_peer("learning_side") as peer:
            return RunOutput(
                peer("train", config, splits, batch_count).output,
                peer("transcribe", waveforms, recipe.decode.beam, recipe.decode.ctc_weight).output,
            )


def format_mean(values: Sequence[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{deviation}"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def iter_tables(comparison: LearningComparison) -> Iterator[str]:
    """Yield the curves and the WERs, as the mean and the standard deviation over the finished seeds."""
    outputs = {toolkit: runs for toolkit in TOOLKITS if (runs := comparison.read_outputs(toolkit))}
    columns, train = list(product(METRICS, outputs)), comparison.recipe["train"]
    curve_rows = []
    for index in range(train["epochs"]):
        values = ([run.epochs[index][metric] for run in outputs[toolkit]] for metric, toolkit in columns)
        curve_rows.append([(index + 1) * train["epoch_steps"], *map(format_mean, values)])
    yield format_table(["Update", *map(", ".join, columns)], curve_rows)

    references, wer_rows = [utterance.text for utterance in comparison.read_split("test")], []
    for search, toolkit in product(SEARCHES, outputs):
        wers = [compute_error_rate(references, run.hypotheses[search]) for run in outputs[toolkit]]
        wer_rows.append([search, toolkit, format_mean(wers), ", ".join(f"{wer:.2f}" for wer in wers)])
    yield format_table(["Search", "Toolkit", "Test WER", "By seed"], wer_rows)


def main() -> None:
    recipe = yaml.safe_load(Path(__file__).with_name(SETTINGS_FILE).read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="One that can import ESPnet.")
    parser.add_argument("directory", type=Path, help="It keeps the runs.")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.getenv("VOXMAKE_DATA", "."),
        help=f"The directory with {ARCHIVE}. Default: $VOXMAKE_DATA, or else `.`",
    )
    parser.add_argument("--toolkits", nargs="+", choices=TOOLKITS, default=TOOLKITS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=recipe["train"]["epochs"])
    parser.add_argument("--epoch-steps", type=int, default=recipe["train"]["epoch_steps"])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.epochs < recipe["average"]["best"]:
        parser.error(f"--epochs must be at least {recipe['average']['best']}, the number that are averaged.")
    comparison = LearningComparison(
        merge_nested(recipe, {"train": {"epochs": arguments.epochs, "epoch_steps": arguments.epoch_steps}}),
        yaml.safe_load((PEER_SCRIPTS / SETTINGS_FILE).read_text()),
        arguments.python.absolute(),
        arguments.data.resolve(),
        arguments.directory.resolve(),
        arguments.threads,
    )
    for seed, toolkit in product(arguments.seeds, arguments.toolkits):
        comparison.complete_run(toolkit, seed)
    print(*iter_tables(comparison), sep="\n\n")


if __name__ == "__main__":
    main()
