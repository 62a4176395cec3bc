"""Compares the speed and the WER of greedy search with Whisper in voxmake, transformers and faster-whisper.

Each system transcribes a split's utterances on the CPU, and then their concatenation. Loading a model and
reading the audio are not timed. Create the split with `voxmake export results/an4/en/test DIRECTORY`.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import torch
import transformers
import voxmake
from voxmake.config.data import TextSettings
from voxmake.config.whisper import WHISPER_WINDOW_S
from voxmake.data.utterances import Waveform
from voxmake.text.clean import clean_text
from voxmake.utils.lines import read_keyed

SAMPLE_RATE = 16000
PAUSE_S = 0.5
NORMALIZATION = TextSettings(lowercase=True, strip_punctuation=True)
PEER_SCRIPT = Path(__file__).with_name("whisper_speed_peer.py")

# Maps waveforms to their texts, and the seconds that it took.
System = Callable[[list[Waveform]], tuple[list[str], float]]


def time_call(transcribe: Callable[..., list[str]], waveforms: list[Waveform]) -> tuple[list[str], float]:
    transcribe([waveforms[0][: 3 * SAMPLE_RATE]])  # The first call prepares kernels.
    start_time = time.perf_counter()
    return transcribe(waveforms), time.perf_counter() - start_time


def run_faster_whisper(
    arguments: argparse.Namespace, batch_size: int, waveforms: list[Waveform]
) -> tuple[list[str], float]:
    with tempfile.TemporaryDirectory() as temp_directory:
        path = Path(temp_directory, "waveforms.npz")
        np.savez(path, *waveforms)
        python, model = arguments.faster_whisper
        command = [python, PEER_SCRIPT, model, path, arguments.lang, batch_size, torch.get_num_threads()]
        return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


def iter_systems(arguments: argparse.Namespace) -> Iterator[tuple[str, System]]:
    recognizer = voxmake.load(arguments.model, "cpu")
    pipeline = transformers.pipeline(
        "automatic-speech-recognition", arguments.model, device="cpu", dtype=torch.float32
    )
    generation_options = {"num_beams": 1}
    if recognizer.model.whisper.settings.is_multilingual:
        generation_options |= {"language": arguments.lang, "task": "transcribe"}

    def run_voxmake(waveforms: list[Waveform]) -> list[str]:
        return list(map(str, recognizer.transcribe(waveforms, lang=arguments.lang, words=False)))

    def run_transformers(batch_size: int, waveforms: list[Waveform]) -> list[str]:
        # A long recording is batched only if it is cut into overlapping windows.
        is_long = max(map(len, waveforms)) > WHISPER_WINDOW_S * SAMPLE_RATE
        options = {"chunk_length_s": WHISPER_WINDOW_S} if is_long else {}
        outputs = pipeline(waveforms, batch_size=batch_size, generate_kwargs=generation_options, **options)
        return [output["text"] for output in outputs]

    yield "voxmake, fp32", partial(time_call, run_voxmake)
    for size in arguments.batch_sizes:
        yield f"transformers, fp32, batch {size}", partial(time_call, partial(run_transformers, size))
    for size in arguments.batch_sizes if arguments.faster_whisper else ():
        yield f"faster-whisper, int8, batch {size}", partial(run_faster_whisper, arguments, size)


def read_workloads(arguments: argparse.Namespace) -> dict[str, tuple[list[Waveform], list[str]]]:
    """Return the waveforms and the references of each workload."""
    audio_paths, texts = (read_keyed(arguments.split / name) for name in ("wav.scp", "text"))
    utterances = []
    for utterance_id, entry in itertools.islice(audio_paths.items(), arguments.utterances):
        waveform, sample_rate = soundfile.read(entry.value, dtype="float32")
        if sample_rate != SAMPLE_RATE:
            raise SystemExit(f"{entry.value} has a sample rate of {sample_rate} Hz. Use {SAMPLE_RATE} Hz.")
        utterances.append((waveform, texts[utterance_id].value))
    pause, parts, references = np.zeros(int(PAUSE_S * SAMPLE_RATE), np.float32), [], []
    for waveform, text in itertools.cycle(utterances):
        parts += [waveform, pause]
        references.append(text)
        if sum(map(len, parts)) >= 60 * arguments.minutes * SAMPLE_RATE:
            break
    return {
        "utterances": ([waveform for waveform, _ in utterances], [text for _, text in utterances]),
        "concatenated": ([np.concatenate(parts)], [" ".join(references)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A Hub id or a directory in transformers' format.")
    parser.add_argument("split", type=Path, help="A Kaldi data directory with no segments.")
    parser.add_argument("--lang", default="en", help="Whisper's code for the language.")
    parser.add_argument("--utterances", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=60, help="The duration of the concatenation.")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16], help="Those of the peers.")
    parser.add_argument(
        "--faster-whisper",
        nargs=2,
        metavar=("PYTHON", "MODEL"),
        help="The interpreter of an environment with faster-whisper, and the same model in its format.",
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    workloads = read_workloads(arguments)

    print("system\tworkload\taudio_s\telapsed_s\trtfx\twer")
    for name, system in iter_systems(arguments):
        for workload, (waveforms, references) in workloads.items():
            hypotheses, elapsed_s = system(waveforms)
            audio_s = sum(map(len, waveforms)) / SAMPLE_RATE
            wer = jiwer.wer(
                *([clean_text(text, NORMALIZATION) for text in texts] for texts in (references, hypotheses))
            )
            figures = audio_s, elapsed_s, audio_s / elapsed_s, 100 * wer
            print(name, workload, *(f"{figure:.1f}" for figure in figures), sep="\t", flush=True)


if __name__ == "__main__":
    main()
