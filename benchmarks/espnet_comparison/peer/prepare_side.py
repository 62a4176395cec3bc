"""The stages of ESPnet's Kathbath recipe, up to training: prepare_side.py ARCHIVES TOKENS CORES

Where the recipe has a choice, this takes the quicker: FFmpeg runs on every core, a stage has one job a core
and not 32, and Kaldi's checks of the data directories are left out.
"""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sentencepiece

ARCHIVES, TOKENS, CORES = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
JOBS = range(CORES)
TRAINING_SPLITS = ("train", "valid")
RATE, MIN_DURATION_S, MAX_DURATION_S = 16000, 0.1, 30
TO_FLAC = """
import sys, soundfile
from espnet2.fileio.sound_scp import SoundScpWriter
job = sys.argv[1]
with SoundScpWriter(job, f"{job}.scp", format="flac") as writer, open(f"{job}.n", "w") as counts:
    for name, path in map(str.split, open(f"{job}.wav")):
        samples, rate = soundfile.read(path, dtype="int16")
        writer[name] = rate, samples
        print(name, len(samples), file=counts)
"""
ASR_TRAIN = [sys.executable, "-m", "espnet2.bin.asr_train", "--config", "config.yaml", "--ngpu", "0"]
ASR_TRAIN += ["--token_type", "bpe", "--bpemodel", "bpe.model", "--token_list", "tokens.txt"]
for split in TRAINING_SPLITS:
    ASR_TRAIN += [f"--{split}_data_path_and_name_and_type", f"data/{split}/wav.scp,speech,sound"]
    ASR_TRAIN += [f"--{split}_data_path_and_name_and_type", f"data/{split}/text,text,text"]


def run_all(commands: Iterable[Sequence[object]]) -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with ThreadPoolExecutor(CORES) as pool:
        list(
            pool.map(
                lambda command: subprocess.run([*map(str, command)], env=environment, check=True), commands
            )
        )


def read_keyed_files(*paths: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for path in paths for line in path.read_text("utf-8").splitlines())


def write_keyed_file(path: Path, rows: Iterable[tuple[str, object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{name} {value}\n" for name, value in sorted(rows)), "utf-8")


def unpack_archives() -> dict[str, Path]:
    """Stage 1. Returns each set's directory."""
    run_all(["tar", "-xf", archive] for archive in ARCHIVES.glob("*/*.tar"))
    run_all(
        [
            "ffmpeg",
            "-nostdin",
            "-loglevel",
            "error",
            "-i",
            path,
            "-ar",
            RATE,
            "-ac",
            1,
            path.with_suffix(".wav"),
        ]
        for path in [*Path().glob("kb_data_*/*/*/audio/*.m4a")]
    )
    return {
        f"{path.name}_noisy" if "noisy" in path.parts[0] else path.name: path
        for path in Path().glob("kb_data_*/*/*")
    }


def format_split(name: str, source: Path) -> None:
    """Stages 3 and 4."""
    directory, wavs = Path("data", name), sorted((path.stem, path) for path in source.glob("audio/*.wav"))
    for job in JOBS:
        write_keyed_file(directory / f"{job}.wav", wavs[job::CORES])
    run_all([sys.executable, "-c", TO_FLAC, directory / str(job)] for job in JOBS)
    flacs, counts = (
        read_keyed_files(*(directory / f"{job}.{suffix}" for job in JOBS)) for suffix in ("scp", "n")
    )
    texts = {
        Path(file).stem: text for file, text in read_keyed_files(source / "transcription_n2w.txt").items()
    }
    kept = [
        key
        for key in flacs
        if name not in TRAINING_SPLITS or MIN_DURATION_S < int(counts[key]) / RATE < MAX_DURATION_S
    ]
    write_keyed_file(directory / "wav.scp", ((key, flacs[key]) for key in kept))
    write_keyed_file(directory / "text", ((key, texts[key]) for key in kept))


def make_tokens() -> int:
    """Stage 5."""
    texts = iter(read_keyed_files(Path("data/train/text")).values())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_prefix="bpe", vocab_size=TOKENS, character_coverage=1.0, minloglevel=2
    )
    tokens = ["<blank>", "<unk>", *[*read_keyed_files(Path("bpe.vocab"))][3:], "<sos/eos>"]
    Path("tokens.txt").write_text("\n".join(tokens) + "\n", "utf-8")
    return len(tokens)


def collect_statistics(token_count: int) -> None:
    """Stage 10."""
    commands = [[*ASR_TRAIN, "--collect_stats", "true", "--output_dir", f"stats.{job}"] for job in JOBS]
    for split in TRAINING_SPLITS:
        rows = [*read_keyed_files(Path("data", split, "wav.scp")).items()]
        for job in JOBS:
            write_keyed_file(keys := Path("data", split, f"{job}.keys"), rows[job::CORES])
            commands[job] += [f"--{split}_shape_file", str(keys)]
    run_all([*command, "--normalize", "none"] for command in commands)
    inputs = [f"--input_dir=stats.{job}" for job in JOBS]
    run_all([[sys.executable, "-m", "espnet2.bin.aggregate_stats_dirs", *inputs, "--output_dir", "stats"]])
    for split in TRAINING_SPLITS:
        shapes = read_keyed_files(Path("stats", split, "text_shape")).items()
        write_keyed_file(
            Path("stats", split, "text_shape.bpe"), ((key, f"{size},{token_count}") for key, size in shapes)
        )


def start_training() -> None:
    """Stage 11."""
    shapes = [
        f"--{split}_shape_file=stats/{split}/{name}"
        for split in TRAINING_SPLITS
        for name in ("speech_shape", "text_shape.bpe")
    ]
    statistics = ["--normalize_conf", "stats_file=stats/train/feats_stats.npz"]
    subprocess.run([*ASR_TRAIN, *shapes, *statistics, "--output_dir", "trained"], check=True)


for name, source in unpack_archives().items():
    format_split(name, source)
collect_statistics(make_tokens())
start_training()
