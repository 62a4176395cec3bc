"""Aligning a text to an hour of speech, from the start of a command to its end."""

import itertools
import subprocess
from collections.abc import Iterator
from pathlib import Path

import soundfile
from an4 import read_an4
from commands import SCRIPTS_DIRECTORY, compile_bytecode, time_until_exit
from harness import PEER_SCRIPTS, Benchmark, Comparison
from voxmake.models.importers.espnet.pack import find_pack

TASK = "Alignment of an hour"
SAMPLE_RATE, HOUR_S = 16000, 3600
TOLERANCE_S = 0.3

Spans = dict[str, tuple[float, float]]


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    if subprocess.run(
        [benchmark.espnet_python, "-c", "import ctc_segmentation"], capture_output=True
    ).returncode:
        yield Comparison(TASK, note="ESPnet's environment lacks ctc-segmentation. Install it with pip.")
        return
    compile_bytecode(benchmark)
    model, audio, text = (
        benchmark.data_directory / "espnet-an4/conformer",
        benchmark.temp_directory / "hour.wav",
        benchmark.temp_directory / "text",
    )
    spans, pack = _write_hour(benchmark.data_directory, audio, text), find_pack(model)
    voxmake_command = [SCRIPTS_DIRECTORY / "voxmake", "align", model, audio, text]
    espnet_command = [
        benchmark.espnet_python,
        PEER_SCRIPTS / "alignment_side.py",
        pack.config,
        pack.weights,
        audio,
        text,
    ]
    yield benchmark.compare_timings(
        TASK,
        lambda: time_until_exit(benchmark, voxmake_command, model),
        lambda: time_until_exit(benchmark, espnet_command, model),
        lambda voxmake_lines, espnet_lines: (
            f"{_count_aligned_lines(voxmake_lines, spans)} and "
            f"{_count_aligned_lines(espnet_lines, spans)} of {len(spans)} lines aligned"
        ),
        "AN4's test utterances repeated. Each side's start is included.",
    )


def _write_hour(data_directory: Path, audio: Path, text: Path) -> Spans:
    """Returns the start and end of each line's utterance."""
    utterances, spans = (
        itertools.cycle(utterance for utterance in read_an4(data_directory) if utterance.split == "test"),
        {},
    )
    with (
        soundfile.SoundFile(audio, "w", SAMPLE_RATE, 1) as audio_file,
        text.open("w", encoding="utf-8") as lines,
    ):
        for index, utterance in enumerate(utterances):
            if (start := audio_file.frames / SAMPLE_RATE) >= HOUR_S:
                break
            audio_file.write(utterance.waveform)
            print(index, utterance.text, file=lines)
            spans[str(index)] = start, audio_file.frames / SAMPLE_RATE
    return spans


def _count_aligned_lines(lines: list[str], spans: Spans) -> int:
    return sum(
        spans[name][0] - TOLERANCE_S <= float(start) < float(end) <= spans[name][1] + TOLERANCE_S
        for name, start, end, *_ in map(str.split, lines)
    )
