"""Imports a Whisper model in transformers' format, without running any code from its files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers
from pydantic import ValidationError

from voxmake.config.base import convert_validation_error
from voxmake.config.bundle import WHISPER_TOKENIZER_FILE, BundleSettings
from voxmake.config.data import TextSettings
from voxmake.config.model import UPSTREAM_BLOCK, EncoderSettings, ModelSettings
from voxmake.config.upstream import UpstreamSettings
from voxmake.config.whisper import WhisperSettings
from voxmake.models.bundle import Bundle
from voxmake.models.importers.hub import CONFIG_FILE
from voxmake.models.importers.huggingface import load_transformers_model
from voxmake.models.importers.huggingface_config import read_json
from voxmake.models.importers.whisper_config import read_generation_options, read_whisper_info
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.upstreams.upstream import Upstream, create_transformers_config
from voxmake.text.whisper_tokenizer import WhisperTokenizer, find_language_code
from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The key in a transformers config of each size in `WhisperSettings`.
DECODER_KEYS = {
    "layer_count": "decoder_layers",
    "head_count": "decoder_attention_heads",
    "ffn_size": "decoder_ffn_dim",
    "context_size": "max_target_positions",
}
# An English-only model has one token fewer.
MIN_MULTILINGUAL_VOCAB_SIZE = 51865
TIMESTAMP_STEP_S = 0.02
TRANSLATE_PIECE, NO_TIMESTAMPS_PIECE = "<|translate|>", "<|notimestamps|>"


def read_whisper_model(directory: Path, hub_id: str | None) -> Bundle:
    """Convert the model in `directory` to a bundle whose encoder is its upstream."""
    from transformers import WhisperModel

    location, info = hub_id or str(directory), read_whisper_info(directory, hub_id)
    config, options = create_transformers_config(info.architecture), read_json(directory / CONFIG_FILE)
    config.update({key: options[key] for key in (*DECODER_KEYS.values(), "vocab_size") if key in options})
    config.pad_token_id = None
    tokenizer = _read_tokenizer(directory, config.vocab_size, location)
    try:
        whisper = _create_settings(config, read_generation_options(directory), tokenizer)
    except ValidationError as error:
        raise convert_validation_error(error, location) from None
    if tokenizer.get_piece(whisper.tokens.no_timestamps) != NO_TIMESTAMPS_PIECE:
        raise UserError(
            f"The special tokens of {location} are not Whisper's. Restore its original tokenizer."
        )
    settings = ModelSettings.from_baselines(
        upstream=UpstreamSettings.from_baselines(fetched=info),
        normalize="none",
        encoder=EncoderSettings.from_baselines(block=UPSTREAM_BLOCK, dropout=0, attention_dropout=0),
        decoder=None,
        whisper=whisper,
    )
    source = load_transformers_model(WhisperModel, directory, config)
    model = AsrModel(settings, len(tokenizer)).eval()
    state = Upstream(source.encoder, info).state_dict() | source.decoder.state_dict(prefix="whisper.")
    # The weights are not copied, so that a large model is in memory only once.
    model.load_state_dict(model.normalize.state_dict(prefix="normalize.") | state, assign=True)
    return Bundle(BundleSettings(text=TextSettings.from_baselines(), model=settings), tokenizer, model)


def _read_tokenizer(directory: Path, vocab_size: int, location: str) -> WhisperTokenizer:
    try:
        backend = _load_tokenizer_backend(directory)
        # Older tokenizers omit the timestamps, for which the model has embeddings.
        if backend.id_to_token(backend.get_vocab_size() - 1) == NO_TIMESTAMPS_PIECE:
            indices = range(vocab_size - backend.get_vocab_size())
            backend.add_tokens([f"<|{index * TIMESTAMP_STEP_S:.2f}|>" for index in indices])
        tokenizer = WhisperTokenizer(backend.to_str().encode())
    except Exception as error:  # The tokenizers library raises no more specific class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"The tokenizer of {location} cannot be loaded. Copy it again. ({cause})") from None
    if len(tokenizer) != vocab_size:
        raise UserError(
            f"{location} has {vocab_size} embeddings, but its tokenizer has {len(tokenizer)} tokens. "
            f"Copy {WHISPER_TOKENIZER_FILE} from the model that it was trained from."
        )
    return tokenizer


def _load_tokenizer_backend(directory: Path) -> tokenizers.Tokenizer:
    if (directory / WHISPER_TOKENIZER_FILE).is_file():
        return tokenizers.Tokenizer.from_file(str(directory / WHISPER_TOKENIZER_FILE))
    import transformers

    # This converts vocab.json and merges.txt.
    return transformers.WhisperTokenizer.from_pretrained(directory).backend_tokenizer


def _create_settings(
    config: "PretrainedConfig", generation: dict[str, Any], tokenizer: WhisperTokenizer
) -> WhisperSettings:
    special_pieces = list(map(tokenizer.get_piece, range(tokenizer.text_token_count + 2, len(tokenizer))))
    language_count = special_pieces.index(TRANSLATE_PIECE) if TRANSLATE_PIECE in special_pieces else 0
    languages = [piece.strip("<|>") for piece in special_pieces[:language_count]]
    is_multilingual = generation.get("is_multilingual", config.vocab_size >= MIN_MULTILINGUAL_VOCAB_SIZE)
    language_name = generation.get("language") or _find_forced_piece(generation, tokenizer)
    language = find_language_code(str(language_name), languages)
    return WhisperSettings(
        **{name: getattr(config, key) for name, key in DECODER_KEYS.items()},
        text_token_count=tokenizer.text_token_count,
        languages=tuple(languages),
        is_multilingual=is_multilingual,
        suppressed_tokens=generation.get("suppress_tokens") or (),
        suppressed_first_tokens=generation.get("begin_suppress_tokens") or (),
        alignment_heads=_select_alignment_heads(config, generation.get("alignment_heads")),
        default_language=language if is_multilingual else None,
        is_finetuned=False,
    )


def _find_forced_piece(generation: dict[str, Any], tokenizer: WhisperTokenizer) -> str | None:
    """An older checkpoint names its language only as the token at position 1 of `forced_decoder_ids`."""
    match generation.get("forced_decoder_ids"):
        case [[1, int(token)], *_] if 0 <= token < len(tokenizer):
            return tokenizer.get_piece(token)
    return None


def _select_alignment_heads(config: "PretrainedConfig", listed_heads: object) -> tuple[tuple[int, int], ...]:
    """A distilled model may list its teacher's heads. Without a valid list, the upper layers' heads serve."""
    layer_count, head_count = config.decoder_layers, config.decoder_attention_heads
    heads = [(layer, head) for layer in range(layer_count) for head in range(head_count)]
    if listed_heads and isinstance(listed_heads, list):
        valid_heads = [head for head in heads if list(head) in listed_heads]
        if len(valid_heads) == len(listed_heads):
            return tuple(valid_heads)
    return tuple(heads[layer_count // 2 * head_count :])
