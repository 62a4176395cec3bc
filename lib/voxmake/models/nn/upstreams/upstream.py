"""Builds an upstream of any family, and the front end that sums a frozen one's hidden states."""

from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from voxmake.config.model import Framing
from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import (
    ParakeetArchitecture,
    UpstreamArchitecture,
    W2vBertArchitecture,
    Wav2Vec2Architecture,
    WhisperArchitecture,
)
from voxmake.models.nn.interfaces import Frontend
from voxmake.models.nn.layers import make_padding_mask
from voxmake.models.nn.upstreams.base import (
    TransformersModel,
    UpstreamEncoder,
    UpstreamFamily,
    UpstreamFrontend,
)
from voxmake.models.nn.upstreams.parakeet import PARAKEET
from voxmake.models.nn.upstreams.w2v_bert import W2V_BERT
from voxmake.models.nn.upstreams.wav2vec2 import WAV2VEC2
from voxmake.models.nn.upstreams.whisper import WHISPER

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_FAMILIES: dict[type[UpstreamArchitecture], UpstreamFamily] = {
    Wav2Vec2Architecture: WAV2VEC2,
    WhisperArchitecture: WHISPER,
    W2vBertArchitecture: W2V_BERT,
    ParakeetArchitecture: PARAKEET,
}


def get_family(architecture: UpstreamArchitecture) -> UpstreamFamily:
    return _FAMILIES[type(architecture)]


def create_transformers_config(
    architecture: UpstreamArchitecture, dropout: float = 0.0, attention_dropout: float = 0.0
) -> "PretrainedConfig":
    from transformers import AutoConfig

    family = get_family(architecture)
    options: dict[str, Any] = architecture.model_dump(mode="json")
    options |= dict.fromkeys(family.disabled_keys, 0.0) | dict.fromkeys(family.dropout_keys, dropout)
    return AutoConfig.for_model(**options, attention_dropout=attention_dropout)


def create_empty_frontend(info: UpstreamInfo) -> UpstreamFrontend:
    """Construct the module with uninitialized weights."""
    # The layers are discarded, so the minimum suffices.
    architecture = info.architecture.model_copy(update={"num_hidden_layers": 1})
    return get_family(architecture).create_frontend(_create_empty_model(architecture), info)


def create_empty_encoder(info: UpstreamInfo, dropout: float, attention_dropout: float) -> UpstreamEncoder:
    """Construct the module with uninitialized weights."""
    model = _create_empty_model(info.architecture, dropout, attention_dropout)
    return get_family(info.architecture).create_encoder(model)


def _create_empty_model(
    architecture: UpstreamArchitecture, dropout: float = 0.0, attention_dropout: float = 0.0
) -> TransformersModel:
    """Leave the weights uninitialized: they are about to be loaded, and random ones would take seconds."""
    model_class = get_family(architecture).import_model_class(architecture.model_type)
    with torch.device("meta"):
        model = model_class(create_transformers_config(architecture, dropout, attention_dropout))
    return model.to_empty(device="cpu")


class Upstream(nn.Module):
    """A whole upstream as a frozen feature extractor. Its state dict is the format of stored upstreams.

    Args:
        model: The transformers model, whose modules this one shares.
        info: Its description.
        summed_layers: The number of hidden states to output, from the top, or None for all.
    """

    def __init__(
        self, model: TransformersModel, info: UpstreamInfo, summed_layers: int | None = None
    ) -> None:
        super().__init__()
        family = get_family(info.architecture)
        self.frontend = family.create_frontend(model, info)
        self.encoder = family.create_encoder(model)
        self.framing = self.frontend.framing
        self.frame_shape = info.count_hidden_states(summed_layers), self.encoder.output_size

    @classmethod
    def create_empty(cls, info: UpstreamInfo, summed_layers: int | None = None) -> Self:
        """Construct the module with uninitialized weights."""
        return cls(_create_empty_model(info.architecture), info, summed_layers)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, as a frozen model applies no dropout."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map waveforms (B, N) and lengths (B,) to hidden states (B, T, *frame_shape)."""
        features, feature_lengths = self.frontend(audio, lengths)
        return self.encoder.compute_hidden_states(features, feature_lengths, self.frame_shape[0])


class WeightedLayerSum(Frontend):
    """A learned weighted mean of a frozen upstream's hidden states."""

    def __init__(self, frame_shape: tuple[int, int], framing: Framing) -> None:
        super().__init__()
        state_count, self.output_size = frame_shape
        self.weights = nn.Parameter(torch.zeros(state_count))
        self.framing = framing

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map the output of `Upstream` and sample counts (B,) to (B, T, hidden_size) and (B,)."""
        feature_lengths = self.framing.count_feature_frames(lengths).clamp(min=0)
        # In half precision, a small update of `weights` would be lost to rounding.
        with torch.autocast(inputs.device.type, enabled=False):
            layer_weights = self.weights.softmax(0).expand(*inputs.shape[:2], 1, -1)
            features = (layer_weights @ inputs.float())[:, :, 0]
        padding_mask = make_padding_mask(feature_lengths, features.size(1))
        return features.masked_fill(padding_mask[..., None], 0.0), feature_lengths

    def forward_cached(self, cached_features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self(cached_features, lengths)
