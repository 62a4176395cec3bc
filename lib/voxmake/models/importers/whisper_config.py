"""Reads and validates the JSON files of a Whisper model in transformers' format, without importing torch."""

from pathlib import Path
from typing import Any

from voxmake.config.upstream import UpstreamInfo
from voxmake.models.importers.hub import CONFIG_FILE
from voxmake.models.importers.huggingface_config import read_json, read_model_info
from voxmake.utils.errors import UserError

GENERATION_CONFIG_FILE = "generation_config.json"
# The options for which voxmake's decoder implements a single value.
REQUIRED_OPTIONS = {"activation_function": "gelu", "max_source_positions": 1500, "tie_word_embeddings": True}
# The importer's time and memory grow with these before it reads a weight. Each is far above large-v3's.
MAX_DECODER_SIZES = {
    "decoder_layers": 256,
    "decoder_attention_heads": 256,
    "decoder_ffn_dim": 2**16,
    "max_target_positions": 2**16,
    "vocab_size": 2**20,
}


def is_whisper_model(directory: Path) -> bool:
    return read_json(directory / CONFIG_FILE).get("model_type") == "whisper"


def read_whisper_info(directory: Path, hub_id: str | None) -> UpstreamInfo:
    """Describe the encoder. Raises UserError unless voxmake implements the decoder too."""
    location, config = hub_id or str(directory), read_json(directory / CONFIG_FILE)
    if any("Classification" in str(name) for name in config.get("architectures") or ()):
        raise UserError(
            f"{location} has no decoder, so it cannot transcribe. "
            "To train on top of it, name it as model.upstream.name."
        )
    unsupported = [
        f"{key}: {config[key]}" for key, value in REQUIRED_OPTIONS.items() if config.get(key, value) != value
    ]
    if unsupported:
        raise UserError(f"{location} uses options that voxmake does not implement: {'; '.join(unsupported)}.")
    for key, max_size in MAX_DECODER_SIZES.items():
        if type(size := config.get(key, 1)) is not int or not 1 <= size <= max_size:
            raise UserError(
                f"{location} has {key}: {size!r} in {CONFIG_FILE}, which must be an integer from 1 to "
                f"{max_size}. Restore the model's original file."
            )
    return read_model_info(directory, hub_id)


def read_generation_options(directory: Path) -> dict[str, Any]:
    """An early checkpoint has no file of its own for them, and keeps them in its config."""
    return read_json(directory / GENERATION_CONFIG_FILE) or read_json(directory / CONFIG_FILE)
