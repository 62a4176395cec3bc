"""Whisper's encoder, on audio of any length. On audio that is padded to 30 s, it equals transformers'."""

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import FrontendSettings
from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import MEL_HOP_LENGTH, UPSTREAM_SAMPLE_RATE, WhisperArchitecture
from voxmake.models.nn.frontend import POWER_FLOOR, LogMel
from voxmake.models.nn.layers import make_padding_mask
from voxmake.models.nn.upstreams.base import (
    TransformersModel,
    UpstreamEncoder,
    UpstreamFamily,
    UpstreamFrontend,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Whisper's log-mels have base 10. They are raised to this far below their maximum, then shifted and scaled.
DYNAMIC_RANGE = 8.0
LOG_MEL_SCALE = 4.0


class WhisperFrontend(UpstreamFrontend):
    """Whisper's log-mels, and its two convolutions."""

    def __init__(self, model: TransformersModel, info: UpstreamInfo) -> None:
        super().__init__(model, info)
        self.log_mel = LogMel(
            FrontendSettings(
                sample_rate=UPSTREAM_SAMPLE_RATE,
                n_fft=WhisperArchitecture.FFT_SIZE,
                window=WhisperArchitecture.FFT_SIZE,
                hop=MEL_HOP_LENGTH,
                n_mels=model.config.num_mel_bins,
            )
        )
        self.conv1 = model.conv1.requires_grad_(False)
        self.conv2 = model.conv2.requires_grad_(False)

    def compute_features(self, audio: Tensor, lengths: Tensor) -> Tensor:
        # Whisper drops the last frame of each waveform.
        log_mels = self.log_mel(audio, lengths)[0][:, :-1].mT / math.log(10)
        padding_mask = make_padding_mask(lengths // MEL_HOP_LENGTH, log_mels.size(2))[:, None]
        maxima = log_mels.masked_fill(padding_mask, math.log10(POWER_FLOOR)).amax((1, 2), keepdim=True)
        x = log_mels.maximum(maxima - DYNAMIC_RANGE) / LOG_MEL_SCALE + 1
        for conv in (self.conv1, self.conv2):
            x = F.gelu(conv(x.masked_fill(padding_mask, 0.0)))
        return x.mT


class WhisperEncoder(UpstreamEncoder):
    """Whisper's layers. It has positions for only 30 s, so longer audio is encoded in separate windows."""

    def __init__(self, model: TransformersModel) -> None:
        stack = nn.ModuleDict(
            {
                "embed_positions": model.embed_positions.requires_grad_(False),
                "dropout": nn.Dropout(model.config.dropout),
                "layers": model.layers,
                "layer_norm": model.layer_norm,
            }
        )
        super().__init__(stack, model.config.d_model)

    def apply_stack(self, features: Tensor, is_valid: Tensor) -> Tensor:
        window_length = self.stack.embed_positions.num_embeddings
        indices = torch.arange(features.size(1), device=features.device)
        x = self.stack.dropout(features + self.stack.embed_positions(indices % window_length))
        attention_mask: Tensor | None = is_valid[:, None, None]
        if torch.compiler.is_exporting() or features.size(1) > window_length:
            windows = indices // window_length
            # A padded frame attends to itself, as its window may have no valid frame.
            is_visible = is_valid[:, None, None] | (indices[:, None] == indices)
            attention_mask = is_visible & (windows[:, None] == windows)
        elif features.is_cpu and is_valid.all():  # On a GPU, this test would wait for the device.
            attention_mask = None
        for layer in self.stack.layers:
            x = layer(x, attention_mask)
        return self.stack.layer_norm(x)


def _import_model_class(_model_type: str) -> "type[PreTrainedModel]":
    from transformers.models.whisper import modeling_whisper

    return modeling_whisper.WhisperEncoder


WHISPER = UpstreamFamily(
    _import_model_class,
    WhisperFrontend,
    WhisperEncoder,
    dropout_keys=("dropout",),
    disabled_keys=("encoder_layerdrop", "activation_dropout"),
    checkpoint_prefix=r"^(model\.)?encoder\.",
)
