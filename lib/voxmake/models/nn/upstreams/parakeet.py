"""Parakeet's encoder, NVIDIA's FastConformer, which outputs a frame every 80 ms."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import FrontendSettings
from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import MEL_HOP_LENGTH, UPSTREAM_SAMPLE_RATE, ParakeetArchitecture
from voxmake.models.nn.frontend import create_mel_filters
from voxmake.models.nn.layers import encode_positions, make_padding_mask, optimize_for_cpu
from voxmake.models.nn.upstreams.base import (
    TransformersModel,
    UpstreamEncoder,
    UpstreamFamily,
    UpstreamFrontend,
    import_auto_model_class,
    standardize_frames,
)

POWER_OFFSET = 2**-24
STD_FLOOR = 1e-5


class ParakeetFrontend(UpstreamFrontend):
    """NeMo's log-mels, standardized over each utterance, and the subsampling convolutions."""

    window: Tensor
    filters: Tensor

    def __init__(self, model: TransformersModel, info: UpstreamInfo) -> None:
        super().__init__(model, info)
        self.subsampling = model.subsampling.requires_grad_(False)
        settings = FrontendSettings.from_baselines(
            sample_rate=UPSTREAM_SAMPLE_RATE,
            n_fft=ParakeetArchitecture.FFT_SIZE,
            n_mels=model.config.num_mel_bins,
        )
        window = torch.hann_window(ParakeetArchitecture.WINDOW_LENGTH, periodic=False)
        self.register_buffer("filters", create_mel_filters(settings).float(), persistent=False)
        self.register_buffer("window", window, persistent=False)
        optimize_for_cpu(self)

    def compute_features(self, audio: Tensor, lengths: Tensor) -> Tensor:
        mel_lengths = lengths // MEL_HOP_LENGTH
        with torch.autocast(audio.device.type, enabled=False):
            audio = audio - ParakeetArchitecture.PREEMPHASIS * F.pad(audio[:, :-1], (1, 0))
            spectrum = torch.stft(
                audio.masked_fill(make_padding_mask(lengths, audio.size(1)), 0.0),
                ParakeetArchitecture.FFT_SIZE,
                MEL_HOP_LENGTH,
                ParakeetArchitecture.WINDOW_LENGTH,
                self.window,
                pad_mode="constant",
                return_complex=True,
            )
            # NeMo drops the last frame of each waveform.
            powers = torch.view_as_real(spectrum)[:, :, :-1].square().sum(3).mT
            log_mels = (powers @ self.filters + POWER_OFFSET).log()
            log_mels = standardize_frames(log_mels, mel_lengths, variance_floor=0.0, std_floor=STD_FLOOR)
        return self.subsampling(log_mels, ~make_padding_mask(mel_lengths, log_mels.size(1)))


class ParakeetEncoder(UpstreamEncoder):
    def __init__(self, model: TransformersModel) -> None:
        stack = nn.ModuleDict({"dropout": nn.Dropout(model.config.dropout), "layers": model.layers})
        super().__init__(stack, model.config.hidden_size)
        self.input_scale: float = model.input_scale
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Batch norm keeps its pretrained statistics, as those of a batch would include the padding."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.eval()
        return self

    def apply_stack(self, features: Tensor, is_valid: Tensor) -> Tensor:
        row_count, frame_count, hidden_size = features.shape
        offsets = torch.arange(frame_count - 1, -frame_count, -1, device=features.device)
        positions = encode_positions(offsets, hidden_size).expand(row_count, -1, -1)
        x = self.stack.dropout(features * self.input_scale)
        for layer in self.stack.layers:
            x = layer(x, attention_mask=is_valid[:, None, None], position_embeddings=positions)
        return x


PARAKEET = UpstreamFamily(
    import_auto_model_class,
    ParakeetFrontend,
    ParakeetEncoder,
    dropout_keys=("dropout",),
    disabled_keys=("layerdrop", "activation_dropout"),
)
