"""Parses times in the notations of programs, people and spreadsheets."""

import math
import re
import unicodedata

from voxmake.corpora.formats.row import RowError, quote_value

MAX_TIME_S = 100 * 3600
MAX_TIME_LENGTH = 40
CLOCK_PATTERN = re.compile(r"(?:(?P<hours>\d{1,3}):)?(?P<minutes>\d{1,4}):(?P<seconds>[0-5]?\d(?:[.,]\d+)?)")
UNIT_PATTERN = re.compile(r"(?P<number>.*\d)\s?(?P<unit>ms|s|secs?|seconds?)", re.IGNORECASE)
# A number with thousands separators, and optionally decimals after a different mark.
GROUPED_NUMBER_PATTERN = re.compile(
    r"(?P<integer>[1-9]\d{0,2}(?:(?P<separator>[,.'’\s])\d{3})(?:(?P=separator)\d{3})*)"
    r"(?:(?!(?P=separator))[.,](?P<decimals>\d+))?"
)
# The comma may be a decimal mark or a thousands separator.
AMBIGUOUS_COMMA_PATTERN = re.compile(r"[1-9]\d{0,2},\d{3}")
# SMPTE's hh:mm:ss:ff, as ELAN exports it.
TIMECODE_PATTERN = re.compile(r"(\d{1,3}):([0-5]\d):([0-5]\d)[:;](\d\d)")
NTSC_FRAME_S = 1 / 29.97
# The duration of a frame, by the normalized name of a video standard.
FRAME_DURATIONS_S = {"pal50fps": 1 / 50, "pal50": 1 / 50, "ntsc": NTSC_FRAME_S, "pal": 1 / 25}
MISSING_VALUES = frozenset({"", "-", "–", "—", "na", "n/a", "nan", "null", "none"})


def parse_time_range(
    start: str,
    end: str,
    duration: str = "",
    units: tuple[float, ...] = (1, 1, 1),
    has_decimal_comma: bool = False,
) -> tuple[float, float | None]:
    """Return the start and end in seconds. An end of None, written as -1 in Kaldi, is the recording's end.

    `units` has the unit of each of the three cells, in seconds. With `has_decimal_comma`, 1,234 is 1.234.
    """
    if not (start or end or duration):
        return 0.0, None
    start_s = _parse_seconds(start, units[0], has_decimal_comma) or 0.0
    end_s = _parse_seconds(end, units[1], has_decimal_comma)
    if end_s is None:
        duration_s = _parse_seconds(duration, units[2], has_decimal_comma)
        if duration_s is not None:
            end_s = round(start_s + duration_s, 7)
    elif end_s == -units[1]:
        end_s = None
    # An empty start is the recording's start, but one that is marked as missing is unknown.
    is_start_unknown = start and start.lower() in MISSING_VALUES and end_s is not None
    is_ordered = 0 <= start_s < MAX_TIME_S and (end_s is None or start_s < end_s < MAX_TIME_S)
    if is_start_unknown or not is_ordered:
        extent = f"to {quote_value(end)}" if end or not duration else f"for {quote_value(duration)}"
        raise RowError(
            f"{quote_value(start)} {extent} is no stretch of time",
            "Give a start and a later end, in seconds or as h:mm:ss.",
        )
    return start_s, end_s


def _parse_seconds(cell: str, unit: float, has_decimal_comma: bool) -> float | None:
    """Return None for a missing value, and NaN for an invalid one."""
    if cell.lower() in MISSING_VALUES:
        return None
    try:
        return round(float(cell) * unit, 7)
    except ValueError:
        if len(cell) > MAX_TIME_LENGTH:
            return math.nan
        return _parse_formatted_time(unicodedata.normalize("NFKC", cell), unit, has_decimal_comma)


def _count_frames(timecode: re.Match[str], frame_duration_s: float) -> int:
    hours, minutes, seconds, frames = map(int, timecode.groups())
    minutes += 60 * hours
    frames += (60 * minutes + seconds) * round(1 / frame_duration_s)
    # NTSC's drop-frame timecode skips two frame numbers in each minute but every tenth.
    return frames - 2 * (minutes - minutes // 10) if frame_duration_s == NTSC_FRAME_S else frames


def _parse_formatted_time(cell: str, unit: float, has_decimal_comma: bool) -> float:
    if unit in FRAME_DURATIONS_S.values() and (timecode := TIMECODE_PATTERN.fullmatch(cell)):
        return round(_count_frames(timecode, unit) * unit, 7)
    if clock := CLOCK_PATTERN.fullmatch(cell):
        seconds = float(clock["seconds"].replace(",", "."))
        return round(3600 * int(clock["hours"] or 0) + 60 * int(clock["minutes"]) + seconds, 7)
    if match := UNIT_PATTERN.fullmatch(cell):
        cell = match["number"]
        unit = 0.001 if match["unit"].lower() == "ms" else 1
    grouped = GROUPED_NUMBER_PATTERN.fullmatch(cell)
    if AMBIGUOUS_COMMA_PATTERN.fullmatch(cell):
        if not has_decimal_comma:
            readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
            raise RowError(f"the time {cell} may mean {readings}", "Write the intended one.")
    elif grouped and (grouped["separator"] != "." or grouped["decimals"]):
        cell = f"{grouped['integer'].replace(grouped['separator'], '')}.{grouped['decimals'] or 0}"
    try:
        return round(float(cell.replace(",", ".")) * unit, 7)
    except ValueError:
        return math.nan
