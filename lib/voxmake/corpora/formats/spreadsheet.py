"""Parses Excel and OpenDocument spreadsheets."""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from voxmake.corpora.formats import unpack_spreadsheet
from voxmake.corpora.formats.cells import SpreadsheetNumber
from voxmake.corpora.formats.columns import HEADER_SEARCH_ROWS, create_missing_header_error, find_header
from voxmake.corpora.formats.notices import warn_once
from voxmake.corpora.formats.number_formats import render_number
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import InputRow, quote_value
from voxmake.corpora.formats.table import TableParser
from voxmake.utils.errors import UserError, format_unknown_name
from voxmake.utils.limits import check_expansion

NumberedRow = tuple[int, list[object]]

# The roles in which a number format changes the results.
SHOWN_ROLES = ("id", "text", "audio")


def read_spreadsheet_rows(path: Path, options: ManifestOptions) -> Iterator[InputRow]:
    with tempfile.TemporaryDirectory(prefix="voxmake-") as temp_directory:
        sheets = _unpack_sheets(path, Path(temp_directory))
        if options.sheet is not None:
            if options.sheet not in sheets:
                raise UserError(
                    f"{path}, corpus.sheets: {format_unknown_name('sheet', options.sheet, sheets)}"
                )
            sheets = {options.sheet: sheets[options.sheet]}
        headers = {name: row for name, file in sheets.items() if (row := _find_sheet_header(file, options))}
        if not headers:
            raise create_missing_header_error(path, options)
        if len(headers) > 1:
            raise UserError(
                f"{path}: each of the sheets {', '.join(map(quote_value, headers))} lists audio. "
                "Keep one, or choose for each split with corpus.sheets: {train: NAME}."
            )
        [(sheet_name, (header_number, header))] = headers.items()
        parser = TableParser(path, list(map(str, header)), options)
        unchecked_roles = {role: index for role, index in parser.columns.roles.items() if role in SHOWN_ROLES}
        for row_number, cells in _iter_sheet_rows(sheets[sheet_name]):
            if row_number > header_number and cells != header:
                _warn_of_unknown_formats(path, cells, unchecked_roles)
                yield parser.parse_row(row_number, list(map(_apply_number_format, cells)))


def _apply_number_format(cell: Any) -> object:
    """`unpack_spreadsheet` stores a number that has a format as a dictionary."""
    if not isinstance(cell, dict):
        return cell
    if "format_code" in cell:
        shown_text = render_number(cell["value"], cell["format_code"])
        return SpreadsheetNumber(cell["value"], cell["address"], shown_text)
    if "shown_text" in cell:
        return SpreadsheetNumber(cell["value"], cell["address"], cell["shown_text"])
    return cell["value"]


def _warn_of_unknown_formats(path: Path, cells: list[object], unchecked_roles: dict[str, int]) -> None:
    """Name the first such number of each role, and remove that role from `unchecked_roles`."""
    for role, index in list(unchecked_roles.items()):
        cell = cells[index]
        if isinstance(cell, dict) and cell.keys() == {"value", "address"}:
            del unchecked_roles[role]
            warn_once(
                f"{path}: the {role} in cell {cell['address']} is read as the number {cell['value']:g}, "
                "because this file's number formats cannot be read. If the sheet shows such cells otherwise, "
                "save it as .xlsx or CSV."
            )


def _find_sheet_header(sheet_file: Path, options: ManifestOptions) -> NumberedRow | None:
    rows = islice(_iter_sheet_rows(sheet_file), HEADER_SEARCH_ROWS)
    return find_header(((row, list(map(str, row[1]))) for row in rows), options)


def _unpack_sheets(path: Path, output_directory: Path) -> dict[str, Path]:
    """Return the file of pickled rows for each visible sheet, by name."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, path.stat().st_size, sum(entry.file_size for entry in archive.infolist()))
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        pass  # An .xls file is not a zip file, and the subprocess reports any other invalid file.
    command = [sys.executable, "-P", unpack_spreadsheet.__file__, str(path), str(output_directory)]
    # openpyxl imports NumPy, whose buffers for each core would count towards the memory limit.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, env=environment, check=False
    )
    if process.returncode:
        stderr = process.stderr.decode(errors="replace").strip()
        if re.search("memory allocation|MemoryError|Cell limit", stderr):
            raise UserError(
                f"{path} takes over {unpack_spreadsheet.MAX_MEMORY_BYTES / 1e9:g} GB to read. "
                "Delete any cells far from the table, or save it as CSV."
            )
        cause = stderr.splitlines()[-1] if stderr else "it crashed"
        raise UserError(
            f"{path} cannot be read as a spreadsheet ({cause}). "
            "Save it again as .xlsx with no password, or as CSV."
        )
    return {name: output_directory / str(index) for index, name in enumerate(pickle.loads(process.stdout))}


def _iter_sheet_rows(sheet_file: Path) -> Iterator[NumberedRow]:
    with sheet_file.open("rb") as file:
        while file.peek(1):
            yield pickle.load(file)
