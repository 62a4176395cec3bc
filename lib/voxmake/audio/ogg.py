"""Parses the pages of an Ogg file, as RFC 3533 defines them."""

from typing import NamedTuple

CAPTURE_PATTERN = b"OggS\0"
HEADER_BYTES = 27
MAX_PAGE_BYTES = 65_307
FIRST_PAGE_FLAG, LAST_PAGE_FLAG = 2, 4
# The offset of the channel count in each codec's first packet.
CHANNEL_COUNT_OFFSETS = {b"OpusHead": 9, b"\x01vorbis": 11}
# How FFmpeg, opus-tools and libsndfile name themselves in the comment header. They always mark the last page.
END_OF_STREAM_MUXERS = (b"Lavf", b"opus-tools", b"libsndfile")


class OggPage(NamedTuple):
    flags: int
    body: bytes
    is_complete: bool
    remainder: bytes  # the bytes after the page


def parse_channel_count(head: bytes) -> int | None:
    """Return None unless the file that starts with `head` has one stream, of Opus or Vorbis."""
    first_page = _parse_page(head)
    if not first_page.is_complete or _parse_page(first_page.remainder).flags & FIRST_PAGE_FLAG:
        return None
    for signature, offset in CHANNEL_COUNT_OFFSETS.items():
        if first_page.body.startswith(signature) and len(first_page.body) > offset:
            return first_page.body[offset]
    return None


def expects_end_of_stream(head: bytes) -> bool:
    """Whether the program that wrote the file which starts with `head` sets LAST_PAGE_FLAG."""
    comment_header = _parse_page(_parse_page(head).remainder).body
    return any(name in comment_header for name in END_OF_STREAM_MUXERS)


def parse_last_page(tail: bytes) -> OggPage | None:
    """Return the last page in `tail`. A complete page may precede other data, such as a tag."""
    start = tail.rfind(CAPTURE_PATTERN)
    if start < 0:
        return None
    page = _parse_page(tail[start:])
    return (
        _parse_page(page.remainder) if page.remainder and CAPTURE_PATTERN.startswith(page.remainder) else page
    )


def _parse_page(content: bytes) -> OggPage:
    if len(content) < HEADER_BYTES:
        return OggPage(0, b"", False, b"")
    # The header's last byte is the length of a table of segment sizes.
    body_start = HEADER_BYTES + content[HEADER_BYTES - 1]
    end = body_start + sum(content[HEADER_BYTES:body_start])
    return OggPage(content[5], content[body_start:end], end <= len(content), content[end:])
