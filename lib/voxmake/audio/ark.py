"""Locates audio in a Kaldi archive: a series of keys, each followed by a space and a payload."""

import os
from pathlib import Path

from voxmake.audio.ffmpeg import AudioDecodeError


def find_ark_byte_range(path: Path, offset: int) -> tuple[int, int]:
    """Return the offset and size of the audio file in the payload at `offset`. Only its header is parsed."""
    with path.open("rb") as file:
        archive_size = os.fstat(file.fileno()).st_size
        file.seek(min(offset, archive_size))
        header = file.read(16)
    if header.startswith(b"AUDIO") and len(header) > 5:
        # The sixth byte is the length of the size field that follows it.
        field_length = header[5]
        start, size = offset + 6 + field_length, int.from_bytes(header[6 : 6 + field_length], "little")
    elif header.startswith(b"RIFF"):
        start, size = offset, 8 + int.from_bytes(header[4:8], "little")
    elif header.startswith(b"PKL"):
        raise AudioDecodeError(f"offset {offset} contains a pickle, and loading one could execute code")
    else:
        raise AudioDecodeError(f"offset {offset} has no audio header with a size; it reads {header[:5]!r}")
    if not 0 < size <= archive_size - start:
        raise AudioDecodeError(f"the archive ends within the audio at offset {offset}")
    return start, size
