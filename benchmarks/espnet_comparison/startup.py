"""From the start of a command to its first transcript."""

from collections.abc import Iterator
from pathlib import Path

import soundfile
from an4 import read_an4
from commands import SCRIPTS_DIRECTORY, compile_bytecode, time_until_first_line
from harness import PEER_SCRIPTS, Benchmark, Comparison, Timing
from voxmake.models.importers.espnet.pack import find_pack

BEAM, CTC_WEIGHT = 20, 0.3


def run_comparisons(benchmark: Benchmark) -> Iterator[Comparison]:
    compile_bytecode(benchmark)
    audio_path = benchmark.temp_directory / "utterance.wav"
    test_set = [utterance for utterance in read_an4(benchmark.data_directory) if utterance.split == "test"]
    soundfile.write(audio_path, test_set[0].waveform, 16000)
    for name in ("conformer", "ebranchformer"):
        yield _compare_startup(benchmark, benchmark.data_directory / "espnet-an4" / name, audio_path)


def _compare_startup(benchmark: Benchmark, model: Path, audio_path: Path) -> Comparison:
    pack = find_pack(model)

    def time_voxmake() -> Timing:
        search = ["--search", "joint", "--beam", BEAM, "--ctc-weight", CTC_WEIGHT]
        return time_until_first_line(
            benchmark, [SCRIPTS_DIRECTORY / "voxmake", "transcribe", model, audio_path, *search], model
        )

    def time_espnet() -> Timing:
        script = [benchmark.espnet_python, PEER_SCRIPTS / "start_side.py"]
        return time_until_first_line(
            benchmark, [*script, pack.config, pack.weights, audio_path, BEAM, CTC_WEIGHT], model
        )

    # These bring the files into the system's cache.
    time_voxmake()
    time_espnet()
    import_command = [
        SCRIPTS_DIRECTORY / "python",
        "-c",
        "import torch; print(torch.__version__, flush=True)",
    ]
    import_s = time_until_first_line(benchmark, import_command, model).seconds
    return benchmark.compare_timings(
        f"Start to first transcript, {model.name}",
        time_voxmake,
        time_espnet,
        lambda actual, expected: "equal" if actual.split() == expected.split() else "differ",
        f"A bare `import torch` takes {import_s:.2f} s.",
    )
