"""Generates a report on many synthetic Hindi utterances, and opens it in Chromium.

DIRECTORY is a working directory in which results/an4/en/wer.tsv has been built. It is not modified.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright
from voxmake.evaluation.scoring.errors import align_all
from voxmake.evaluation.scoring.utterances import build_utterance_table
from voxmake.utils.tables import read_table, write_table

RESULT_DIRECTORY = Path("results/an4/en")
VOCABULARY_SIZE = 100_000
WORDS_PER_UTTERANCE = 14
SUBSTITUTION_RATE = 0.2


def generate_score_table(real_table: pd.DataFrame, count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    syllables = [chr(letter) + sign for letter in range(0x915, 0x939) for sign in ("", *"ािीुेो")]
    words = np.array(["".join(rng.choice(syllables, rng.integers(2, 5))) for _ in range(VOCABULARY_SIZE)])
    reference_ids, substitute_ids = (VOCABULARY_SIZE ** rng.random((2, count, WORDS_PER_UTTERANCE))).astype(
        int
    )
    hypothesis_ids = np.where(
        rng.random(reference_ids.shape) < SUBSTITUTION_RATE, substitute_ids, reference_ids
    )
    utterance_ids = [f"{rng.integers(10**15)}-{row % 500}-f" for row in range(count)]
    references, hypotheses = (
        dict(zip(utterance_ids, map(" ".join, words[word_ids]), strict=True))
        for word_ids in (reference_ids, hypothesis_ids)
    )
    manifest = real_table.sample(count, replace=True, random_state=0, ignore_index=True)
    manifest = manifest.assign(
        id=utterance_ids,
        speaker=[utterance_id.split("-")[1] for utterance_id in utterance_ids],
        text=list(references.values()),
    )
    return build_utterance_table(
        manifest,
        hypotheses,
        *(align_all(references, hypotheses, splitter) for splitter in (str.split, str)),
        (),
    )


def time_browser_actions(path: Path) -> None:
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page = browser.new_page(offline=True)
        steps = {
            "opening": lambda: (page.goto(path.absolute().as_uri()), page.wait_for_selector("#list li")),
            "sorting by id": lambda: page.select_option("[name=order]", "id"),
            "the first search": lambda: page.fill("[name=search]", "कि"),
            "the next search": lambda: page.fill("[name=search]", "किर"),
        }
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            print(f"{name}: {time.perf_counter() - started:.1f} s; {page.text_content('#count')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--utterances", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        shutil.copytree(
            arguments.directory / RESULT_DIRECTORY, Path(temp_directory, RESULT_DIRECTORY), symlinks=True
        )
        Path(temp_directory, "results/store").symlink_to(arguments.directory.absolute() / "results/store")
        os.chdir(temp_directory)
        table, page = RESULT_DIRECTORY / "test/utterances.parquet", RESULT_DIRECTORY / "report.html"
        write_table(generate_score_table(read_table(table), arguments.utterances), table)
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "voxmake.pipeline.stages", "report", "--page", page, "--languages"],
            check=True,
        )
        seconds = time.perf_counter() - started
        peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(f"{page.stat().st_size / 1e6:.1f} MB, generated in {seconds:.1f} s and {peak_gb:.1f} GB")
        time_browser_actions(page)


if __name__ == "__main__":
    main()
