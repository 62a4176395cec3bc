"""Tab-separated tables for users to read. A cell that contains a tab, a quote or a newline is quoted."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from voxmake.utils.files import FORMULA_PREFIXES, write_text

if TYPE_CHECKING:
    import pandas as pd


def format_tsv(rows: Iterable[Sequence[object]], decimals: int = 2) -> str:
    """Format rows of cells, of which the first is the header. Floats are rounded to `decimals` digits."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
    for row in rows:
        writer.writerow(f"{cell:.{decimals}f}" if isinstance(cell, float) else cell for cell in row)
    return buffer.getvalue()


def write_tsv(table: "pd.DataFrame", path: Path, decimals: int = 2) -> None:
    """Write a DataFrame atomically, without its index. Floats are rounded to `decimals` digits."""
    write_text(path, table.map(_escape_formula).to_csv(sep="\t", index=False, float_format=f"%.{decimals}f"))


def read_tsv(path: Path) -> list[dict[str, str]]:
    """Return each row's cells as strings, by column name. A missing file has no rows."""
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read_tsv_cells(path: Path) -> list[list[str]]:
    """Return each row's cells as strings, starting with the header."""
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t"))


def _escape_formula(cell: object) -> object:
    """Prevent a spreadsheet from evaluating a user's id or path as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell
