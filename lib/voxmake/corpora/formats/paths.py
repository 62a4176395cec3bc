"""Resolves and validates the audio paths and commands of an input manifest."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from voxmake.audio.segment import AudioSegment
from voxmake.corpora.formats.row import RowError, quote_value
from voxmake.utils.directory_tree import list_visible_files

URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,20}://")
WINDOWS_DRIVE_PATTERN = re.compile(r"[A-Za-z]:/")
GLOB_PATTERN = re.compile(r"[*?[]")
# What separates a file name from the rest of a shell word, as in `--input=a.wav`, `<a.wav` or `a.wav|sox`.
WORD_PART_SEPARATOR_PATTERN = re.compile(r"[\s=<|;&()]+")
MAX_PATH_LENGTH = 4096
# This many of a manifest's first paths are looked up to find its `AudioRoot`.
PATH_SAMPLE_SIZE = 100


class AudioRoot(NamedTuple):
    """Locates the relative paths of a manifest that another toolkit wrote."""

    directory: Path
    # The name, with its slash, that the paths give `directory` if it has since been renamed.
    former_name: str = ""

    def resolve_path(self, name: str) -> Path:
        return resolve_audio_path(self.directory, name.removeprefix(self.former_name))

    def list_referenced_paths(self) -> list[Path]:
        return [self.directory, Path(self.former_name)] if self.former_name else [self.directory]


def resolve_audio_path(base_directory: Path, name: str) -> Path:
    """Return the path that `name` refers to. Raises `RowError` unless it is a valid local path."""
    if not name:
        raise RowError("the row names no audio", "Give the recording's path, or remove the row.")
    if URL_PATTERN.match(name):
        raise create_url_error(name)
    if len(name) > MAX_PATH_LENGTH or "\0" in name:
        raise RowError(f"{quote_value(name)} is no path", "Give the recording's path.")
    # Windows puts quotes around a copied path.
    path = (name[1:-1] if name[0] == name[-1] == '"' else name).replace("\\", "/")
    if WINDOWS_DRIVE_PATTERN.match(path) and os.name != "nt":
        raise RowError(
            f"{quote_value(name)} is on a Windows drive", "Give the path relative to the table's directory."
        )
    if path.startswith("~/"):
        return Path.home() / path[2:].lstrip("/")
    if not path.isascii():
        # macOS stores file names with decomposed accents, while keyboards produce composed ones.
        forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
        path = next((form for form in forms if is_readable(base_directory / form)), path)
    return base_directory / path


def create_url_error(url: str) -> RowError:
    return RowError(
        f"{quote_value(url)} is a URL, which voxmake never fetches", "Download it, and give its path."
    )


def validate_command(command: str, allow_commands: bool) -> str:
    """Return `command` if it may run. Raises `RowError` otherwise."""
    if not allow_commands:
        raise RowError(
            f"the audio is a command ({quote_value(command)}), which voxmake does not run unasked",
            "List a file instead, or if you trust the command, set corpus.allow_commands: true in a recipe.",
        )
    if not command or "\0" in command:
        raise RowError(f"{quote_value(command)} is no command", "Correct it.")
    return command


def split_command(command: str) -> list[str]:
    """Return the command's words and their parts, some of which name the files that it reads.

    `~` and environment variables are expanded, as the shell will expand them.
    """
    try:
        words = shlex.split(command[:MAX_PATH_LENGTH])
    except ValueError:
        words = command[:MAX_PATH_LENGTH].split()
    return [
        os.path.expanduser(os.path.expandvars(part))  # noqa: PTH111
        for word in words
        for part in dict.fromkeys([word, *WORD_PART_SEPARATOR_PATTERN.split(word)])
        if part
    ]


def list_source_files(segment: AudioSegment) -> list[Path]:
    """Return the files that the segment's audio is read from. For a command, those are the ones it names."""
    files: list[Path] = []
    for part in segment.split_channels():
        if part.command:
            files += filter(is_readable, (part.path / word for word in split_command(part.command)))
        else:
            files.append(part.path)
    return files


def find_audio_root(manifest_directory: Path, names: Iterable[str]) -> AudioRoot:
    """Return the root under which most of the relative paths in `names` exist.

    A toolkit's paths are relative to where its recipe ran. The candidates are the working directory,
    `manifest_directory`, and its ancestors both after and before symbolic links are followed.
    """
    paths = {name.replace("\\", "/") for name in names}
    absolute_directory = manifest_directory.absolute()
    own_directories = (absolute_directory, *manifest_directory.resolve().parents, *absolute_directory.parents)
    directories = list(dict.fromkeys((Path.cwd(), *own_directories)))
    # If a first component exists nowhere, it may be the former name of one of the manifest's directories.
    # The rest must include a directory, because a bare file name could match an unrelated file.
    former_names = sorted({f"{path.partition('/')[0]}/" for path in paths if path.count("/") > 1})
    renamed_roots = (
        AudioRoot(directory, name)
        for name in former_names
        if not any(os.path.isdir(directory / name) for directory in directories)  # noqa: PTH112
        for directory in own_directories
    )
    for roots in (map(AudioRoot, directories), renamed_roots):
        counts = {
            root: sum(is_readable(root.directory / path.removeprefix(root.former_name)) for path in paths)
            for root in roots
        }
        if any(counts.values()):
            return max(counts, key=counts.__getitem__)
    return AudioRoot(absolute_directory)


def get_manifest_directory(path: Path) -> Path:
    """Return the directory that stored locations are relative to: the parent, unless it is part of a glob."""
    return next((parent for parent in path.parents if not is_glob(parent)), path.parent)


def list_corpus_files(directory: Path) -> list[Path]:
    """Return the visible files at any depth of `directory`, except the pipeline's own output."""
    return list_visible_files(directory, [Path("results")] if directory.resolve() == Path.cwd() else [])


def is_glob(path: Path) -> bool:
    return bool(GLOB_PATTERN.search(str(path))) and not os.path.lexists(path)


def is_readable(path: Path | str) -> bool:
    """Return False for a name that the OS rejects, and for a device or a pipe, whose reads may never end."""
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113
