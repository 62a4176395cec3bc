"""Times planning and the manifest for a custom corpus, at two sizes that differ tenfold.

Each row has a separate file. The files are empty and the shard's table is synthetic, so nothing is converted.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

FILES_PER_DIRECTORY = 1000
SAMPLE_RATE = 16000


def write_input_manifest(row_count: int) -> None:
    import pandas as pd
    from voxmake.data.shards import UTTERANCES_FILE
    from voxmake.utils.tables import write_table

    with Path("train.csv").open("w", encoding="utf-8") as table:
        table.write("audio,text,speaker\n")
        for index in range(row_count):
            speaker = f"speaker{index // FILES_PER_DIRECTORY}"
            if index % FILES_PER_DIRECTORY == 0:
                Path(speaker).mkdir()
            audio = f"{speaker}/{index}.wav"
            Path(audio).touch()
            table.write(f'{audio},"Sentence {index}, which is about as long as most are.",{speaker}\n')
    utterances = pd.DataFrame({"id": map(str, range(row_count))})
    constant_columns = {"samples": 5 * SAMPLE_RATE, "fault": "", "fix": "", "offset": 0, "size": 1}
    write_table(
        utterances.assign(file=utterances["id"], digest=utterances["id"], **constant_columns),
        Path(UTTERANCES_FILE),
    )


def plan_split(_: int) -> None:
    from voxmake.config.loading import Config
    from voxmake.pipeline.planning.planner import Planner

    corpus = {"name": "custom", "reader": "listed", "splits": {"train": "train.csv"}}
    config = Config({"recipes": {"custom": {"extends": "an4-base", "corpus": corpus}}})
    Planner(config).get_experiment("custom", "en").data.plan_split("train")


def build_manifest(_: int) -> None:
    from voxmake.config.data import DurationSettings, TextSettings
    from voxmake.pipeline.stages import manifest

    directory, settings = Path.cwd(), (TextSettings(), DurationSettings(), SAMPLE_RATE)
    manifest.run(directory / "train.csv", [], [directory], "listed", "en", "train", *settings, directory)


def measure_call(function: Callable[[int], None], directory: str, row_count: int) -> tuple[float, float]:
    """Return the CPU time in seconds and the peak memory in GB."""
    os.chdir(directory)
    started = time.process_time()
    function(row_count)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def measure_in_subprocess(
    function: Callable[[int], None], directory: str, row_count: int
) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_call, function, directory, row_count).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="The row count of the larger table.")
    max_row_count = parser.parse_args().rows
    totals = []
    for row_count in (max_row_count // 10, max_row_count):
        with tempfile.TemporaryDirectory() as directory:
            measure_in_subprocess(write_input_manifest, directory, row_count)
            totals.append(0.0)
            for name, function in (
                ("first plan", plan_split),
                ("next plan", plan_split),
                ("manifest", build_manifest),
            ):
                seconds, peak_gb = measure_in_subprocess(function, directory, row_count)
                totals[-1] += seconds
                print(f"{row_count:,} rows, {name}: {seconds:.1f} s, {peak_gb:.2f} GB", flush=True)
    print(f"ten times the rows: {totals[1] / totals[0]:.1f} times the time")


if __name__ == "__main__":
    main()
