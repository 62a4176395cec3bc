"""Read access to an experiment's published directory, for reports and comparisons."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import yaml

from voxmake.evaluation.results.files import FORMAT, RECIPE_FILE, RESOLVED_FILE, UTTERANCES_FILE
from voxmake.utils.errors import UserError
from voxmake.utils.files import read_versioned
from voxmake.utils.tables import read_table
from voxmake.utils.tsv import read_tsv

# Reports and tables may be shared, and a path may contain a person's name.
ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"(?<![\w.])[~/][^,\]]*/")


@dataclass(frozen=True)
class PublishedResult:
    directory: Path
    recipe: str
    language: str

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        """Open results/<recipe>/<lang>. `path` may also be a file in it, or just `<recipe>/<lang>`."""
        if path.is_file():
            directory = path.parent
        elif path.exists():
            directory = path
        else:
            directory = "results" / path
        result = cls(directory, *directory.absolute().parts[-2:])
        if not result.test_sets:
            raise UserError(
                f"{path} has no scored test set. Specify results/<recipe>/<lang>, "
                "after building its wer.tsv with Snakemake."
            )
        return result

    @property
    def name(self) -> str:
        return f"{self.recipe}/{self.language}"

    @property
    def test_sets(self) -> list[str]:
        return sorted(path.parent.name for path in self.directory.glob(f"*/{RECIPE_FILE}"))

    def read_rates(self, test_set: str, metric: str) -> dict[str, str] | None:
        """Return the test set's row of `<metric>.tsv`, or None if it has only translation tasks."""
        rows = read_tsv(self.directory / test_set / f"{metric}.tsv")
        return rows[0] if rows else None

    def read_utterances(self, test_set: str) -> pd.DataFrame:
        """Return the table that `build_utterance_table` built for the test set."""
        return read_table(self.directory / test_set / UTTERANCES_FILE)

    def read_settings(self, test_set: str) -> dict[str, Any]:
        """Return the settings by dotted key, including the values resolved by a time budget and by tuning."""
        settings: dict[str, Any] = {}
        for file_name in (RECIPE_FILE, RESOLVED_FILE):
            settings.update(_flatten_settings(read_versioned(self.directory / test_set / file_name, FORMAT)))
        settings.pop("format", None)
        return settings


def format_setting(value: object) -> str:
    """Format a value as in a YAML recipe, with the directories of absolute paths elided."""
    yaml_list = yaml.safe_dump([value], default_flow_style=True, width=1e9, allow_unicode=True)
    return ABSOLUTE_DIRECTORY_PATTERN.sub(".../", yaml_list.strip()[1:-1])


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
