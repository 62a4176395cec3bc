"""A script that pickles the rows of each sheet to a file, and the sheets' names to stdout.

Calamine stores a sheet as a dense rectangle and aborts if that exceeds memory, so two distant cells in a
small file would crash the caller. It therefore runs in this subprocess, under a memory limit.

Calamine does not report number formats, so those come from a second pass. A number that has one is pickled
as a dictionary with its `value`, its `address`, and either its `format_code` or its `shown_text`.
"""

import pickle
import resource
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

MAX_MEMORY_BYTES = 2_000_000_000
ODF_PREFIX = "{urn:oasis:names:tc:opendocument:xmlns:"
TABLE, OFFICE, TEXT = (f"{ODF_PREFIX}{name}:1.0}}" for name in ("table", "office", "text"))
ODF_NUMBER_TYPES = ("float", "percentage", "currency")

# The `format_code` or `shown_text` of each numeric cell, by its row and column number from 1.
CellFormats = dict[tuple[int, int], dict[str, str]]


def main(path: Path, output_directory: Path) -> None:
    from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

    def convert_to_builtin(cell: object) -> object:
        if isinstance(cell, bool):
            return str(cell).upper()
        return ValueError(cell.value) if isinstance(cell, CellError) else cell

    with suppress(ValueError):  # The limit is already lower.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with path.open("rb") as content:
        workbook = CalamineWorkbook.from_filelike(content)
    sheet_names = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    for index, name in enumerate(sheet_names):
        sheet = workbook.get_sheet_by_name(name)
        first_column = (sheet.start or (0, 0))[1] + 1
        has_numbers = any(is_number(cell) for cells in sheet.iter_rows() for cell in cells)
        formats = read_cell_formats(path, name) if has_numbers else {}
        with (output_directory / str(index)).open("wb") as file:
            rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
            for row_number, cells in enumerate(rows, start=1):
                if cells.count("") < len(cells) and any(str(cell).strip() for cell in cells):
                    values = [
                        attach_format(cell, row_number, column_number, formats)
                        if is_number(cell)
                        else convert_to_builtin(cell)
                        for column_number, cell in enumerate(cells, start=first_column)
                    ]
                    pickle.dump((row_number, values), file)
    sys.stdout.buffer.write(pickle.dumps(sheet_names))


def is_number(cell: object) -> bool:
    return type(cell) in (int, float)


def attach_format(value: object, row_number: int, column_number: int, formats: CellFormats | None) -> object:
    """If `formats` is None, the number gets only an address, which marks its format as unknown."""
    cell_format = {} if formats is None else formats.get((row_number, column_number))
    if cell_format is None:
        return value
    column_name = ""
    while column_number:
        column_number, letter_index = divmod(column_number - 1, 26)
        column_name = chr(ord("A") + letter_index) + column_name
    return {"value": value, "address": f"{column_name}{row_number}", **cell_format}


def read_cell_formats(path: Path, sheet_name: str) -> CellFormats | None:
    """Return None if the formats cannot be read, as in .xls and .xlsb files."""
    try:
        with zipfile.ZipFile(path) as archive:
            if "content.xml" in archive.namelist():
                return read_ods_formats(archive, sheet_name)
        return read_xlsx_formats(path, sheet_name)
    # openpyxl raises many types of exception for files that Calamine accepts.
    except Exception:
        return None


def read_xlsx_formats(path: Path, sheet_name: str) -> CellFormats:
    import openpyxl

    with path.open("rb") as content, warnings.catch_warnings(action="ignore"):
        sheet: Any = openpyxl.load_workbook(content, read_only=True, data_only=True)[sheet_name]
        # Some programs store a wrong size.
        sheet.reset_dimensions()
        return {
            (cell.row, cell.column): {"format_code": cell.number_format}
            for cells in sheet.iter_rows()
            for cell in cells
            if is_number(cell.value) and cell.number_format.lower() not in ("general", "@")
        }


def read_ods_formats(archive: zipfile.ZipFile, sheet_name: str) -> CellFormats:
    """An OpenDocument cell stores its text as shown, and a count if it repeats."""
    formats: CellFormats = {}
    is_selected_sheet, row_number = False, 1
    with archive.open("content.xml") as content:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if event == "start" and element.tag == f"{TABLE}table":
                is_selected_sheet = element.get(f"{TABLE}name") == sheet_name
            elif event == "end" and element.tag == f"{TABLE}table-row":
                if is_selected_sheet:
                    row_count = int(element.get(f"{TABLE}number-rows-repeated", 1))
                    for column_number, text in iter_ods_numbers(element):
                        for repeated_row in range(row_number, row_number + row_count):
                            formats[repeated_row, column_number] = {"shown_text": text}
                    row_number += row_count
                element.clear()
    return formats


def iter_ods_numbers(row: ElementTree.Element) -> Iterator[tuple[int, str]]:
    """Yield the column number and the text of each number in `row` that is not shown as its value."""
    column_number = 1
    for cell in row:
        column_count = int(cell.get(f"{TABLE}number-columns-repeated", 1))
        text = " ".join("".join(paragraph.itertext()) for paragraph in cell.findall(f"{TEXT}p"))
        is_numeric = cell.get(f"{OFFICE}value-type") in ODF_NUMBER_TYPES
        # A column that is too narrow shows ###.
        if is_numeric and text.strip("#") and text != cell.get(f"{OFFICE}value"):
            yield from ((number, text) for number in range(column_number, column_number + column_count))
        column_number += column_count


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
