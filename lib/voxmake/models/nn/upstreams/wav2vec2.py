"""wav2vec 2.0, and HuBERT, WavLM and UniSpeech, which share its convolutions."""

import torch
from torch import Tensor, nn

from voxmake.config.upstream import UpstreamInfo
from voxmake.config.upstream_architectures import Wav2Vec2Architecture
from voxmake.models.nn.layers import make_padding_mask, optimize_for_cpu
from voxmake.models.nn.upstreams.base import (
    TransformersModel,
    UpstreamEncoder,
    UpstreamFamily,
    UpstreamFrontend,
    import_auto_model_class,
)

# The first convolution's output is 100 times the audio's size, so it runs on this many samples at a time.
SAMPLE_CHUNK_SIZES = {"cpu": 100_000, "cuda": 4_000_000}
VARIANCE_FLOOR = 1e-7


class Wav2Vec2Frontend(UpstreamFrontend):
    """The convolutions on the waveform, and the projection of their output."""

    def __init__(self, model: TransformersModel, info: UpstreamInfo) -> None:
        super().__init__(model, info)
        self.convs = model.feature_extractor.conv_layers.requires_grad_(False)
        self.projection = model.feature_projection
        self.standardizes = info.standardizes
        optimize_for_cpu(self)

    def compute_features(self, audio: Tensor, lengths: Tensor) -> Tensor:
        if self.standardizes:
            audio = _standardize_rows(audio[:, None], lengths, VARIANCE_FLOOR)[:, 0]
        if torch.compiler.is_exporting():  # One exported graph must serve every size.
            convolved = self._apply_convolutions(audio, lengths)
        else:
            row_count = max(1, SAMPLE_CHUNK_SIZES[audio.device.type] // audio.size(1))
            chunks = zip(audio.split(row_count), lengths.split(row_count), strict=True)
            convolved = torch.cat([self._apply_convolutions(*chunk) for chunk in chunks])
        projected = self.projection(convolved)
        return projected[0] if isinstance(projected, tuple) else projected

    def _apply_convolutions(self, audio: Tensor, lengths: Tensor) -> Tensor:
        first_layer, *later_layers = self.convs
        norm = first_layer.layer_norm
        if isinstance(norm, nn.GroupNorm):
            # It normalizes over time, and would include the padding in its statistics.
            kernel_size, stride = Wav2Vec2Architecture.CONV_KERNELS[0], Wav2Vec2Architecture.CONV_STRIDES[0]
            output_lengths = (lengths - kernel_size) // stride + 1
            x = _standardize_rows(first_layer.conv(audio[:, None]), output_lengths, norm.eps)
            x = first_layer.activation(torch.addcmul(norm.bias[:, None], x, norm.weight[:, None]))
        else:
            x = first_layer(audio[:, None])
        for layer in later_layers:
            x = layer(x)
        return x.mT


class Wav2Vec2Encoder(UpstreamEncoder):
    """The module `encoder` of `model`, which takes a padding mask."""

    def __init__(self, model: TransformersModel) -> None:
        super().__init__(model.encoder, model.config.hidden_size)

    def apply_stack(self, features: Tensor, is_valid: Tensor) -> Tensor:
        # `stack` may zero its input's padding in place.
        return self.stack(features.clone(), attention_mask=is_valid)[0]


def _standardize_rows(x: Tensor, lengths: Tensor, variance_floor: float) -> Tensor:
    """Give `x` (B, channels, N) zero mean and unit variance over each row's first `lengths` (B,) values."""
    is_valid = ~make_padding_mask(lengths, x.size(2))[:, None]
    counts = lengths.clamp(min=1)[:, None, None]
    x = x.float()
    centered = (x - (x * is_valid).sum(2, keepdim=True) / counts).mul_(is_valid)
    variance = torch.linalg.vector_norm(centered, dim=2, keepdim=True).square() / counts
    return centered.mul_((variance + variance_floor).rsqrt())


WAV2VEC2 = UpstreamFamily(
    import_auto_model_class,
    Wav2Vec2Frontend,
    Wav2Vec2Encoder,
    dropout_keys=("hidden_dropout",),
    disabled_keys=("mask_time_prob", "mask_feature_prob", "layerdrop", "activation_dropout"),
)
