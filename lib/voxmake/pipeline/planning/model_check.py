"""Checks a pretrained model's configuration during planning, so that a dry run rejects an unsupported one."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from voxmake.config.base import compute_hash
from voxmake.models.importers.loading import ModelKind, check_config, open_config
from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.sources import create_model_source
from voxmake.pipeline.planning.stage import Source, Stage
from voxmake.utils.errors import UserError
from voxmake.utils.files import write_text

# Part of the hash of a model whose token list the importer corrects. Other models keep their hashes.
TOKEN_CORRECTION_VERSION = 1


def plan_checked_model(source: Source, add_stage: Callable[[Source], Stage], is_upstream: bool) -> Stage:
    """Plan the stage that imports `source`. Raises UserError if that is unfinished and could not succeed."""
    try:
        kind = _check_once(source, is_upstream)
    except UserError:
        stage = add_stage(source)
        # A stored model stays usable, whatever its repository holds now.
        if Path(stage.path).exists():
            return stage
        raise
    if kind == ModelKind.CORRECTED_TOKENS:
        source = replace(source, fingerprint=compute_hash(source.fingerprint, TOKEN_CORRECTION_VERSION))
    return add_stage(source)


def is_whisper(*models: str) -> bool:
    """Check the first of `models` that can be read. An error is reported once a target needs it."""
    for model in models:
        with suppress(UserError):
            return _check_once(create_model_source(model), is_upstream=False) == ModelKind.WHISPER
    return False


def find_model_kind(source: Source) -> ModelKind:
    """An invalid model is `ORDINARY` here, as `plan_checked_model` reports it."""
    try:
        return _check_once(source, is_upstream=False)
    except UserError:
        return ModelKind.ORDINARY


def _check_once(source: Source, is_upstream: bool) -> ModelKind:
    """Return the result of `check_config`. It is stored, so that later runs and jobs need no network."""
    if source.producer_paths:  # The model is a bundle that this run has yet to make.
        return ModelKind.ORDINARY
    name = compute_hash(source.fingerprint, is_upstream, TOKEN_CORRECTION_VERSION)
    result_path = Path(STORE, "fingerprints", f"model-check-{name}.json")
    if not result_path.exists():
        with open_config(source.location) as (path, hub_id):
            if not path:  # The job reports why the Hub cannot supply the model.
                return ModelKind.ORDINARY
            write_text(result_path, json.dumps(check_config(path, hub_id, is_upstream)))
    return ModelKind(json.loads(result_path.read_bytes()))
