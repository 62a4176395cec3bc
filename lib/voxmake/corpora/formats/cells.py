"""Converts a cell of any type to text."""

import datetime
import math
import re
from decimal import Decimal
from typing import NamedTuple

from voxmake.corpora.formats.columns import TIME_ROLES
from voxmake.corpora.formats.row import RowError, quote_value
from voxmake.utils.limits import MAX_CELL_LENGTH

# Exports write ="007", so that a spreadsheet does not convert the value to a number.
TEXT_FORMULA_PATTERN = re.compile(r'="([^"]*)"')
SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


class SpreadsheetNumber(NamedTuple):
    """A numeric cell whose number format may show other text than its value, such as 007 for 7."""

    value: float
    address: str  # such as B7
    shown_text: str | None  # None if the format is not supported


def convert_cell(cell: object, column: str) -> str:
    """Return the text of `cell`. `column` is its role, such as `audio`. Raises `RowError` if it has none."""
    if isinstance(cell, str):
        return _clean_string(cell, column)
    if isinstance(cell, SpreadsheetNumber):
        return _convert_spreadsheet_number(cell, column)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, int | float | Decimal):
        return str(cell)
    if isinstance(cell, dict) and column == "audio":
        # The Audio feature of Hugging Face's datasets.
        if cell.get("bytes"):
            raise RowError("the audio is inside the table", "Save the table as Parquet, or give a path.")
        if isinstance(path := cell.get("path"), str):
            return _clean_string(path, column)
        if cell.keys() == {"path"}:
            return ""
    if isinstance(cell, list) and column == "channel":
        return _clean_string(str(cell), column)
    if isinstance(cell, datetime.time | datetime.timedelta) and column in TIME_ROLES:
        return f"{_convert_to_timedelta(cell).total_seconds():.6f} s"
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        raise RowError(
            f"the {column} is stored as a date or time, {cell}", "Format the column as text, and retype it."
        )
    if isinstance(cell, ValueError):
        raise RowError(f"the {column} is the spreadsheet error {cell}", "Correct the cell's formula.")
    raise RowError(f"the {column} is a {type(cell).__name__}, not text or a number", "Give it one value.")


def _convert_spreadsheet_number(cell: SpreadsheetNumber, column: str) -> str:
    # A format may round a time, and the value is exact.
    if column in (*TIME_ROLES, "channel"):
        return convert_cell(cell.value, column)
    if cell.shown_text is None:
        raise RowError(
            f"the {column} in cell {cell.address} is the number {cell.value:g} with a format that changes it",
            "Format the cell as text and retype it, or save the sheet as CSV.",
        )
    return _clean_string(cell.shown_text, column)


def _clean_string(cell: str, column: str) -> str:
    if len(cell) > MAX_CELL_LENGTH:
        raise RowError(f"the {column} has over {MAX_CELL_LENGTH:,} characters", "Split or shorten it.")
    if not cell.isascii() and SURROGATE_PATTERN.search(cell):
        raise RowError(f"the {column} {quote_value(cell)} is not valid Unicode", "Correct it.")
    cell = cell.strip()
    formula = TEXT_FORMULA_PATTERN.fullmatch(cell) if cell.startswith("=") else None
    return formula[1] if formula else cell


def _convert_to_timedelta(time: datetime.time | datetime.timedelta) -> datetime.timedelta:
    if isinstance(time, datetime.timedelta):
        return time
    return datetime.timedelta(
        hours=time.hour, minutes=time.minute, seconds=time.second, microseconds=time.microsecond
    )
