"""Joins the score tables of the directories from which a results directory is published."""

from pathlib import Path

from voxmake.evaluation.results.files import ORIGIN_FILE
from voxmake.utils.files import write_text
from voxmake.utils.tsv import format_tsv, read_tsv_cells

# The first row is the header.
Rows = list[list[str]]


def join_tables(directories: list[Path], file_name: str, column: str | None = None) -> Rows:
    """Concatenate the tables named `file_name`. The result is empty if no directory has one.

    If `column` is set, a first column of that name holds the name of each row's directory.
    """
    joined: Rows = []
    for directory in directories:
        rows = _read_or_rebuild_table(directory, file_name)
        if not rows:
            continue
        header, *body = rows
        if column:
            header = [column, *header]
            body = [[directory.name, *row] for row in body]
        if not joined:
            joined.append(header)
        joined += body
    return joined


def read_source_directories(directory: Path) -> list[Path]:
    """Return the directories from which `directory` was published. One in the store has none."""
    origin_path = directory / ORIGIN_FILE
    if not origin_path.exists():
        return []
    paths = map(Path, origin_path.read_text().splitlines())
    return [path.parent if path.suffix == ".tsv" else path for path in paths]


def publish_table(rows: Rows, path: Path) -> None:
    """Write `rows` to `path`. If there are none, delete the stale file."""
    if rows:
        write_text(path, format_tsv(rows))
    else:
        path.unlink(missing_ok=True)


def _read_or_rebuild_table(directory: Path, file_name: str) -> Rows:
    try:
        return read_tsv_cells(directory / file_name)
    except FileNotFoundError:
        # Snakemake deletes a requested table before it rebuilds it, possibly concurrently with this job.
        return join_tables(read_source_directories(directory), file_name)
