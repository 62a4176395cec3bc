"""Reads and validates the lines of a text to align."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_file_lines, read_keyed

# The path of a text file, a list of lines, or a mapping of id to line.
TextSource = str | os.PathLike[str] | Iterable[str] | Mapping[str, str]

# About two days of speech.
MAX_CHARACTERS = 2_500_000
MAX_BYTES_PER_CHARACTER = 4
# Such as `utt1`, `a_b` or `007`, but not a number such as `12.`, `3rd` or the verse `1:2`.
ID_PATTERN = re.compile(r"0\d+|(?=.*[\d_])(?!\d+(?:[.:]\d+)*[a-z]{0,2}\W*$)[\w.:/-]+", re.ASCII)


class TextLine(NamedTuple):
    id: str
    text: str
    location: str  # for error messages, such as `book.txt:12`
    has_ambiguous_id: bool = False  # whether `id` may be the first word of a line that has no id


def read_lines(text: TextSource, recording_id: str, is_plain: bool = False) -> list[TextLine]:
    """With `is_plain`, a file's lines have no ids. A line with no id gets `recording_id` and its number."""
    source_name = "The text"
    if isinstance(text, str | os.PathLike):
        source_name, lines = str(text), _read_file(Path(text), recording_id, is_plain)
    elif isinstance(text, Mapping):
        lines = [TextLine(str(key), value, f"text[{key!r}]") for key, value in text.items()]
    elif isinstance(text, Iterable):
        lines = [
            TextLine(_make_line_id(recording_id, index + 1), value, f"text[{index}]")
            for index, value in enumerate(text)
        ]
    else:
        raise UserError("Give the text as a path, a list of strings, or a mapping of id to string.")
    for line in lines:
        if not isinstance(line.text, str):
            raise UserError(
                f"{line.location} is of type {type(line.text).__name__}. Give each line as a string."
            )
    if sum(len(line.text) for line in lines) > MAX_CHARACTERS:
        raise _make_too_long_error(source_name)
    lines = [
        line._replace(id=_normalize_whitespace(line.id), text=_normalize_whitespace(line.text))
        for line in lines
    ]
    if not any(line.text for line in lines):
        hint = "Give each line an id and a text, or add --plain." if lines and not is_plain else "Add some."
        raise UserError(f"{source_name} has no words. {hint}")
    return lines


def _read_file(path: Path, recording_id: str, is_plain: bool) -> list[TextLine]:
    # If the text itself was passed by mistake, `Path.exists` would raise for a name that is too long.
    if not os.path.exists(path) or path.is_dir():  # noqa: PTH110
        raise UserError(f"There is no text file {str(path)[:200]!r}. Name one, or give the lines as a list.")
    if path.stat().st_size > MAX_BYTES_PER_CHARACTER * MAX_CHARACTERS:
        raise _make_too_long_error(str(path))
    numbered_lines = list(iter_file_lines(path))
    texts = [line for _, line in numbered_lines]
    if is_plain:
        if _starts_with_ids(texts):
            line_number, line = numbered_lines[0]
            raise UserError(
                f"{path}:{line_number}: each line starts with an id, such as {line.split()[0]!r}, "
                "which would be aligned as a word. Omit --plain (plain=True in Python)."
            )
        return [
            TextLine(_make_line_id(recording_id, line_number), line, f"{path}:{line_number}")
            for line_number, line in numbered_lines
        ]
    try:
        entries = read_keyed(path)
    except UserError as error:
        raise UserError(f"{error} If the lines have no ids, add --plain.") from None
    has_tabs = all("\t" in text.strip() for text in texts)
    word_count = sum(not re.search(r"[\d_]", key) for key in entries)
    has_ambiguous_ids = not has_tabs and 2 * word_count >= len(entries)
    return [TextLine(key, *entry, has_ambiguous_ids) for key, entry in entries.items()]


def _starts_with_ids(texts: list[str]) -> bool:
    """A single line may start with a word such as `COVID-19`, so its id must have three parts."""
    fields = [text.split(maxsplit=1) for text in texts]
    ids = {first for first, *remainder in fields if remainder and ID_PATTERN.fullmatch(first)}
    return len(ids) == len(texts) and (len(texts) > 1 or any(len(re.split("[-_]", key)) > 2 for key in ids))


def _make_line_id(recording_id: str, line_number: int) -> str:
    return f"{'_'.join(recording_id.split())}-{line_number:04d}"


def _normalize_whitespace(text: str) -> str:
    """Control characters and surrogates count as whitespace."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text).split())


def _make_too_long_error(source_name: str) -> UserError:
    return UserError(f"{source_name} has over {MAX_CHARACTERS:,} characters. Align a chapter at a time.")
