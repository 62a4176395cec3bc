"""Reads the bytes of an audio file, which may be a member of an archive."""

from pathlib import Path
from typing import NamedTuple


class FileRange(NamedTuple):
    path: Path
    offset: int
    size: int

    def read(self, start: int, size: int) -> bytes:
        """Return up to `size` bytes. `start` is relative to `offset`."""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.offset + start)
            return file.read(max(0, min(size, self.size - start)))

    def read_tail(self, size: int) -> bytes:
        return self.read(max(0, self.size - size), size)
