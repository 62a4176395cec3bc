"""Finds the channel count of an MP4 or M4A file, whose boxes ISO 14496-12 defines."""

import re
from collections.abc import Iterator

from voxmake.audio.file_range import FileRange

BOX_HEADER_BYTES = 8
MAX_BOXES = 64
MAX_TRACK_HEAD_BYTES = 4096
# In an `esds` box: the descriptor of MPEG-4 audio, and within it the start of the AudioSpecificConfig.
AUDIO_CONFIG_PATTERN = re.compile(rb"esds.{8,20}\x04\x80{0,3}.\x40.{12}\x05\x80{0,3}[^\x80](..)", re.DOTALL)
AAC_LC_OBJECT_TYPE = 2
EXPLICIT_SAMPLE_RATE_INDEX = 15


def read_channel_count(file: FileRange) -> int:
    """Return 0 unless the file's only track is mono or stereo AAC-LC."""
    for box_type, movie in _iter_boxes(file):
        if box_type == b"moov":
            tracks = [box for child_type, box in _iter_boxes(movie) if child_type == b"trak"]
            return _parse_channel_count(tracks[0].read(0, MAX_TRACK_HEAD_BYTES)) if len(tracks) == 1 else 0
    return 0


def _iter_boxes(parent: FileRange) -> Iterator[tuple[bytes, FileRange]]:
    """Yield the type and the content of each box, up to one whose size is not a valid 32-bit number."""
    position = 0
    for _ in range(MAX_BOXES):
        header = parent.read(position, BOX_HEADER_BYTES)
        size = int.from_bytes(header[:4], "big")
        if not BOX_HEADER_BYTES <= size <= parent.size - position:
            return
        yield (
            header[4:],
            FileRange(parent.path, parent.offset + position + BOX_HEADER_BYTES, size - BOX_HEADER_BYTES),
        )
        position += size


def _parse_channel_count(track: bytes) -> int:
    """The configuration starts with 5 bits of object type, 4 of sample rate index and 4 of channel layout."""
    match = AUDIO_CONFIG_PATTERN.search(track)
    config = int.from_bytes(match[1], "big") if match else 0
    object_type, sample_rate_index, layout = config >> 11, config >> 7 & 15, config >> 3 & 15
    is_plain = object_type == AAC_LC_OBJECT_TYPE and sample_rate_index != EXPLICIT_SAMPLE_RATE_INDEX
    return layout if is_plain and layout <= 2 else 0
