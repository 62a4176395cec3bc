from pathlib import Path

from voxmake.evaluation.results.tables import join_tables, publish_table, read_source_directories


def run(table: Path, result_name: str) -> None:
    """Rebuild a table such as bleu.tsv from the directories that the wer.tsv beside it was joined from.

    `result_name` is `<recipe>` or `<recipe>/<language>`.
    """
    column = None if "/" in result_name else "lang"
    publish_table(join_tables(read_source_directories(table.parent), table.name, column), table)
