"""Lists the files below a user's directory, including those in linked subdirectories."""

import os
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from voxmake.utils.errors import UnreadableFileError
from voxmake.utils.file_monitor import MISSING_FILE_ERRNOS

# Only root can read this directory, which is at the top of an ext4 volume.
RECOVERY_DIRECTORY = "lost+found"


def list_visible_files(directory: Path, excluded_directories: Iterable[Path] = ()) -> list[Path]:
    """Return the sorted files at any depth of `directory`, except hidden ones and those below them.

    A directory that several paths lead to is listed once, under a path with the fewest symbolic links.
    A link to an ancestor of `directory` is not followed. An unreadable directory raises UserError.
    """
    visited = {*directory.resolve().parents, *(path.resolve() for path in excluded_directories)}
    files: list[Path] = []
    roots = deque([directory])
    while roots:
        for parent_name, directory_names, file_names in os.walk(roots.popleft(), onerror=_raise_read_error):
            parent = Path(parent_name)
            if (resolved_parent := parent.resolve()) in visited:
                directory_names.clear()
                continue
            visited.add(resolved_parent)
            directory_names[:] = sorted(filter(_is_visible, directory_names))
            roots.extend(filter(Path.is_symlink, map(parent.joinpath, directory_names)))
            files += map(parent.joinpath, filter(_is_visible, file_names))
    return sorted(files)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != RECOVERY_DIRECTORY


def _raise_read_error(error: OSError) -> None:
    """`os.walk` would omit the directory's files."""
    if error.errno not in MISSING_FILE_ERRNOS:
        raise UnreadableFileError(error.filename, error)
