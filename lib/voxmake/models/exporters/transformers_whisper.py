"""Exports Whisper in transformers' format: its weights, configs, tokenizer and feature extractor."""

from pathlib import Path
from typing import Any

from safetensors.torch import save

from voxmake.config.bundle import WEIGHTS_FILE
from voxmake.config.whisper import WhisperSettings
from voxmake.models.bundle import Bundle
from voxmake.models.importers.whisper import DECODER_KEYS
from voxmake.models.nn.upstreams.upstream import create_transformers_config

# The prefix of each module's weights in `WhisperForConditionalGeneration`, by its prefix in `AsrModel`.
WEIGHT_PREFIXES = {
    "frontend.": "model.encoder.",
    "encoder.stack.": "model.encoder.",
    "whisper.": "model.decoder.",
}
# As in OpenAI's models, the first timestamp is within the first second.
MAX_INITIAL_TIMESTAMP_INDEX = 50


def write_transformers_whisper(bundle: Bundle, directory: Path) -> None:
    """Create `directory`, from which `from_pretrained` loads the model and its processor."""
    import transformers

    whisper, upstream = bundle.settings.model.whisper, bundle.settings.model.upstream
    assert whisper and upstream and upstream.fetched
    directory.mkdir()
    weights = {
        target_prefix + name.removeprefix(prefix): tensor
        for name, tensor in bundle.model.state_dict().items()
        for prefix, target_prefix in WEIGHT_PREFIXES.items()
        if name.startswith(prefix)
    }
    (directory / WEIGHTS_FILE).write_bytes(save(weights, metadata={"format": "pt"}))

    tokens = whisper.tokens
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokens.end)
    token_ids["decoder_start_token_id"] = tokens.start
    config = create_transformers_config(upstream.fetched.architecture)
    config.update({key: getattr(whisper, name) for name, key in DECODER_KEYS.items()} | token_ids)
    # The generation config has the suppressed tokens, for which this class has another model's defaults.
    config.update({"vocab_size": len(bundle.tokenizer), "begin_suppress_tokens": None})
    config.architectures = ["WhisperForConditionalGeneration"]
    config.save_pretrained(directory)
    transformers.GenerationConfig(**token_ids, **_create_generation_options(whisper)).save_pretrained(
        directory
    )

    bundle.tokenizer.save(directory)
    special_pieces = list(map(bundle.tokenizer.get_piece, range(tokens.start, tokens.no_timestamps + 1)))
    tokenizer = transformers.WhisperTokenizer.from_pretrained(directory, extra_special_tokens=special_pieces)
    tokenizer.save_pretrained(directory)
    transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins).save_pretrained(directory)


def _create_generation_options(whisper: WhisperSettings) -> dict[str, Any]:
    tokens = whisper.tokens
    options: dict[str, Any] = {
        "max_length": whisper.context_size,
        "is_multilingual": whisper.is_multilingual,
        "suppress_tokens": list(whisper.suppressed_tokens) or None,
        "begin_suppress_tokens": list(whisper.suppressed_first_tokens) or None,
        "alignment_heads": whisper.alignment_heads,
        "no_timestamps_token_id": tokens.no_timestamps,
        "prev_sot_token_id": tokens.start_of_prompt,
        "max_initial_timestamp_index": MAX_INITIAL_TIMESTAMP_INDEX,
    }
    if not whisper.is_multilingual:
        return options
    return options | {
        "lang_to_id": {f"<|{code}|>": whisper.get_language_token(code) for code in whisper.languages},
        "task_to_id": {"transcribe": tokens.transcribe, "translate": tokens.translate},
        "language": whisper.default_language,
        "task": "transcribe",
    }
