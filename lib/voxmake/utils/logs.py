"""Logging to the terminal and to a stage's log files, and progress bars."""

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("voxmake")


class TqdmHandler(logging.Handler):
    """Writes to standard error without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Imported here, because most jobs log nothing.

        level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        tqdm.write(level + self.format(record), file=sys.stderr)


def start_logging() -> None:
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.handlers = [TqdmHandler(logging.INFO)]


def add_log_file(path: Path) -> None:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)


def get_log_files() -> list[str]:
    return [handler.baseFilename for handler in log.handlers if isinstance(handler, logging.FileHandler)]


def show_progress(items: Iterable[T], label: str, total: int, unit: str = "utt") -> Iterable[T]:
    """Wrap `items` in a progress bar that appears after two seconds, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, label, total, unit=unit, leave=False, delay=2)
