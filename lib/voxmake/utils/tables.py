"""Versioned Parquet tables, which stages pass to one another as Arrow tables or as DataFrames.

Importing pandas takes longer than a small job's work. This module does not import it, and neither do
`build_table_from_rows`, `write_arrow_table` and `read_arrow_table`.
"""

import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from voxmake.utils.files import check_format

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
# The schema metadata key under which pandas stores `DataFrame.attrs`. It holds the format version.
ATTRIBUTES_KEY = b"PANDAS_ATTRS"
# The JSON parser's block size, which is also the maximum size of a row.
JSON_BLOCK_BYTES = 1 << 24
ARROW_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64()}


def build_table_from_rows(rows: Iterable[Sequence[object]], columns: dict[str, type]) -> pa.Table:
    """Build an Arrow table. `columns` maps each column's name to `str`, `int` or `float`, in row order.

    The rows go through JSON, because pyarrow imports pandas to convert any Python object.
    """
    schema = pa.schema({name: ARROW_TYPES[column_type] for name, column_type in columns.items()})
    json_lines = io.BytesIO()
    json_lines.writelines(f"{json.dumps(dict(zip(columns, row, strict=True)))}\n".encode() for row in rows)
    if not json_lines.tell():
        return schema.empty_table()
    return pyarrow.json.read_json(
        pa.BufferReader(json_lines.getvalue()),
        pyarrow.json.ReadOptions(use_threads=False, block_size=JSON_BLOCK_BYTES),
        pyarrow.json.ParseOptions(explicit_schema=schema),
    )


def write_arrow_table(table: pa.Table, path: Path) -> None:
    """Write an Arrow table, with the format version as its only metadata."""
    pq.write_table(table.replace_schema_metadata({ATTRIBUTES_KEY: json.dumps({"format": FORMAT})}), path)


def read_arrow_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Read `columns` (default: all) as an Arrow table. Raise UserError for a newer format version."""
    table = pq.ParquetFile(path).read(columns)
    check_format(path, json.loads(table.schema.metadata[ATTRIBUTES_KEY])["format"], FORMAT)
    return table


def write_table(table: "pd.DataFrame", path: Path) -> None:
    """Write a DataFrame without its index."""
    table.attrs = {"format": FORMAT}
    table.to_parquet(path, index=False)


def read_table(path: Path, columns: list[str] | None = None) -> "pd.DataFrame":
    """Read `columns` (default: all) as a DataFrame. Raise UserError for a newer format version."""
    return read_arrow_table(path, columns).to_pandas()
