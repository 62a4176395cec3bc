"""Times m4a to wav on one core: voxmake's batches against one FFmpeg process per file.

The files are synthetic speech in Kathbath's format: 3 to 11 s of mono AAC, at 44.1 kHz and 128 kb/s.
"""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from voxmake.audio.convert import convert_segments
from voxmake.audio.segment import AudioSegment
from voxmake.pipeline.stages._split_readers import BUILTIN_DECODE_POLICY

FFMPEG = ["ffmpeg", "-nostdin", "-y", "-loglevel", "error"]
TEXT = "Each clip is cut from this passage, which a synthetic voice reads aloud. " * 6


def generate_audio_files(directory: Path, count: int) -> list[Path]:
    speech = directory / "speech.wav"
    subprocess.run(["espeak-ng", "-w", speech, TEXT], check=True)
    rng = random.Random(0)
    paths = [directory / f"{index}.m4a" for index in range(count)]
    for path in paths:
        trim_flags = ["-ss", str(rng.uniform(0, 10)), "-t", str(rng.uniform(3, 11))]
        subprocess.run(
            [*FFMPEG, *trim_flags, "-i", speech, "-ar", "44100", "-b:a", "128k", "-aac_coder", "fast", path],
            check=True,
        )
    return paths


def convert_individually(paths: list[Path], output_directory: Path) -> None:
    for path in paths:
        subprocess.run(
            [*FFMPEG, "-i", path, "-ar", "16000", "-ac", "1", output_directory / f"{path.stem}.wav"],
            check=True,
        )


def convert_in_batches(paths: list[Path], output_directory: Path) -> None:
    segments = [AudioSegment(path.stem, path) for path in paths]
    list(convert_segments(segments, 16000, output_directory, BUILTIN_DECODE_POLICY, threads=1))


def measure_files_per_second(
    convert: Callable[[list[Path], Path], None], paths: list[Path], output_directory: Path
) -> float:
    output_directory.mkdir(exist_ok=True)
    started = time.perf_counter()
    convert(paths, output_directory)
    return len(paths) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=120)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        paths = generate_audio_files(directory, arguments.files)
        pairs = [
            (
                measure_files_per_second(convert_individually, paths, directory / "single"),
                measure_files_per_second(convert_in_batches, paths, directory / "batched"),
            )
            for _ in range(arguments.repeats)
        ]
        difference = max(
            np.abs(soundfile.read(wav)[0] - soundfile.read(directory / "batched" / wav.name)[0]).max()
            for wav in (directory / "single").iterdir()
        )
    single, batched = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    ratios = [batched_rate / single_rate for single_rate, batched_rate in pairs]
    print(f"one process per file {single:.1f} files/s, voxmake {batched:.1f} files/s")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"largest difference between their samples: {32768 * difference:.0f} of 32768")


if __name__ == "__main__":
    main()
