"""Formats an utterance's alignment for errors.txt."""

from functools import lru_cache

from voxmake.evaluation.scoring.errors import EditAlignment

GAP = "***"
LINE_LABELS = ("ref:", "hyp:", "err:")


def format_alignment(utterance_id: str, alignment: EditAlignment, remark: str = "") -> str:
    """Return a header with the step counts and `remark`, then the reference, hypothesis and error lines."""
    columns = [_format_column(*column) for column in alignment.get_columns(GAP)]
    counts = " ".join(f"{step}={alignment.steps.count(step)}" for step in "CSDI")
    lines = [
        f"id: {utterance_id}  {counts}  {remark}",
        *map(" ".join, zip(LINE_LABELS, *columns, strict=True)),
    ]
    return "".join(f"{line.rstrip()}\n" for line in lines)


# Most columns are a frequent word, correctly recognized.
@lru_cache(1 << 16)
def _format_column(reference_word: str, hypothesis_word: str, step: str) -> tuple[str, ...]:
    """Return the column's three cells, padded to the same display width."""
    cells = reference_word, hypothesis_word, "" if step == "C" else step
    widths = list(map(_get_display_width, cells))
    return tuple(cell + " " * (max(widths) - width) for cell, width in zip(cells, widths, strict=True))


def _get_display_width(text: str) -> int:
    """Count terminal columns. A Chinese character occupies two, and a nonspacing mark none."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return wcswidth(text)
