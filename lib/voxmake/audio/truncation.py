"""Detects the truncated files that FFmpeg decodes without an error."""

from voxmake.audio import mp3, ogg
from voxmake.audio.file_range import FileRange
from voxmake.audio.headers import FileHeader

# Resampling can shorten the audio by a few samples.
DURATION_TOLERANCE_S = 0.01
MP3_TAIL_BYTES = 1 << 14


def describe_short_file(file: FileRange, header: FileHeader) -> str:
    """Return why the file's size shows that it is truncated, or an empty string."""
    return "is shorter than its header states" if file.size < header.min_size else ""


def describe_truncation(file: FileRange, header: FileHeader, decoded_s: float) -> str:
    """Return the evidence that the file is truncated, or an empty string."""
    if decoded_s < header.min_duration_s - DURATION_TOLERANCE_S:
        return f"has {decoded_s:.2f} s of the {header.min_duration_s:.2f} s that its header requires"
    if (page := _read_last_ogg_page(file, header)) and not page.is_complete:
        return "ends within an Ogg page"
    if header.expects_end_of_stream and lacks_end_of_stream(file, header):
        return "lacks the end-of-stream mark that its encoder writes"
    is_unverified_mp3 = header.format_name == "mp3" and decoded_s > header.max_duration_s
    if is_unverified_mp3 and mp3.ends_within_frame(file.read_tail(MP3_TAIL_BYTES)):
        return "ends within an MP3 frame"
    return describe_short_file(file, header)


def lacks_end_of_stream(file: FileRange, header: FileHeader) -> bool:
    """Some recorders never set the mark, so this proves truncation only if `header` expects it."""
    page = _read_last_ogg_page(file, header)
    return page is not None and page.is_complete and not page.flags & ogg.LAST_PAGE_FLAG


def _read_last_ogg_page(file: FileRange, header: FileHeader) -> ogg.OggPage | None:
    return (
        ogg.parse_last_page(file.read_tail(2 * ogg.MAX_PAGE_BYTES)) if header.format_name == "ogg" else None
    )
