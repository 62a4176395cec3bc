"""Reads the length and the channel count that an audio file's header states. FFmpeg does not verify them."""

import re
from typing import Literal, NamedTuple

from voxmake.audio import mp3, mp4, ogg
from voxmake.audio.file_range import FileRange

HEAD_BYTES = 4096
# A program that writes to a pipe cannot know the size, and puts at least this value in the header.
MIN_PLACEHOLDER_WAV_SIZE = 0x7FFF0000
MIN_PLACEHOLDER_WAV64_SIZE = 1 << 60
MIN_PLACEHOLDER_AIFF_SIZE = 0x7E000000
CAF_HEADER_BYTES, CAF_CHUNK_HEADER_BYTES = 8, 12
MAX_CAF_CHUNKS = 32


class FileHeader(NamedTuple):
    """A field is 0 if the header does not state it."""

    format_name: Literal["wav", "mp3", "ogg", "other"] = "other"
    channel_count: int = 0  # stated only for a file with one track
    min_size: int = 0  # in bytes
    min_duration_s: float = 0.0
    max_duration_s: float = 0.0
    expects_end_of_stream: bool = False  # whether a complete Ogg file would have an end-of-stream mark


def read_header(file: FileRange) -> FileHeader:
    try:
        head = file.read(0, HEAD_BYTES)
    except PermissionError:
        return FileHeader()  # FFmpeg reports it.
    if head.startswith(b"ID3"):
        head = file.read(mp3.parse_tag_size(head), HEAD_BYTES).lstrip(b"\0")
    match head[:4]:
        case b"RIFF":
            min_size = _parse_size(head[4:8], "little", MIN_PLACEHOLDER_WAV_SIZE)
            return FileHeader("wav", _parse_wav_channel_count(head), min_size)
        case b"RF64" | b"BW64":
            return FileHeader(min_size=_parse_size(head[20:28], "little", MIN_PLACEHOLDER_WAV64_SIZE))
        case b"riff":  # Wave64
            return FileHeader(min_size=_parse_size(head[16:24], "little", MIN_PLACEHOLDER_WAV64_SIZE))
        case b"FORM":  # AIFF
            return FileHeader(min_size=_parse_size(head[4:8], "big", MIN_PLACEHOLDER_AIFF_SIZE))
        case b".snd":  # Sun AU
            return FileHeader(min_size=_parse_size(head[8:12], "big", MIN_PLACEHOLDER_WAV_SIZE))
        case b"caff":
            return FileHeader(min_size=_read_caf_size(file))
        case b"NIST":
            return _parse_sphere_header(head)
        case b"fLaC":
            return _parse_flac_header(head)
        case b"OggS":
            return FileHeader(
                "ogg",
                ogg.parse_channel_count(head) or 0,
                expects_end_of_stream=ogg.expects_end_of_stream(head),
            )
    if head[4:8] == b"ftyp":
        return FileHeader(channel_count=mp4.read_channel_count(file))
    return _parse_mp3_header(head)


def _parse_size(field: bytes, byte_order: Literal["little", "big"], min_placeholder: int) -> int:
    size = int.from_bytes(field, byte_order)
    return size if size < min_placeholder else 0


def _read_caf_size(file: FileRange) -> int:
    """Return the end of the audio chunk. A chunk starts with a 4-byte type and an 8-byte size, or -1."""
    position = CAF_HEADER_BYTES
    for _ in range(MAX_CAF_CHUNKS):
        chunk_header = file.read(min(position, file.size), CAF_CHUNK_HEADER_BYTES)
        position += len(chunk_header) + _parse_size(chunk_header[4:], "big", MIN_PLACEHOLDER_WAV64_SIZE)
        if chunk_header.startswith(b"data"):
            return position
    return 0


def _parse_wav_channel_count(head: bytes) -> int:
    position = 12 if head[8:12] == b"WAVE" else len(head)
    while position < len(head):
        if head.startswith(b"fmt ", position):
            return int.from_bytes(head[position + 10 : position + 12], "little")
        size = int.from_bytes(head[position + 4 : position + 8], "little")
        position += 8 + size + size % 2
    return 0


def _parse_sphere_header(head: bytes) -> FileHeader:
    fields = {name: int(value) for name, value in re.findall(rb"\n(\w+) -i (\d{1,18})", head[:1024])}
    sample_rate = fields.get(b"sample_rate")
    duration_s = fields.get(b"sample_count", 0) / sample_rate if sample_rate else 0.0
    return FileHeader(channel_count=fields.get(b"channel_count", 0), min_duration_s=duration_s)


def _parse_flac_header(head: bytes) -> FileHeader:
    """STREAMINFO packs 20 bits of sample rate, 3 of channel count, 5 of bit depth and 36 of sample count."""
    fields = int.from_bytes(head[18:26], "big")
    sample_rate, num_samples = fields >> 44, fields % (1 << 36)
    duration_s = num_samples / sample_rate if sample_rate else 0.0
    return FileHeader(channel_count=(fields >> 41 & 7) + 1, min_duration_s=duration_s)


def _parse_mp3_header(head: bytes) -> FileHeader:
    frame = mp3.parse_frame_header(head)
    if not frame:
        return FileHeader()
    frame_count = mp3.parse_frame_count(head[: frame.size])
    if not frame_count:
        # Nothing shows whether this is one file or several with different formats.
        return FileHeader("mp3")
    num_samples = frame_count * frame.num_samples
    return FileHeader(
        "mp3",
        frame.channel_count,
        min_duration_s=(num_samples - mp3.MAX_PADDING_SAMPLES) / frame.sample_rate,
        max_duration_s=(num_samples + mp3.MAX_PADDING_SAMPLES) / frame.sample_rate,
    )
