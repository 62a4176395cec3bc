"""Fine-tuning: loading a pretrained model's weights under a new vocabulary, and choosing what to train."""

import logging
from collections.abc import Iterable, Sequence, Set
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from voxmake.config.training import LoraSettings, TrainSettings
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.batch_norm import MaskedBatchNorm
from voxmake.models.nn.interfaces import Component, TokenParameter
from voxmake.models.nn.lora import add_lora
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError, format_unknown_name

log = logging.getLogger(__name__)

# Token ids 0 and 1 are the blank and the unknown token, and the last id is the end of sentence.
FIRST_TOKEN_ID = 2
# The source id of a token that the pretrained model lacks.
NEW_TOKEN = -1
# An error message suggests module paths with at most this many components.
MAX_SUGGESTED_DEPTH = 3


@torch.no_grad()
def load_pretrained_weights(model: AsrModel, tokenizer: Tokenizer, source: Bundle) -> None:
    """Copy all weights of `source` to `model`, remapping per-token weights to the ids of `tokenizer`."""
    if model.whisper:  # It always keeps its tokenizer.
        model.load_state_dict(source.model.state_dict())
        return
    tokens = tokenizer.get_vocabulary()
    source_ids = _find_source_ids(tokens, source.tokenizer.get_vocabulary())
    all_source_ids = torch.tensor([*range(FIRST_TOKEN_ID), *source_ids, source.model.eos_id])

    parameter_names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    token_parameters = {parameter_names[item.parameter]: item for item in model.get_token_parameters()}
    state = source.model.state_dict()
    for name, token_parameter in token_parameters.items():
        state[name] = _remap_tokens(state[name], all_source_ids, token_parameter)
    model.load_state_dict(state)

    new_tokens = [
        token for token, source_id in zip(tokens, source_ids, strict=True) if source_id == NEW_TOKEN
    ]
    if new_tokens:
        log.info(
            "%d of %d tokens keep their weights. These get new rows in %s: %s",
            len(tokens) - len(new_tokens),
            len(tokens),
            ", ".join(token_parameters),
            " ".join(new_tokens),
        )


def select_trained_parameters(model: AsrModel, settings: TrainSettings) -> None:
    """Apply `train.freeze`, `train.top_layers` and then `train.lora`, which adapts what those leave."""
    freeze_modules(model, settings.freeze)
    if settings.top_layers:
        _freeze_lower_layers(model, settings.top_layers)
    if settings.lora:
        _adapt_layers(model, settings.lora)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("train.freeze leaves nothing to train. Name fewer modules.")


def freeze_modules(model: AsrModel, patterns: Sequence[str]) -> None:
    """Freeze the modules whose paths match `patterns`, such as `encoder.blocks.[0-5]`."""
    modules_by_path = dict(model.named_modules())
    for pattern in patterns:
        matches = [module for path, module in modules_by_path.items() if fnmatchcase(path, pattern)]
        if not matches:
            suggestions = [
                path
                for path, module in modules_by_path.items()
                if path and path.count(".") < MAX_SUGGESTED_DEPTH and list(module.parameters())
            ]
            raise UserError(f"train.freeze: {format_unknown_name('module', pattern, suggestions)}")
        _freeze(matches)


def _freeze_lower_layers(model: AsrModel, top_layer_count: int) -> None:
    """The backward pass then ends at the lowest trained layer."""
    layers = model.encoder.get_layers()
    if top_layer_count > len(layers):
        raise UserError(
            f"train.top_layers is {top_layer_count}, but the encoder has {len(layers)}. Lower it."
        )
    top_parameters = {parameter for layer in layers[-top_layer_count:] for parameter in layer.parameters()}
    _freeze(filter(None, (model.frontend, model.preencoder, model.encoder)), top_parameters)


def _adapt_layers(model: AsrModel, settings: LoraSettings) -> None:
    """Freeze the layers and all third-party components. The heads and projections around them still train."""
    layers = model.get_layers(include_pretrained=True)
    lora_parameters = {parameter for layer in layers for parameter in add_lora(layer, settings)}
    if not lora_parameters:
        raise UserError("train.freeze leaves train.lora no layer to adapt. Name fewer modules.")
    third_party = [
        child for child in model.children() if isinstance(child, Component) and child.is_pretrained
    ]
    _freeze([*layers, *third_party], lora_parameters)


def _freeze(modules: Iterable[nn.Module], excluded: Set[nn.Parameter] = frozenset()) -> None:
    """Freeze all parameters of `modules` but `excluded`, and the statistics of their batch norms."""
    for module in nn.ModuleList(modules).modules():
        for parameter in module.parameters(recurse=False):
            if parameter not in excluded:
                parameter.requires_grad_(False)
        if isinstance(module, MaskedBatchNorm):
            module.is_frozen = not module.weight.requires_grad


def _find_source_ids(tokens: Sequence[str], source_tokens: Sequence[str]) -> list[int]:
    """Return each token's id in the source vocabulary, or `NEW_TOKEN`."""
    ids = {token: token_id for token_id, token in enumerate(source_tokens, start=FIRST_TOKEN_ID)}
    # A token that the source has only in another letter case has the same pronunciation.
    lowercase_ids = {token.lower(): token_id for token, token_id in ids.items()}
    return [ids.get(token, lowercase_ids.get(token.lower(), NEW_TOKEN)) for token in tokens]


def _remap_tokens(source_weight: Tensor, source_ids: Tensor, target: TokenParameter) -> Tensor:
    """Return the slices of `source_weight` at `source_ids`, with initial values for the new tokens.

    A new embedding keeps its random initialization. Any other new slice is the mean of the source's, so that
    an untrained token does not outscore the trained ones.
    """
    source_rows = source_weight.movedim(target.token_dim, 0)
    if target.is_embedding:
        new_rows = target.parameter.movedim(target.token_dim, 0)
    else:
        new_rows = source_rows[FIRST_TOKEN_ID:-1].mean(0)
    is_known = (source_ids != NEW_TOKEN).view(-1, *[1] * (source_rows.dim() - 1))
    return torch.where(is_known, source_rows[source_ids], new_rows).movedim(0, target.token_dim)
