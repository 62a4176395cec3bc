"""Public corpora as the tables that a user would bring, and a way to run a recipe on them."""

import gzip
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
from voxmake import PIPELINE
from voxmake.corpora.readers.an4 import LINE_PATTERN

CONFIG_FILE = "benchmark.yaml"
ASTERISK_CLIPS_PER_TEST_CLIP = 10


def read_iban(corpus_directory: Path, split: str) -> pd.DataFrame:
    """Return the clips of a published split, in the order of its transcript file."""
    audio_paths = {path.stem: path for path in (corpus_directory / "data" / "wav").glob("*/*")}
    lines = (corpus_directory / "data" / split / f"{split}_text").read_text(encoding="utf-8").splitlines()
    return pd.DataFrame(
        {"audio": audio_paths[clip_id], "text": " ".join(words), "speaker": clip_id.rpartition("_")[0]}
        for clip_id, *words in map(str.split, filter(str.strip, lines))
    )


def read_an4(archive_path: Path, split: str, unpack_directory: Path) -> pd.DataFrame:
    if not unpack_directory.exists():
        with tarfile.open(archive_path) as archive:
            archive.extractall(unpack_directory, filter="data")
    audio_paths = {path.stem: path for path in unpack_directory.rglob("*.wav")}
    (transcripts,) = unpack_directory.rglob(f"an4_{split}.transcription")
    return pd.DataFrame(
        {"audio": audio_paths[line["id"]], "text": line["text"].strip(), "speaker": line["id"].split("-")[1]}
        for line in LINE_PATTERN.finditer(transcripts.read_text())
    )


def read_asterisk(share_directory: Path, split: str, language: str) -> pd.DataFrame:
    """`share_directory` is where Debian's asterisk-core-sounds-LANGUAGE and its -g722 package install.

    Prompts with bracketed notes or without audio are left out, and every tenth is in the test split.
    """
    (audio_directory,) = share_directory.glob(f"asterisk/sounds/{language}_*_Allison")
    text_path = share_directory / f"doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz"
    lines = re.findall(r"^([\w/-]+): *([^\[(<\n]+)$", gzip.decompress(text_path.read_bytes()).decode(), re.M)
    prompts = {audio_directory / f"{name}.g722": text for name, text in lines}
    table = pd.DataFrame({"audio": path, "text": text} for path, text in prompts.items() if path.exists())
    return table[(table.index % ASTERISK_CLIPS_PER_TEST_CLIP == 0) == (split == "test")]


def build_target(working_directory: Path, target: Path, cores: str) -> Path:
    """Run Snakemake with the CONFIG_FILE in `working_directory`, and return the path of `target` there."""
    options = ["--directory", working_directory, "--configfile", working_directory / CONFIG_FILE]
    subprocess.run(
        [sys.executable, "-m", "snakemake", target, *options, "--cores", cores], cwd=PIPELINE, check=True
    )
    return working_directory / target
