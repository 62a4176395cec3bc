"""Helpers and oracles for the tests."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Resolved on import, because tests change the working directory.
DATA_DIRECTORY = (
    Path(os.environ["VOXMAKE_DATA"]).expanduser().resolve() if os.getenv("VOXMAKE_DATA") else None
)
# What each entry of that directory is, and how to get it.
DATA_DESCRIPTIONS = {
    "an4.tar.gz": "AN4, the archive of commit b567d13 of https://github.com/cmusphinx/an4",
    "espnet-an4": "two checkpoints that ESPnet trained on AN4, which are not published",
}


def require_dependency(dependency, description):
    """Return `dependency`, which is external data or an oracle. If it is falsy, skip or, in CI, fail."""
    if not dependency:
        (pytest.fail if os.getenv("CI") else pytest.skip)(f"needs {description}")
    return dependency


def get_data_path(relative_path):
    """Return a path in the directory that VOXMAKE_DATA names. Without it, skip the test or, in CI, fail."""
    entry = Path(relative_path).parts[0]
    require_dependency(
        DATA_DIRECTORY and (DATA_DIRECTORY / relative_path).exists(),
        f"$VOXMAKE_DATA/{entry}: {DATA_DESCRIPTIONS[entry]}. "
        f"VOXMAKE_DATA is {DATA_DIRECTORY or 'not set'}; see docs/install.md#test-data",
    )
    return DATA_DIRECTORY / relative_path
