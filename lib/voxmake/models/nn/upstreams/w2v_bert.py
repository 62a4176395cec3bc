"""w2v-BERT 2.0, the speech encoder of Meta's Seamless models."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import MEL_HOP_LENGTH, UPSTREAM_SAMPLE_RATE, W2vBertArchitecture
from voxmake.models.nn.layers import optimize_for_cpu
from voxmake.models.nn.upstreams.base import (
    TransformersModel,
    UpstreamFamily,
    UpstreamFrontend,
    import_auto_model_class,
    standardize_frames,
)
from voxmake.models.nn.upstreams.wav2vec2 import WAV2VEC2, Wav2Vec2Encoder

# The constants of Kaldi's filter bank, which reads 16-bit integers.
SAMPLE_SCALE = 2**15
FFT_SIZE = 512
PREEMPHASIS = 0.97
POVEY_EXPONENT = 0.85
MIN_HZ = 20
POWER_FLOOR = torch.finfo(torch.float32).eps
VARIANCE_FLOOR = 1e-7


class W2vBertFrontend(UpstreamFrontend):
    """Kaldi's filter bank, standardized over each utterance and stacked in pairs, and its projection."""

    window: Tensor
    filters: Tensor

    def __init__(self, model: TransformersModel, info: UpstreamInfo) -> None:
        from transformers.audio_utils import mel_filter_bank

        super().__init__(model, info)
        self.projection = model.feature_projection
        filters = mel_filter_bank(
            FFT_SIZE // 2 + 1,
            W2vBertArchitecture.MEL_COUNT,
            MIN_HZ,
            UPSTREAM_SAMPLE_RATE / 2,
            UPSTREAM_SAMPLE_RATE,
            mel_scale="kaldi",
            triangularize_in_mel_space=True,
        )
        window = torch.hann_window(W2vBertArchitecture.WINDOW_LENGTH, periodic=False) ** POVEY_EXPONENT
        self.register_buffer("filters", torch.tensor(filters, dtype=torch.float32), persistent=False)
        self.register_buffer("window", SAMPLE_SCALE * window, persistent=False)
        optimize_for_cpu(self)

    def compute_features(self, audio: Tensor, lengths: Tensor) -> Tensor:
        window_length = W2vBertArchitecture.WINDOW_LENGTH
        with torch.autocast(audio.device.type, enabled=False):
            # The padding makes room for the frame that `W2vBertEncoder` repeats.
            frames = F.pad(audio, (0, self.framing.hop)).unfold(1, window_length, MEL_HOP_LENGTH)
            frames = frames - frames.mean(2, keepdim=True)
            # The window is 0 at a frame's first sample, so that one's predecessor does not matter.
            frames = (frames - PREEMPHASIS * frames.roll(1, dims=2)) * self.window
            powers = torch.view_as_real(torch.fft.rfft(frames, FFT_SIZE)).square().sum(3)
            log_mels = (powers @ self.filters).clamp(min=POWER_FLOOR).log()
            mel_lengths = (lengths - window_length) // MEL_HOP_LENGTH + 1
            log_mels = standardize_frames(log_mels, mel_lengths, VARIANCE_FLOOR, std_floor=0.0)
        return self.projection(torch.cat((log_mels[:, :-1:2], log_mels[:, 1::2]), dim=2))[0]


class W2vBertEncoder(Wav2Vec2Encoder):
    """Each row's last frame is a copy of the one before it, which leaves the best CTC path's text unchanged.

    Labels are checked before an upstream is fetched, and may need as many frames as wav2vec 2.0 has.
    """

    def apply_stack(self, features: Tensor, is_valid: Tensor) -> Tensor:
        is_computed = F.pad(is_valid[:, 1:], (0, 1))
        is_computed[:, 0] = True
        encoded = super().apply_stack(features, is_computed)
        return torch.where(is_computed[..., None], encoded, encoded.roll(1, dims=1))


W2V_BERT = UpstreamFamily(
    import_auto_model_class,
    W2vBertFrontend,
    W2vBertEncoder,
    dropout_keys=("hidden_dropout", "conformer_conv_dropout"),
    disabled_keys=WAV2VEC2.disabled_keys,
)
