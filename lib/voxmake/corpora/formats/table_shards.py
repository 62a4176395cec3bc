"""Finds the files of a table that is divided into several, as corpora on the Hugging Face Hub are."""

import re
from pathlib import Path

from voxmake.audio.extensions import MEDIA_SUFFIXES
from voxmake.corpora.formats.paths import get_manifest_directory, list_corpus_files
from voxmake.corpora.formats.selection import find_split_keyword
from voxmake.utils.errors import UserError

# The numbers in train-00003-of-00016-1a2b3c.parquet or 0003.parquet, and anything after them.
SHARD_NUMBER_PATTERN = re.compile(r"(^|[-_.])\d{4,}.*|[-_]?\d+$")


def list_glob_files(pattern: Path) -> list[Path]:
    directory = get_manifest_directory(pattern)
    matches = sorted(directory.glob(str(pattern.relative_to(directory))))
    if files := [path for path in matches if not path.name.startswith(".") and not path.is_dir()]:
        return files
    raise UserError(f"No file matches {pattern}. Correct the pattern.")


def list_parquet_shards(directory: Path) -> list[Path]:
    """Return no files if `directory` has audio files, because those are then the corpus."""
    files = list_corpus_files(directory)
    if any(file.suffix.lower() in MEDIA_SUFFIXES for file in files):
        return []
    return [file for file in files if file.suffix.lower() == ".parquet"]


def find_shard_splits(directory: Path, files: list[Path]) -> dict[Path, str]:
    """Return each file's split, which its name or a subdirectory gives. It is empty if neither does.

    Raises `UserError` if the subdirectories are also configurations, which are usually languages.
    """
    splits, configurations = {}, set()
    for file in files:
        *subdirectories, _ = file.relative_to(directory).parts
        names = [*subdirectories, SHARD_NUMBER_PATTERN.sub("", file.stem)]
        splits[file] = next(filter(find_split_keyword, names), "")
        configurations.add("/".join(name for name in subdirectories if not find_split_keyword(name)))
    if len(configurations) > 1:
        first, second, *_ = (directory / name for name in sorted(configurations))
        raise UserError(
            f"{directory} has Parquet files in both {first} and {second}. Name one directory, or select "
            "files with a pattern such as */train-*.parquet."
        )
    return splits
