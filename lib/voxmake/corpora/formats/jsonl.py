"""Parses files of JSON objects: JSON Lines, or a single array."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from voxmake.corpora.formats.columns import TIME_ROLES, normalize_column_name
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import PATH_SAMPLE_SIZE, is_readable
from voxmake.corpora.formats.row import InputRow, RowError, quote_value
from voxmake.corpora.formats.table import TableParser
from voxmake.corpora.formats.times import MAX_TIME_S
from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_file_lines

JsonObject = dict[str, Any]

# An array is loaded into memory at once. The limit is in characters.
MAX_ARRAY_LENGTH = 64_000_000
MAX_KEYS = 1000
# Not strict, because hand-written strings contain literal tabs.
_decode_json = json.JSONDecoder(strict=False).decode


def iter_json_objects(path: Path) -> Iterator[tuple[int, JsonObject | RowError]]:
    """Yield each object with its line number, or in an array with its position counted from 1."""
    lines = iter_file_lines(path)
    first_line = next(lines, None)
    if not first_line:
        return
    lines = chain([first_line], lines)
    if first_line[1].lstrip().startswith("["):
        for position, item in enumerate(_parse_array(path, lines), start=1):
            yield position, item if isinstance(item, dict) else _create_non_object_error(type(item).__name__)
        return
    for line_number, line in lines:
        try:
            record = _decode_json(line)
        except (ValueError, RecursionError):
            record = None
        yield line_number, record if isinstance(record, dict) else _create_non_object_error(line)


def find_nemo_audio_directory(path: Path) -> Path | None:
    """NeMo also accepts paths that are relative to the working directory. Return it if `path` has such."""
    records = (record for _, record in islice(iter_json_objects(path), PATH_SAMPLE_SIZE))
    names = [
        name
        for record in records
        if isinstance(record, dict) and isinstance(name := record.get("audio_filepath"), str)
    ]
    if any(is_readable(path.parent / name) for name in names):
        return None
    return Path.cwd() if any(map(is_readable, names)) else None


def read_json_rows(
    path: Path, options: ManifestOptions, audio_directory: Path | None = None
) -> Iterator[InputRow]:
    """Parse a JSON table, such as a NeMo manifest. The objects may have different keys."""
    merged: JsonObject = {}
    for _, record in iter_json_objects(path):
        if isinstance(record, dict) and len(merged) < MAX_KEYS:
            merged.update(record)
    if not merged:
        raise UserError(f"{path} contains no JSON object. Put one on each line, with `audio` and `text`.")
    header = list(merged)
    parser = TableParser(path, header, options, audio_directory=audio_directory)
    text_index = parser.columns.roles.get("text")
    # NeMo falls back on this key for each object that has no text.
    has_fallback = "text" not in dict(options.columns)
    fallback_keys = [key for key in header if has_fallback and normalize_column_name(key) == "normalizedtext"]
    # NeMo reads `duration` seconds of a file even without an offset.
    has_nominal_durations = "audio_filepath" in header and {
        *parser.columns.roles,
        *dict(options.columns),
    }.isdisjoint(TIME_ROLES)
    for line_number, record in iter_json_objects(path):
        if isinstance(record, RowError):
            yield InputRow("", f"{path}:{line_number}", None, error=record)
        elif record:
            cells = [record.get(key) for key in header]
            if fallback_keys and text_index is not None and cells[text_index] is None:
                cells[text_index] = record.get(fallback_keys[0])
            row, duration = parser.parse_row(line_number, cells), record.get("duration")
            if has_nominal_durations and isinstance(duration, int | float) and 0 < duration < MAX_TIME_S:
                row = row._replace(nominal_duration_s=float(duration))
            yield row


def _parse_array(path: Path, lines: Iterator[tuple[int, str]]) -> list[Any]:
    parts, total_length, previous_line_number = [], 0, 1
    for line_number, line in lines:
        # Restore the blank lines, so that a syntax error reports the correct line number.
        parts.append("\n" * (line_number - previous_line_number) + line)
        total_length += len(parts[-1])
        previous_line_number = line_number
        if total_length > MAX_ARRAY_LENGTH:
            raise UserError(
                f"{path} is one array of over {MAX_ARRAY_LENGTH:,} characters. Save it as JSON Lines."
            )
    try:
        return _decode_json("".join(parts))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not JSON ({error}). Correct it, or put one object on each line."
        ) from None


def _create_non_object_error(value: str) -> RowError:
    return RowError(f"{quote_value(value)} is not a JSON object", "Put one complete object on each line.")
