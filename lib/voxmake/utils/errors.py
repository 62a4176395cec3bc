"""Errors that the user can fix, and helpers for their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

# The maximum number of entries of an error list to print on the terminal.
MAX_ERRORS_SHOWN = 20


class UserError(Exception):
    """Shown without a traceback, so the message must state the cause and the fix."""


class StoppedError(UserError):
    """A job was stopped externally, such as by a signal. Running it again resumes it."""


class UnreadableFileError(UserError):
    """The operating system failed to read a file, which says nothing about the file's content."""

    def __init__(self, path: Path | str, error: OSError) -> None:
        super().__init__(
            f"{make_printable(str(path))} cannot be read ({error.strerror}). "
            "Check its permissions and its file system, then run the same command again."
        )


def format_unknown_name(category: str, name: str, valid_names: Iterable[str]) -> str:
    """Format the error for a `name` that is not a valid `category`, suggesting the closest valid name."""
    choices = sorted(valid_names)
    nearest = get_close_matches(name.lower(), choices, n=1, cutoff=0)
    hint = f" Did you mean '{nearest[0]}'? The choices are: {', '.join(choices)}." if nearest else ""
    return f"Unknown {category} '{name}'.{hint}"


def make_printable(name: str) -> str:
    """Replace control characters, line separators and surrogates, which would corrupt a line or TSV cell."""
    return name if name.isprintable() else re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", "_", name)
