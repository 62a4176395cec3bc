"""Formats a comparison as text, Markdown or LaTeX."""

import re
import textwrap

from tabulate import tabulate

from voxmake.evaluation.results.comparison import Comparison

TABULATE_FORMATS = {"text": "simple", "markdown": "pipe", "latex": "latex_booktabs"}
# An underscore within a word is not markup.
MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)")
# The score table starts with the test set and the experiment.
LABEL_COLUMN_COUNT = 2
NOTE_WIDTH = 100


def format_comparison(comparison: Comparison, output_format: str) -> str:
    """Format the tables and notes. `output_format` is a key of TABULATE_FORMATS."""
    scores, settings, notes = comparison
    tables = [_format_table(scores, output_format, LABEL_COLUMN_COUNT)]
    if len(settings) > 1:
        tables.append(_format_table(settings, output_format, len(settings[0])))
    else:
        notes = ["No setting differs, though the data or the software may.", *notes]
    indent = "% " if output_format == "latex" else ""
    wrapped_notes = (
        textwrap.fill(
            _escape_markup(note, output_format), NOTE_WIDTH, initial_indent=indent, subsequent_indent=indent
        )
        for note in notes
    )
    return "\n\n".join([*tables, "\n".join(wrapped_notes)])


def _format_table(rows: list[list[str]], output_format: str, left_aligned_count: int) -> str:
    header, *body = ([_escape_markup(cell, output_format) for cell in row] for row in rows)
    alignments = ["left" if index < left_aligned_count else "right" for index in range(len(header))]
    return tabulate(body, header, TABULATE_FORMATS[output_format], colalign=alignments, disable_numparse=True)


def _escape_markup(text: str, output_format: str) -> str:
    """Escape Markdown only, because tabulate escapes LaTeX."""
    return MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", text) if output_format == "markdown" else text
