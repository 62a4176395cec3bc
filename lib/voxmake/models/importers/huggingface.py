"""Imports transformers upstreams and CTC models, without running any code from their files."""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError

from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TextSettings
from voxmake.config.model import UPSTREAM_BLOCK, EncoderSettings, ModelSettings
from voxmake.config.upstream import UpstreamInfo, UpstreamSettings
from voxmake.config.upstream_architectures import UPSTREAM_HOP_LENGTH, UPSTREAM_SAMPLE_RATE
from voxmake.models.bundle import Bundle
from voxmake.models.importers import hub
from voxmake.models.importers.huggingface_config import read_json, read_model_info
from voxmake.models.importers.huggingface_vocabulary import (
    TOKENIZER_CONFIG_FILE,
    CtcVocabulary,
    read_ctc_vocabulary,
    select_adapter_language,
)
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.upstreams.base import TransformersModel
from voxmake.models.nn.upstreams.ctc_models import create_ctc_config, split_ctc_model
from voxmake.models.nn.upstreams.upstream import Upstream, create_transformers_config, get_family
from voxmake.text.tokenizer import WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The source id and the logit of a token that voxmake's tokenizer has and the imported model lacks.
MISSING_TOKEN = -1
MASKED_LOGIT = -1e4
PROBE_NOISE_AMPLITUDE = 1e-3


def read_upstream(
    directory: Path, hub_id: str | None, layer_count: int | None
) -> tuple[UpstreamInfo, Upstream]:
    """Load the model in `directory` without its head, keeping the lowest `layer_count` layers, or all."""
    info = read_model_info(directory, hub_id, layer_count)
    architecture, family = info.architecture, get_family(info.architecture)
    info = info.model_copy(update={"upsampling": architecture.HOP_LENGTH // UPSTREAM_HOP_LENGTH})
    model_class, config = (
        family.import_model_class(architecture.model_type),
        create_transformers_config(architecture),
    )
    return info, Upstream(
        load_transformers_model(model_class, directory, config, family.checkpoint_prefix), info
    )


def read_ctc_model(directory: Path, hub_id: str | None, language: str | None = None) -> Bundle:
    """Convert the `AutoModelForCTC` in `directory` to a bundle whose encoder is its upstream.

    `language` selects the adapter of a model that has one for each language.
    """
    from transformers import AutoModelForCTC

    adapter_language = select_adapter_language(directory, hub_id, language)
    info = read_model_info(directory, hub_id).model_copy(update={"adapter_language": adapter_language})
    vocabulary = read_ctc_vocabulary(directory, hub_id, adapter_language)
    source = load_transformers_model(
        AutoModelForCTC, directory, create_ctc_config(info.architecture, vocabulary.size)
    )
    if adapter_language:
        _load_adapter(source, directory, hub_id, adapter_language)
    parts = split_ctc_model(source)
    try:
        if max(vocabulary.ids.values()) >= len(parts.head_bias):
            raise ValueError(f"the model has only {len(parts.head_bias)} outputs")
        tokenizer, source_ids = _create_tokenizer(vocabulary, _find_blank(source, vocabulary))
    except ValueError as error:
        raise UserError(f"The tokenizer in {directory} is not a valid vocabulary: {error}.") from None
    settings = ModelSettings.from_baselines(
        upstream=UpstreamSettings.from_baselines(fetched=info),
        normalize="none",
        encoder=EncoderSettings.from_baselines(block=UPSTREAM_BLOCK),
        decoder=None,
    )
    model = AsrModel(settings, len(tokenizer)).eval()
    model.load_upstream(Upstream(parts.backbone, info).state_dict())
    is_missing = source_ids == MISSING_TOKEN
    with torch.no_grad():
        model.ctc.weight.copy_(parts.head_weight[source_ids] * ~is_missing[:, None])
        model.ctc.bias.copy_(parts.head_bias[source_ids].masked_fill(is_missing, MASKED_LOGIT))
    return Bundle(BundleSettings(text=TextSettings.from_baselines(), model=settings), tokenizer, model)


def load_transformers_model(
    model_class: type[TransformersModel],
    directory: Path,
    config: "PretrainedConfig",
    checkpoint_prefix: str | None = None,
) -> TransformersModel:
    """Read only the weights that `config` needs. The pattern `checkpoint_prefix` is cut from keys."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        model, loading_info = model_class.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            key_mapping={checkpoint_prefix: ""} if checkpoint_prefix else None,
            output_loading_info=True,
            trust_remote_code=False,
            weights_only=True,
        )
    except pickle.UnpicklingError:
        raise UserError(
            f"The weights in {directory} are corrupt, or hold more than tensors. "
            "Loading them could run code, so voxmake does not."
        ) from None
    except (OSError, RuntimeError, ValueError, EOFError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"The weights in {directory} cannot be loaded. Copy them again. ({cause})") from None
    if missing_keys := loading_info["missing_keys"]:
        raise UserError(
            f"The weights in {directory} lack {min(missing_keys)}. Check that they belong to the config."
        )
    return model


def _load_adapter(model: TransformersModel, directory: Path, hub_id: str | None, language: str) -> None:
    """Replace the adapter layers and the output layer of `model` with those of `language`."""
    file_name = f"adapter.{language}.safetensors"
    if hub_id:
        hub.download_file(hub_id, file_name)
    if not (directory / file_name).is_file():
        # The model's own weights are those of its tokenizer's language.
        if language == read_json(directory / TOKENIZER_CONFIG_FILE).get("target_lang"):
            return
        raise UserError(f"{hub_id or directory} lacks {file_name}. Copy it beside the model's weights.")
    try:
        model.load_adapter(language, use_safetensors=True, local_files_only=True)
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{directory / file_name} cannot be loaded. Copy it again. ({cause})") from None


@torch.no_grad()
def _find_blank(model: TransformersModel, vocabulary: CtcVocabulary) -> str:
    """Return the candidate that `model` finds likeliest in one second of noise, which has no words."""
    candidates = vocabulary.blank_candidates
    if len(candidates) == 1:
        return candidates[0]
    noise = torch.randn(1, UPSTREAM_SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
    mean_logits = model(PROBE_NOISE_AMPLITUDE * noise).logits[0].mean(0)
    return max(candidates, key=lambda token: mean_logits[vocabulary.ids[token]].item())


def _create_tokenizer(vocabulary: CtcVocabulary, blank: str) -> tuple[Tokenizer, torch.Tensor]:
    """Return a voxmake tokenizer, and each of its tokens' id in the source model, or `MISSING_TOKEN`."""
    ids = dict(vocabulary.ids)
    blank_id, unknown_id = ids.pop(blank), ids.pop(vocabulary.unknown_token, MISSING_TOKEN)
    source_ids = torch.tensor([blank_id, unknown_id, *ids.values(), MISSING_TOKEN])
    if vocabulary.token_type != "char":
        scores = {token: (vocabulary.scores or {}).get(token, 0.0) for token in ids}
        return Tokenizer.from_subwords(scores, vocabulary.token_type), source_ids
    delimiters = [token for token in dict.fromkeys((vocabulary.word_delimiter, " ")) if token in ids]
    # Pieces must be distinct, so a second delimiter becomes two spaces, which a transcript collapses.
    piece_by_delimiter = {token: WORD_MARK * count for count, token in enumerate(delimiters, start=1)}
    pieces = [
        piece_by_delimiter.get(token, token.lower() if vocabulary.lowercases else token) for token in ids
    ]
    return Tokenizer.from_vocabulary(pieces, "char"), source_ids
