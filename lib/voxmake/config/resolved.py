"""The settings of a run after `train.minutes` and `adapt` have been resolved for a corpus and a machine."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from voxmake.config.base import STORED_CONTEXT, convert_validation_error
from voxmake.config.bundle import RESOLVED_CONFIG_FILE
from voxmake.config.merge import NestedDict, merge_nested
from voxmake.config.model import ModelSettings
from voxmake.config.training import TrainSettings
from voxmake.utils.files import read_versioned, write_text

FORMAT = 1


class ResolvedConfig(BaseModel):
    """Explicit settings and a step count. They are stored with the run, so that it resumes unchanged."""

    format: int = FORMAT
    model: ModelSettings
    train: TrainSettings

    def with_overrides(self, overrides: NestedDict, fixed_keys: Collection[str]) -> Self:
        """Return a validated copy with `overrides`, except at `fixed_keys`, such as `train.optimizer.lr`."""
        try:
            return self.model_validate(merge_nested(self.model_dump(), overrides, fixed_keys))
        except ValidationError as error:
            raise convert_validation_error(
                error, "The recipe, with its automatically chosen settings"
            ) from None

    def write(self, directory: Path) -> None:
        write_text(directory / RESOLVED_CONFIG_FILE, self.model_dump_json(indent=2))


def read_resolved_config(directory: Path) -> ResolvedConfig | None:
    """Read it from the directory of a run or a bundle. Returns None if the recipe had nothing to resolve."""
    path = directory / RESOLVED_CONFIG_FILE
    if not path.exists():
        return None
    return ResolvedConfig.model_validate(read_versioned(path, FORMAT), context=STORED_CONTEXT)
