"""Atomic writes, symbolic links, and format version checks for stored files."""

import json
import os
import shutil
import uuid
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from voxmake.utils.errors import UserError

# A spreadsheet evaluates a cell that starts with one of these as a formula.
FORMULA_PREFIXES = ("=", "+", "-", "@")
# A temporary file is named `.<final name>.<token>.draft`. Existing stores contain such names.
TEMP_SUFFIX = ".draft"


def get_temp_path(path: Path, token: str | None = None) -> Path:
    """Return a hidden temporary path beside `path`. `token` must contain no dot, and is random by default."""
    return path.with_name(f".{path.name}.{token or uuid.uuid4().hex[:8]}{TEMP_SUFFIX}")


def get_final_path(temp_path: Path) -> Path:
    """Invert `get_temp_path`."""
    name, _, _token = temp_path.name.removeprefix(".").removesuffix(TEMP_SUFFIX).rpartition(".")
    return temp_path.with_name(name)


def list_temp_files(directory: Path, name: str = "*") -> list[Path]:
    """List the temporary files and directories whose final name matches the glob pattern `name`."""
    return list(directory.glob(f".{name}.*{TEMP_SUFFIX}"))


def remove_temp_files(directory: Path, name: str = "*") -> None:
    """Delete the temporary files of a killed process. The caller must be the only writer of `name`."""
    for temp_path in list_temp_files(directory, name):
        _remove_path(temp_path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = get_temp_path(path)
    try:
        yield temp_path
        if temp_path.is_dir():
            _remove_path(path)
        else:
            # Without fsync, a power failure can persist the rename and lose the contents.
            with temp_path.open("r+b") as file:
                os.fsync(file.fileno())
        temp_path.replace(path)
    finally:
        _remove_path(temp_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8."""
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def remove_atomically(path: Path) -> None:
    """Rename `path` before deleting it, so that a partly deleted directory never appears complete."""
    _remove_path(path.rename(get_temp_path(path)))


def create_symlink(path: Path, target: Path) -> None:
    """Point `path` at `target` with a relative link, which stays valid if both are moved together."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = get_temp_path(path)
    temp_path.symlink_to(os.path.relpath(target.parent.resolve() / target.name, path.parent.resolve()))
    temp_path.replace(path)


def link_files(source: Path, destination: Path, exclude: Container[str] = ()) -> None:
    """Link each non-hidden file of `source` into `destination`, unless it exists there or is excluded."""
    for path in source.glob("[!.]*"):
        if path.name not in exclude and not (destination / path.name).exists():
            create_symlink(destination / path.name, path)


def check_format(path: Path, version: int, max_version: int) -> None:
    """Raise UserError if `path`, of format `version`, was written by a newer release."""
    if version > max_version:
        raise UserError(
            f"{path} has format version {version}, and this voxmake reads up to {max_version}. "
            "Upgrade voxmake."
        )


def read_versioned(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON object. Its version is checked first, because a newer format may have any structure."""
    content = json.loads(path.read_bytes())
    check_format(path, content.get("format", 1), max_version)
    return content


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
