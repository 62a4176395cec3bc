"""Reads and validates the config of a transformers model, without importing torch."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from voxmake.config.base import convert_validation_error
from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import (
    ARCHITECTURE_CLASSES,
    UPSTREAM_SAMPLE_RATE,
    Wav2Vec2Architecture,
)
from voxmake.models.importers.hub import CONFIG_FILE
from voxmake.utils.errors import UserError


def read_model_info(directory: Path, hub_id: str | None, layer_count: int | None = None) -> UpstreamInfo:
    """Describe the model in `directory`, reduced to its lowest `layer_count` layers unless that is None."""
    location = hub_id or str(directory)
    config = read_json(directory / CONFIG_FILE)
    if not config:
        raise UserError(
            f"{location} has no {CONFIG_FILE}. Name a directory or a Hub id that transformers can load."
        )
    # Parakeet's config, whichever head it has, nests that of its encoder.
    if str(config.get("model_type")).startswith("parakeet") and isinstance(
        config.get("encoder_config"), dict
    ):
        config = config["encoder_config"] | {"model_type": "parakeet_encoder"}
    architecture_class = ARCHITECTURE_CLASSES.get(str(config.get("model_type")))
    if not architecture_class:
        raise UserError(
            f"{location} has the model_type {config.get('model_type')!r}, which voxmake does not implement. "
            f"Use one of {', '.join(ARCHITECTURE_CLASSES)}."
        )
    extractor_config = read_json(directory / "processor_config.json").get("feature_extractor")
    if not extractor_config:
        extractor_config = read_json(directory / "preprocessor_config.json")
    required_options = architecture_class.REQUIRED_OPTIONS | {"sampling_rate": UPSTREAM_SAMPLE_RATE}
    unsupported = [
        f"{key}: {options[key]}"
        for options in (config, extractor_config)
        for key, required_value in required_options.items()
        if options.get(key, required_value) != required_value
    ]
    if unsupported:
        raise UserError(f"{location} uses options that voxmake does not implement: {'; '.join(unsupported)}.")
    try:
        keys = architecture_class.get_serialized_names().values()
        architecture = architecture_class.model_validate({key: config[key] for key in keys if key in config})
    except ValidationError as error:
        raise convert_validation_error(error, location) from None
    if layer_count:
        if layer_count > architecture.num_hidden_layers:
            raise UserError(
                f"{location} has {architecture.num_hidden_layers} layers. Lower model.upstream.layers."
            )
        architecture = architecture.model_copy(update={"num_hidden_layers": layer_count})
    standardizes = architecture_class is Wav2Vec2Architecture and bool(
        extractor_config.get("do_normalize", True)
    )
    return UpstreamInfo(hub_id=hub_id, standardizes=standardizes, architecture=architecture)


def read_json(path: Path) -> dict[str, Any]:
    """Return an empty dict if `path` does not exist."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError):
        raise UserError(f"{path} is corrupt. Copy it again.") from None
