"""A file of a corpus. Planning imports this module, so it is separate from `archive`, which needs PyArrow."""

from pathlib import Path
from typing import NamedTuple


class ArchiveMember(NamedTuple):
    """A member of a tar file, or the same file after unpacking."""

    name: str  # its path for messages, without the corpus's location
    container: Path  # the tar file, or the unpacked file itself
    byte_range: tuple[int, int] | None = None  # its offset and size; None for all of `container`

    def read(self) -> bytes:
        offset, size = self.byte_range or (0, -1)
        with self.container.open("rb") as file:
            file.seek(offset)
            return file.read(size)
