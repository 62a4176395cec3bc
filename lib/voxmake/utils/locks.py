"""File locks between jobs. The operating system releases a lock when its holder exits."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

# Long enough for a short job to finish after its Snakemake process has exited.
LOCK_TIMEOUT_S = 600.0
POLL_INTERVAL_S = 1.0


@contextmanager
def hold_lock(path: Path, activity: str) -> Iterator[None]:
    """Hold a lock, waiting up to LOCK_TIMEOUT_S for it. `activity` completes "Another job is ..."."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout:
        log.info("Another job is %s. Waiting for it.", activity)
        try:
            acquired_lock = lock.acquire(LOCK_TIMEOUT_S)
        except Timeout:
            raise UserError(
                f"Another job is still {activity}. Wait for it or stop it, then run again."
            ) from None
    with acquired_lock:
        yield


@contextmanager
def hold_first_free_lock(paths: Sequence[Path]) -> Iterator[int]:
    """Wait until any of these locks is free, hold it, and yield its index."""
    while True:
        for index, path in enumerate(paths):
            try:
                acquired_lock = FileLock(path).acquire(blocking=False)
            except Timeout:
                continue
            with acquired_lock:
                yield index
            return
        time.sleep(POLL_INTERVAL_S)


def get_lock_path(output_path: Path) -> Path:
    return output_path.parent / ".locks" / output_path.name


def is_lock_held(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True
    except PermissionError:  # The directory may belong to another user.
        return False
