"""Parses CSV and TSV files, including Common Voice's."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from voxmake.audio.extensions import MEDIA_SUFFIXES
from voxmake.corpora.formats.columns import HEADER_SEARCH_ROWS, create_missing_header_error, find_header
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import InputRow, RowError
from voxmake.corpora.formats.table import TableParser
from voxmake.utils.limits import MAX_LINE_LENGTH
from voxmake.utils.lines import iter_file_lines

DELIMITERS = ("\t", ",", ";", "|")
MAX_HEADER_LENGTH = 10_000
MAX_LINES_PER_ROW = 1000
# A quoted cell with doubled quotes inside was escaped by a program. No sentence is written that way.
ESCAPED_CELL_PATTERN = re.compile(r'"((?:[^"]*+"")++[^"]*+)"')

NumberedLine = tuple[int, str]


class _Header(NamedTuple):
    line_number: int
    line: str
    delimiter: str
    cells: list[str]


def read_delimited_rows(path: Path, options: ManifestOptions) -> Iterator[InputRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    header = find_header(
        ((candidate, candidate.cells) for candidate in _iter_header_candidates(path)), options
    )
    if not header:
        raise create_missing_header_error(path, options)
    delimiter, column_count = header.delimiter, len(header.cells)
    parser = TableParser(path, header.cells, options, has_decimal_comma=delimiter == ";")
    lines = (line for line in iter_file_lines(path) if line[0] > header.line_number)
    # Common Voice never quotes cells, and its sentences contain unbalanced quotes.
    is_unquoted = parser.is_common_voice and delimiter == "\t" and '"' not in header.line
    for line_number, cells, error in _split_records(lines, delimiter, is_unquoted):
        if not error and any(map(str.strip, cells[column_count:])):
            reason = f"the row has {len(cells)} cells, and the header {column_count}"
            error = RowError(reason, f"Put double quotes around a cell that contains {delimiter!r}.")
        # Concatenated files repeat their header.
        if cells != header.cells and any(map(str.strip, cells)):
            yield parser.parse_row(line_number, cells, error)


def split_unquoted_line(line: str) -> list[str]:
    """Split a tab-separated line whose quotes are part of its text."""
    return list(map(_unescape_cell, line.split("\t")))


def _iter_header_candidates(path: Path) -> Iterator[_Header]:
    for line_number, line in islice(iter_file_lines(path), HEADER_SEARCH_ROWS):
        if len(line) <= MAX_HEADER_LENGTH:
            # A header of one column has no delimiter. Tab is then first, because paths may contain commas.
            for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                yield _Header(line_number, line, delimiter, cells)


def _split_records(
    lines: Iterator[NumberedLine], delimiter: str, is_unquoted: bool
) -> Iterator[tuple[int, list[str], RowError | None]]:
    """Yield each record's line number, cells and error.

    An unbalanced quote invalidates only its line: the lines that it would absorb are parsed again.
    """
    pushed_back: deque[NumberedLine] = deque()

    def read_line() -> NumberedLine | None:
        return pushed_back.popleft() if pushed_back else next(lines, None)

    for line_number, line in iter(read_line, None):
        if '"' not in line:
            yield line_number, line.split(delimiter), None
            continue
        if is_unquoted:
            yield line_number, split_unquoted_line(line), None
            continue
        consumed: list[NumberedLine] = []
        continuation = _iter_continuation_lines(line, iter(read_line, None), consumed, delimiter)
        record_lines = chain([f"{line.rstrip(' ')}\n"], continuation)
        try:
            cells = next(csv.reader(record_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            pushed_back.extendleft(reversed(consumed))
            hint = "Put double quotes around the whole cell, and double each quote within it."
            # Tab-separated files often use no quoting, so a quote there is part of the text.
            error = None if delimiter == "\t" else RowError("a quote is open or out of place", hint)
            yield line_number, line.split(delimiter), error
        else:
            yield line_number, cells, None


def _iter_continuation_lines(
    line: str, next_lines: Iterator[NumberedLine], consumed: list[NumberedLine], delimiter: str
) -> Iterator[str]:
    """Yield the remaining lines of a quoted cell that starts on `line`, and append each to `consumed`.

    Stops if the cell would include an audio file's name, because its opening quote is then unbalanced.
    """
    total_length = 0
    for line_number, next_line in islice(next_lines, MAX_LINES_PER_ROW):
        consumed.append((line_number, next_line))
        quoted_parts = line.rpartition('"')[2], next_line.partition('"')[0]
        if any(_has_media_suffix(cell) for part in quoted_parts for cell in part.split(delimiter)):
            return
        yield f"{next_line}\n"
        line = next_line
        total_length += len(line)
        if total_length >= MAX_LINE_LENGTH:
            return


def _unescape_cell(cell: str) -> str:
    match = ESCAPED_CELL_PATTERN.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _has_media_suffix(cell: str) -> bool:
    return cell[cell.rfind(".") :].strip().lower() in MEDIA_SUFFIXES
