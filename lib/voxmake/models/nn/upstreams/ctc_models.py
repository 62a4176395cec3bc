"""The layout of transformers' CTC models, which differs between Parakeet and the other families."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from voxmake.config.upstream_architectures import ParakeetArchitecture, UpstreamArchitecture
from voxmake.models.nn.upstreams.base import TransformersModel
from voxmake.models.nn.upstreams.upstream import create_transformers_config

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class CtcModelParts(NamedTuple):
    """The tensors share their memory with the model's parameters."""

    backbone: TransformersModel  # what `Upstream` wraps
    head_weight: Tensor  # (V, hidden_size)
    head_bias: Tensor  # (V,)


def create_ctc_config(architecture: UpstreamArchitecture, vocab_size: int) -> "PretrainedConfig":
    """Return the config of an `AutoModelForCTC`. Its `pad_token_id`, the blank of its loss, is 0."""
    from transformers import ParakeetCTCConfig

    config = create_transformers_config(architecture)
    if isinstance(architecture, ParakeetArchitecture):
        config = ParakeetCTCConfig(encoder_config=config)
    config.vocab_size, config.pad_token_id = vocab_size, 0
    return config


def split_ctc_model(model: TransformersModel) -> CtcModelParts:
    if hasattr(model, "ctc_head"):  # Parakeet's is a convolution of width 1.
        return CtcModelParts(model.encoder, model.ctc_head.weight.data[:, :, 0], model.ctc_head.bias.data)
    return CtcModelParts(model.base_model, model.lm_head.weight.data, model.lm_head.bias.data)
