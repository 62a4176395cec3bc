from pathlib import Path

from tabulate import tabulate

from voxmake.evaluation.results.files import METRICS, NOTES_FILE, TASK_TABLES, merge_notes, write_origin
from voxmake.evaluation.results.tables import join_tables, publish_table
from voxmake.utils.files import write_text

PRINTED_TABLES = ("wer", "bleu", "lid")


def run(tables: list[Path], origin_file: Path, column: str | None = None) -> None:
    """Join the score tables beside `tables` into the directory of `origin_file`, and print the main ones.

    With `column`, each row starts with the name of the directory that it came from.
    """
    input_directories, output_directory = [table.parent for table in tables], origin_file.parent
    rows_by_table = {
        name: join_tables(input_directories, f"{name}.tsv", column) for name in (*METRICS, *TASK_TABLES)
    }
    for name, rows in rows_by_table.items():
        publish_table(rows, output_directory / f"{name}.tsv")
    notes = merge_notes(input_directories)
    write_text(output_directory / NOTES_FILE, "".join(f"{note}\n" for note in notes))
    write_origin(origin_file, tables)
    for name in PRINTED_TABLES:
        if rows := rows_by_table[name]:
            print("", output_directory / f"{name}.tsv", _format_table(rows), sep="\n")
    print(*notes, "", sep="\n")


def _format_table(rows: list[list[str]]) -> str:
    """`rows[0]` is the header. Signature columns are omitted."""
    column_indices = [index for index, title in enumerate(rows[0]) if not title.endswith("_signature")]
    header, *body = ([row[index] for index in column_indices] for row in rows)
    return tabulate(body, header, "plain", stralign="right", disable_numparse=True)
