"""Detects from file metadata that a file has changed, even if the change was undone."""

import errno
import os
import stat
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from voxmake.utils.errors import UnreadableFileError, UserError, make_printable

# Any other error, such as EIO or EACCES, does not show whether the file exists.
MISSING_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
# Two writes within this interval can get the same timestamp.
TIMESTAMP_RESOLUTION_S = 0.02
# The same for a file system whose timestamps are whole seconds, such as Lustre or FAT.
COARSE_TIMESTAMP_RESOLUTION_S = 2.0


class SourceChangedError(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{make_printable(cause)}. Nothing was stored. Run the same command again once the data is final."
        )


class FileVersion(NamedTuple):
    """A write, a rename or a change of permissions sets `ctime_ns`, and no program can restore it."""

    ctime_ns: int
    mtime_ns: int
    size: int
    mode: int


class FileMonitor:
    """Records the state of `paths` when it is created.

    A directory in `paths` changes with its list of entries. The directories above a path change only if they
    are renamed or replaced.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._versions: dict[Path, FileVersion | None] = {}
        for path in paths:
            self._add_path(path)
        parents = {path.parent.absolute() for path in self._versions}
        parents |= {Path(os.path.realpath(parent)) for parent in parents}
        ancestors = {directory for parent in parents for directory in (parent, *parent.parents)}
        ancestors -= {Path.cwd(), *Path.cwd().parents}
        self._ancestor_versions = {directory: read_version(directory) for directory in sorted(ancestors)}
        versions = (*self._versions.values(), *self._ancestor_versions.values())
        wait_for_next_timestamp(version.ctime_ns for version in versions if version)

    def check_unchanged(self) -> None:
        """Raise `SourceChangedError` if a path has changed since the monitor was created."""
        for path, version in self._versions.items():
            if read_version(path) != version:
                raise SourceChangedError(f"{path} changed while it was being read")
        for directory, version in self._ancestor_versions.items():
            current = read_version(directory)
            if current != version and not _has_only_new_entries(current):
                raise SourceChangedError(f"{directory} was moved or replaced while it was being read")

    def describe_latest_change(self) -> str:
        """Name the path that changed last, and the first one that is missing."""
        change_times = {path: version.ctime_ns for path, version in self._versions.items() if version}
        missing_paths = [path for path, version in self._versions.items() if not version]
        clauses = []
        if change_times:
            clauses.append(f"the latest change is to {max(change_times, key=change_times.__getitem__)}")
        if missing_paths:
            clauses.append(f"missing files: {len(missing_paths)}, such as {missing_paths[0]}")
        return "; ".join(clauses)

    def _add_path(self, path: Path) -> None:
        if path in self._versions:
            return
        version = self._versions[path] = read_version(path)
        if not version:
            if directory := find_nearest_directory(path):
                self._add_path(directory)
        elif stat.S_ISLNK(version.mode):
            self._add_path(Path(os.path.realpath(path)))


def read_status(path: Path, follow_symlinks: bool = True) -> os.stat_result | None:
    """Return None if `path` does not exist. Unlike `os.path.exists`, raise an error if that is unknown."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116
    except OSError as error:
        if error.errno in MISSING_FILE_ERRNOS:
            return None
        raise UnreadableFileError(path, error) from None


def is_regular_file(path: Path) -> bool:
    """Unlike `os.path.isfile`, raise an error if the file system does not answer."""
    status = read_status(path)
    return status is not None and stat.S_ISREG(status.st_mode)


def read_version(path: Path) -> FileVersion | None:
    """Return None if `path` does not exist. A symbolic link is not followed."""
    status = read_status(path, follow_symlinks=False)
    if not status:
        return None
    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        return FileVersion(0, 0, 0, status.st_mode)  # A device or a pipe is never read.
    return FileVersion(status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_mode)


def find_nearest_directory(missing_path: Path) -> Path | None:
    """Return the directory whose entries change if `missing_path` is created.

    Returns None for a directory in which unrelated programs create files all the time.
    """
    directory = next(parent for parent in missing_path.absolute().parents if read_status(parent))
    is_shared = directory in (Path(tempfile.gettempdir()), Path.home(), *Path.cwd().parents)
    return None if is_shared else directory


def wait_for_next_timestamp(ctimes_ns: Iterable[int]) -> None:
    """Wait until a further write would get a later timestamp than any of `ctimes_ns`."""
    latest_ns = max(ctimes_ns, default=0)
    resolution_s = TIMESTAMP_RESOLUTION_S if latest_ns % 10**9 else COARSE_TIMESTAMP_RESOLUTION_S
    # A file server's clock may be ahead, which gives a negative age.
    age_s = max(0.0, time.time() - latest_ns / 1e9)
    time.sleep(max(0.0, resolution_s - age_s))


def _has_only_new_entries(version: FileVersion | None) -> bool:
    """Adding or removing an entry sets both of a directory's times, while a rename sets only its ctime."""
    return version is not None and stat.S_ISDIR(version.mode) and version.ctime_ns == version.mtime_ns
