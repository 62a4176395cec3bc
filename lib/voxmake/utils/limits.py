"""Size limits, far above those of valid input, that stop a bad file from exhausting memory or disk."""

from pathlib import Path

from voxmake.utils.errors import UserError

# A Lhotse cut holds all the supervisions of a long recording on one line.
MAX_LINE_LENGTH = 16_000_000
# An hour of speech has about 60,000 characters.
MAX_CELL_LENGTH = 1_000_000
# Audio compresses about twofold, and tables up to thirtyfold.
MAX_COMPRESSION_RATIO = 200
ALWAYS_ALLOWED_BYTES = 64_000_000
EXPANSION_ERROR = f"it unpacks to more than {MAX_COMPRESSION_RATIO} times its size"


def get_max_unpacked_bytes(packed_bytes: int) -> int:
    return max(ALWAYS_ALLOWED_BYTES, MAX_COMPRESSION_RATIO * packed_bytes)


def check_expansion(path: Path, packed_bytes: int, unpacked_bytes: int) -> None:
    """Raise UserError if the compression ratio suggests a decompression bomb."""
    if unpacked_bytes > get_max_unpacked_bytes(packed_bytes):
        raise UserError(
            f"{path} is refused: {EXPANSION_ERROR}. If you trust it, save it uncompressed, as text."
        )
