"""Follows the frames of an MPEG audio file, as ISO 11172-3 and 13818-3 define their headers."""

from typing import BinaryIO, NamedTuple

HEADER_BYTES = 4
# In kb/s, by whether the version is MPEG-1 and by the layer, for the bit rate indices from 1 to 14.
_MPEG2_BIT_RATES = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
BIT_RATES = {
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 2): _MPEG2_BIT_RATES,
    (False, 3): _MPEG2_BIT_RATES,
}
MPEG1_SAMPLE_RATES = (44100, 48000, 32000)
# What each value of the version field divides those by: MPEG-1, MPEG-2 and MPEG-2.5.
SAMPLE_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}
# Other data is unlikely to have this many consecutive valid headers.
MIN_SYNC_FRAMES = 4
ID3V1_BYTES, ID3V2_HEADER_BYTES, APE_HEADER_BYTES = 128, 10, 32
# The frames include up to this much of the encoder's delay and padding, which FFmpeg does not output.
MAX_PADDING_SAMPLES = 3500
# The encoder's tag follows the first frame's side information, and so starts within this many bytes.
MAX_ENCODER_TAG_END = 42


class FrameHeader(NamedTuple):
    size: int  # of the frame, in bytes
    sample_rate: int
    num_samples: int
    channel_count: int


def parse_frame_count(first_frame: bytes) -> int:
    """Return the file's frame count from a Xing, Info or VBRI tag, or 0."""
    for signature, offset in ((b"Xing", 8), (b"Info", 8), (b"VBRI", 14)):
        start = first_frame.find(signature, 0, MAX_ENCODER_TAG_END)
        field = first_frame[start + offset : start + offset + 4]
        # A flag of the first two tags says whether they have the field.
        if start >= 0 and len(field) == 4 and (signature == b"VBRI" or first_frame[start + 7] & 1):
            return int.from_bytes(field, "big")
    return 0


def ends_within_frame(tail: bytes) -> bool:
    """Whether the last frame in `tail`, the last bytes of a file, is incomplete."""
    start = tail.find(0xFF)
    while start >= 0:
        position, frame_count = start, 0
        while frame := parse_frame_header(tail[position : position + HEADER_BYTES]):
            position += frame.size
            frame_count += 1
        if frame_count < MIN_SYNC_FRAMES:
            position = start + 1
        elif position > len(tail) - HEADER_BYTES:
            return position > len(tail) or tail[position:].startswith(b"\xff")
        start = tail.find(0xFF, position)
    return False


def has_only_frames_and_inner_tags(file: BinaryIO, start: int, end: int) -> bool:
    """Whether the bytes are whole frames and tags, with a tag after a frame, as in files joined with `cat`.

    FFmpeg reports such a tag as a corrupt frame, although no audio is missing.
    """
    position, has_frame, has_inner_tag = start, False, False
    while position < end:
        file.seek(position)
        header = file.read(APE_HEADER_BYTES)
        if frame := parse_frame_header(header):
            size, has_frame = frame.size, True
        elif size := parse_tag_size(header):
            has_inner_tag |= has_frame
        elif header.startswith(b"\0") and not has_frame:
            size = 1  # Some taggers write padding outside the tag.
        else:
            return False
        position += size
    return has_inner_tag and position == end


def parse_frame_header(header: bytes) -> FrameHeader | None:
    """Return None unless `header` starts a frame of layer 2 or 3."""
    if len(header) < HEADER_BYTES or header[0] != 0xFF or header[1] < 0xE0:
        return None
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bit_rate_index, sample_rate_index, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version == 1 or layer not in (2, 3) or not 0 < bit_rate_index < 15 or sample_rate_index == 3:
        return None
    bit_rate = 1000 * BIT_RATES[version == 3, layer][bit_rate_index - 1]
    sample_rate = MPEG1_SAMPLE_RATES[sample_rate_index] // SAMPLE_RATE_DIVISORS[version]
    num_samples = 576 if layer == 3 and version != 3 else 1152
    size = num_samples // 8 * bit_rate // sample_rate + padding
    return FrameHeader(size, sample_rate, num_samples, channel_count=1 if header[3] >> 6 == 3 else 2)


def parse_tag_size(header: bytes) -> int:
    """Return 0 unless `header` starts a tag."""
    if header.startswith(b"TAG"):
        return ID3V1_BYTES
    if header.startswith(b"ID3") and len(header) >= ID3V2_HEADER_BYTES:
        has_footer = bool(header[5] & 0x10)
        body_size = sum((byte & 0x7F) << 7 * (3 - index) for index, byte in enumerate(header[6:10]))
        return body_size + ID3V2_HEADER_BYTES * (1 + has_footer)
    if header.startswith(b"APETAGEX"):
        return APE_HEADER_BYTES + int.from_bytes(header[12:16], "little")
    return 0
