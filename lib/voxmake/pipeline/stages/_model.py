"""Resolves the model's settings, for the stages that build or inspect a model."""

from pathlib import Path

from voxmake.config.base import STORED_CONTEXT
from voxmake.config.bundle import BundleSettings
from voxmake.config.model import ModelSettings, PretrainedSettings
from voxmake.config.upstream import UpstreamInfo
from voxmake.utils.errors import UserError

UPSTREAM_FILE = "upstream.json"


def resolve_model_settings(
    model: ModelSettings | PretrainedSettings, pretrained: list[Path], upstream: list[Path]
) -> ModelSettings:
    """Return the recipe's settings, or those of the bundle in `pretrained` with the recipe's overrides."""
    if isinstance(model, PretrainedSettings):
        return model.apply_to(BundleSettings.read(pretrained[0]).model)
    if not model.upstream:
        return model
    # The name may be a local path, which a bundle must not contain.
    upstream_settings = model.upstream.model_copy(
        update={"name": "", "fetched": read_upstream_info(upstream[0])}
    )
    return model.model_copy(update={"upstream": upstream_settings})


def read_upstream_info(directory: Path) -> UpstreamInfo:
    return UpstreamInfo.model_validate_json((directory / UPSTREAM_FILE).read_bytes(), context=STORED_CONTEXT)


def check_tasks(model: ModelSettings, has_tasks: bool) -> None:
    """Check `tasks` against a pretrained model, whose type is unknown until its settings are read."""
    if model.multitask and not has_tasks:
        raise UserError("model.from is a multitask model. Add `tasks: {}` to the recipe, or extend owsm-ctc.")
    if has_tasks and not model.multitask:
        raise UserError("model.from is not a multitask model. Set `tasks` to null.")
