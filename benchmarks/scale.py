"""Times a manifest of a million rows from transcripts to batches, and the loader on one core.

Each stage runs in a separate process, as it does in the pipeline.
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

import numpy as np
import pandas as pd

SAMPLE_RATE = 16000
SHARD_COUNT = 8
SPLIT_PATH = "hindi/train"


def generate_corpus(directory: Path, row_count: int) -> None:
    """Write transcripts of about 12 Devanagari words, their shards' tables and a tokenizer, but no audio."""
    from voxmake.config.data import TokenSettings
    from voxmake.data.shards import UTTERANCES_FILE
    from voxmake.text.tokenizer import Tokenizer
    from voxmake.utils.tables import write_table

    rng = np.random.default_rng(0)
    syllables = [chr(letter) + sign for letter in range(0x915, 0x928) for sign in ("", "ा", "ि", "े")]
    words = np.array(["".join(rng.choice(syllables, rng.integers(1, 4))) for _ in range(5000)], object)
    sample_counts = rng.integers(3 * SAMPLE_RATE, 11 * SAMPLE_RATE, row_count)
    ids = [f"{844424930000000 + row}-{row % 200}-f" for row in range(row_count)]
    texts = [" ".join(words[rng.integers(5000, size=length // 9000)]) for length in sample_counts]
    (directory / SPLIT_PATH).mkdir(parents=True)
    lines = (f"{utterance_id}.m4a\t{text}\n" for utterance_id, text in zip(ids, texts, strict=True))
    (directory / SPLIT_PATH / "transcription_n2w.txt").write_text("".join(lines), encoding="utf-8")
    utterances = pd.DataFrame({"id": ids, "samples": sample_counts, "size": sample_counts, "fault": ""})
    utterances["file"] = f"kb_data_clean_m4a/{SPLIT_PATH}/audio/" + utterances["id"] + ".m4a"
    utterances["digest"] = [f"{value:016x}" for value in rng.integers(2**63, size=row_count)]
    for shard_index in range(SHARD_COUNT):
        shard_table = utterances[
            row_count * shard_index // SHARD_COUNT : row_count * (shard_index + 1) // SHARD_COUNT
        ].sort_values("samples")
        (directory / str(shard_index)).mkdir()
        write_table(
            shard_table.assign(offset=shard_table["size"].cumsum() - shard_table["size"]),
            directory / str(shard_index) / UTTERANCES_FILE,
        )
    Tokenizer.train(texts[:20000], TokenSettings()).save(directory)


def build_manifest(directory: Path) -> str:
    from voxmake.config.data import DurationSettings, TextSettings
    from voxmake.pipeline.stages import manifest

    shards = [directory / str(shard_index) for shard_index in range(SHARD_COUNT)]
    manifest.run(
        directory,
        [],
        shards,
        "kathbath",
        "hindi",
        "train",
        TextSettings(),
        DurationSettings(),
        SAMPLE_RATE,
        directory,
    )
    return "join, clean and check"


def build_labels(directory: Path) -> str:
    from voxmake.config.model import ModelSettings
    from voxmake.data.manifest import MANIFEST_FILE
    from voxmake.pipeline.stages import labels
    from voxmake.utils.tables import read_table, write_table

    write_table(
        read_table(directory / MANIFEST_FILE).query("id < '844424930001000'"),
        directory / "0" / MANIFEST_FILE,
    )
    labels.run(directory, directory / "0", directory, [], ModelSettings().framing, 1.1, 0.0, directory)
    return "tokenize and check against frames"


def plan_batches(directory: Path) -> str:
    from voxmake.data.arrow_dataset import read_examples
    from voxmake.data.batching import BucketingSampler
    from voxmake.data.stored_utterances import open_utterances

    utterances = open_utterances(read_examples(directory / "train"), [])
    steps = BucketingSampler(utterances.sample_counts).plan_steps(
        2160 * SAMPLE_RATE, 4, np.random.default_rng(0)
    )
    groups = [group for step in steps[:100] for group in step]
    read_count = sum(len(list(utterances.read_waveforms.plan_reads(group))) for group in groups)
    return f"batch {len(utterances):,} utterances ({sum(map(len, groups)) / read_count:.1f} per read)"


def measure_loader(directory: Path) -> str:
    import torch
    from voxmake.cli.benchmark.workload import generate_waveforms, store_as_shard
    from voxmake.data.batching import get_rank_batches
    from voxmake.data.loader import load_batches
    from voxmake.data.speech_dataset import create_waveform_split
    from voxmake.data.utterances import UtteranceSet

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    device = torch.device("cpu")
    # About 3,500 s of audio, sorted by duration as in a real shard.
    waveforms = generate_waveforms(np.sort(np.random.default_rng(0).uniform(3, 11, 500)), SAMPLE_RATE)
    labels = [[2] * (5 * len(waveform) // SAMPLE_RATE) for waveform in waveforms]
    utterances, _ = store_as_shard(
        UtteranceSet.from_arrays(waveforms, labels), SAMPLE_RATE, directory / "loader"
    )
    throughputs = []
    for speed_factors in ([1.0], [0.9, 1.0, 1.1]):
        split = create_waveform_split(utterances, speed_factors)
        steps = split.sampler.plan_steps(2160 * SAMPLE_RATE, 4, np.random.default_rng(0)) * 3
        requests = [
            ("train", rank_batch)
            for step in steps
            for rank_batch in get_rank_batches(step, split.dataset.lengths, 0, 1, False)
        ]
        started = time.perf_counter()
        sample_count = sum(
            split.transfer_batch(batch, device).lengths.sum().item()
            for batch in load_batches({"train": split}, requests, device)
        )
        throughputs.append(sample_count / SAMPLE_RATE / (time.perf_counter() - started))
    unperturbed, perturbed = throughputs
    return (
        f"loader, one core: {unperturbed:,.0f} s of audio a second, {perturbed:,.0f} with speed perturbation"
    )


def run_with_peak_memory(function: Callable[[Path], str], directory: Path) -> tuple[str, float]:
    """Return the function's result and the peak memory of this process, in GB."""
    return function(directory), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def run_in_subprocess(function: Callable[..., object], *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as temp_directory:
        run_in_subprocess(generate_corpus, Path(temp_directory), parser.parse_args().rows)
        total = 0.0
        for function in (build_manifest, build_labels, plan_batches):
            started = time.perf_counter()
            description, peak_gb = run_in_subprocess(run_with_peak_memory, function, Path(temp_directory))
            seconds = time.perf_counter() - started
            total += seconds
            print(f"{description}: {seconds:.1f} s, {peak_gb:.2f} GB")
        print(f"total: {total:.1f} s")
        print(run_in_subprocess(measure_loader, Path(temp_directory)))


if __name__ == "__main__":
    main()
