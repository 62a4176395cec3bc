"""Takes an OWSM data directory from its text files to a training's first batches, and times each step.

Each runs in a separate process, as in the pipeline. The text is synthetic, and no audio is read.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scale import run_in_subprocess, run_with_peak_memory
from voxmake.config.loading import Config
from voxmake.pipeline.planning.experiment import Experiment
from voxmake.pipeline.planning.names import SOURCE_INPUT
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.stage import Stage

SAMPLE_RATE = 16000
WORDS_PER_ROW, SECONDS_PER_ROW = 50, 20
TOKENIZER_SENTENCE_COUNT = 20_000


def plan_experiment() -> Experiment:
    recipe = {"corpus": {"train_parts": 1}, "tokens": {"size": 5000, "sentences": TOKENIZER_SENTENCE_COUNT}}
    config = Config({"sources": {"owsm": "."}, "recipes": {"owsm-ctc": recipe}})
    return Planner(config).get_experiment("owsm-ctc", "multi")


def generate_corpus(directory: Path, row_count: int) -> None:
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 8))) for _ in range(4000)], object)
    for split, count in (("train_v3", row_count), ("dev_v3", 100)):
        ids = [f"GigaSpeech_YOU{row:010d}_002208970_002218840_eng_asr" for row in range(count)]
        texts = [" ".join(words[rng.integers(len(words), size=WORDS_PER_ROW)]) for _ in ids]
        files = {
            "wav.scp": (f"{split}/data.ark:{350_000 * row}" for row in range(count)),
            "text": (f"<eng><asr><0.00> {text}<20.00>" for text in texts),
            "text.ctc": texts,
            "text.prev": ["<na>", *texts[:-1]],
        }
        (directory / split).mkdir()
        for name, values in files.items():
            with (directory / split / name).open("w") as file:
                file.writelines(f"{key} {value}\n" for key, value in zip(ids, values, strict=True))
        utterances = pd.DataFrame(
            {"id": ids, "file": "data.ark", "samples": SECONDS_PER_ROW * SAMPLE_RATE, "fault": ""}
        )
        utterances["digest"] = [f"{value:016x}" for value in rng.integers(2**63, size=count)]
        utterances.assign(size=350_000, offset=350_000 * utterances.index).to_parquet(
            directory / f"{split}.parquet"
        )


def plan_shards(directory: Path) -> str:
    from voxmake.data.shards import UTTERANCES_FILE
    from voxmake.utils.tables import write_table

    for split, name in (("train", "train_v3"), ("valid", "dev_v3")):
        shard = Path(plan_experiment().data.plan_split(split).shards[0].path)
        if not shard.exists():
            shard.mkdir(parents=True)
            write_table(pd.read_parquet(f"{name}.parquet"), shard / UTTERANCES_FILE)
    return "plan"


def run_stage(stage: Stage) -> None:
    from voxmake.pipeline.stages.__main__ import main

    inputs = [
        argument
        for name, paths in stage.inputs.items()
        if name != SOURCE_INPUT
        for argument in (f"--{name.replace('_', '-')}", *paths)
    ]
    if main(
        [stage.rule_name, "--settings", stage.serialize_settings(), *inputs, "--output-directory", stage.path]
    ):
        raise SystemExit(f"{stage.rule_name} failed.")


def build_stages(rule_name: str, _directory: Path) -> str:
    experiment = plan_experiment()
    _ = experiment.model.labels
    stages = [stage for stage in experiment.store.stages.values() if stage.rule_name == rule_name]
    for stage in stages:
        run_stage(stage)
    size = sum(file.stat().st_size for stage in stages for file in Path(stage.path).rglob("*"))
    return f"{rule_name} ({size / 1e6:.0f} MB written)"


def plan_first_steps(_directory: Path) -> str:
    from voxmake.data.multitask_dataset import create_multitask_split
    from voxmake.text.tokenizer import Tokenizer
    from voxmake.training.job import SpeechTask

    experiment = plan_experiment()
    model, train, labels = (
        experiment.recipe.model,
        experiment.recipe.train,
        Path(experiment.model.labels.path),
    )
    task = SpeechTask(
        model=model,
        pretrained=[],
        upstream=[],
        labels=labels,
        statistics=[],
        features=[],
        shards={"train": []},
    )
    tokenizer, started = Tokenizer.load(Path(experiment.model.tokenizer.path)), time.perf_counter()
    split = create_multitask_split(task.load_utterances("train", tokenizer, train), model, train.augment, 0)
    steps = split.sampler.plan_steps(train.batch_s * SAMPLE_RATE, 1, np.random.default_rng(0))
    return f"a rank's start ({len(steps):,} steps planned in {time.perf_counter() - started:.2f} s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        os.chdir(directory)
        run_in_subprocess(generate_corpus, directory, parser.parse_args().rows)
        print(f"text: {sum(file.stat().st_size for file in directory.glob('train_v3/*')) / 1e6:.0f} MB")
        stages = [
            partial(build_stages, rule_name)
            for rule_name in ("manifest", "pool", "tasks", "tokenizer", "labels")
        ]
        for function in (plan_shards, plan_shards, *stages, plan_first_steps):
            started = time.perf_counter()
            description, peak_gb = run_in_subprocess(run_with_peak_memory, function, directory)
            print(f"{description}: {time.perf_counter() - started:.1f} s, {peak_gb:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
