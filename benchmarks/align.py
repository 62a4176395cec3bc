"""Measures `voxmake align` on a split's utterances: concatenated once, and looped for up to 3 hours.

Create the split with `voxmake export results/an4/en/test DIRECTORY`.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import soundfile
from transcribe import concatenate_audio
from voxmake.utils.lines import read_keyed

DURATIONS_S = {"concatenated": None, "10 minutes": 600, "1 hour": 3600, "3 hours": 10800}
TOLERANCE_S = 0.3


def write_transcript(
    path: Path, texts_by_path: dict[str, str], audio_s: float
) -> dict[str, tuple[float, float]]:
    """Write the text of `audio_s` seconds of looped audio files. Return each line's true time span, by id."""
    durations_s = {audio_path: soundfile.info(audio_path).duration for audio_path in texts_by_path}
    spans = {}
    start_s = 0.0
    with path.open("w", encoding="utf-8") as file:
        for index, audio_path in enumerate(itertools.cycle(texts_by_path)):
            if start_s > audio_s - durations_s[audio_path] / 2:
                break
            end_s = start_s + durations_s[audio_path]
            spans[str(index)] = (start_s, end_s)
            start_s = end_s
            print(index, texts_by_path[audio_path], file=file)
    return spans


def measure_alignment(command: Sequence[object], spans: dict[str, tuple[float, float]]) -> str:
    started = time.perf_counter()
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout
        rows = [line.split()[:3] for line in process.stdout]
        _, _, usage = os.wait4(process.pid, 0)
    elapsed_s = time.perf_counter() - started
    rows = [row for row in rows if row and row[0] in spans]
    if not rows:
        return "failed"
    correct_count = sum(
        spans[name][0] - TOLERANCE_S <= float(start) < float(end) <= spans[name][1] + TOLERANCE_S
        for name, start, end in rows
    )
    accuracy = (
        f"{correct_count} of {len(spans)} lines ({correct_count / len(spans):.1%}) within their true span"
    )
    return f"{elapsed_s:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {accuracy}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to voxmake align.")
    parser.add_argument("model")
    parser.add_argument("split", type=Path, help="A Kaldi data directory with no segments.")
    parser.add_argument("--lengths", nargs="+", choices=DURATIONS_S, default=DURATIONS_S)
    arguments, flags = parser.parse_known_args()
    files, texts = (read_keyed(arguments.split / name) for name in ("wav.scp", "text"))
    texts_by_path = {entry.value: texts[name].value for name, entry in files.items()}

    with tempfile.TemporaryDirectory() as temp_directory:
        recording, text = Path(temp_directory, "concatenated.flac"), Path(temp_directory, "text")
        for name in arguments.lengths:
            audio_s = concatenate_audio(list(texts_by_path), recording, DURATIONS_S[name])
            spans = write_transcript(text, texts_by_path, audio_s)
            command = [sys.executable, "-m", "voxmake", "align", arguments.model, recording, text, *flags]
            print(f"{name}: {measure_alignment(command, spans)}", flush=True)


if __name__ == "__main__":
    main()
