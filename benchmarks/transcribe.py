"""Measures the CPU time and memory of `voxmake transcribe` on a split's utterances, looped for up to 3 hours.

Create the split with `voxmake export results/an4/en/test DIRECTORY`.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import soundfile
from voxmake.utils.lines import read_keyed


def concatenate_audio(audio_paths: Sequence[str], output_path: Path, seconds: float | None = None) -> float:
    """Concatenate the files once, or repeatedly up to `seconds`. Return the duration in seconds."""
    sample_rate = soundfile.info(audio_paths[0]).samplerate
    with soundfile.SoundFile(output_path, "w", sample_rate, 1) as file:
        for audio_path in itertools.cycle(audio_paths) if seconds else audio_paths:
            file.write(soundfile.read(audio_path, dtype="int16")[0])
            if seconds and file.frames >= seconds * sample_rate:
                break
        return file.frames / sample_rate


def measure_transcription(command: Sequence[object]) -> str:
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout
        word_count = sum(len(line.partition("\t")[2].split()) for line in process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("voxmake transcribe failed.")
    return (
        f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {word_count} words"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to voxmake transcribe.")
    parser.add_argument("model")
    parser.add_argument("split", type=Path, help="A Kaldi data directory with no segments.")
    parser.add_argument("--minutes", nargs="+", type=float, default=[10, 180])
    parser.add_argument(
        "--baseline", help="The voxmake program of another release, to run on the same files."
    )
    arguments, flags = parser.parse_known_args()
    audio_paths = [entry.value for entry in read_keyed(arguments.split / "wav.scp").values()]
    programs = {"voxmake": [sys.executable, "-m", "voxmake"]}
    if arguments.baseline:
        # The other release must not import this one.
        programs["baseline"] = ["env", "-u", "PYTHONPATH", arguments.baseline]

    with tempfile.TemporaryDirectory() as temp_directory:
        recording = Path(temp_directory, "concatenated.flac")
        for minutes in arguments.minutes:
            concatenate_audio(audio_paths, recording, 60 * minutes)
            for name, program in programs.items():
                result = measure_transcription([*program, "transcribe", arguments.model, recording, *flags])
                print(f"{minutes:g} minutes, {name}: {result}", flush=True)


if __name__ == "__main__":
    main()
