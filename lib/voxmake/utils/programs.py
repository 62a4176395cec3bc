"""Checks for the external programs that voxmake runs."""

import shutil
from collections.abc import Iterable


def describe_missing_programs(programs: Iterable[str]) -> str | None:
    """Return an error message that names the `programs` that are not on PATH, or None if all are."""
    missing_programs = " ".join(program for program in programs if not shutil.which(program))
    return format_install_hint(missing_programs) if missing_programs else None


def format_install_hint(programs: str) -> str:
    return f"This needs {programs}. On Debian or Ubuntu: sudo apt-get install {programs}"
