"""The log-mel front end, and feature normalization."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import FrontendSettings, ModelSettings
from voxmake.models.nn.interfaces import Frontend
from voxmake.models.nn.layers import make_padding_mask

POWER_FLOOR = 1e-10
# Only a bin that holds digital silence throughout has a lower standard deviation.
STD_FLOOR = 1e-3
# Slaney's mel scale is linear up to this point, and logarithmic above it.
MIN_LOG_HZ, MIN_LOG_MEL = 1000.0, 15.0
LOG_STEP = math.log(6.4) / 27

# The constants of `SpeechMeanNorm`, on which trained weights depend. Levels are in nats, of 4.34 dB each.
# A sound must last this many frames to count towards the speech level, which excludes clicks.
MIN_SUSTAINED_FRAMES = 9
# A frame is loud within LOUD_RANGE below the speech level, and silent beyond AUDIBLE_RANGE. Both thresholds
# are sigmoids with the given scale, so that rounding cannot flip a frame.
LOUD_RANGE, LOUD_SCALE = 2.5, 0.35
AUDIBLE_RANGE, AUDIBLE_SCALE = 12.0, 0.7
# Frames this near a loud one count as speech. Without the pauses, a short utterance's mean is its vowels'.
MARGIN_FRAMES = 30
# Digital silence is raised to this normalized value, which is below the pauses of a quiet recording.
NORMALIZED_FLOOR = -9.0
# Far below the energy of digital silence, so that a padded frame has no weight.
PADDING_ENERGY = -100.0


class LogMel(Frontend):
    """Log-mel filter bank features that match ESPnet's default front end."""

    window: Tensor
    filters: Tensor

    def __init__(self, settings: FrontendSettings) -> None:
        super().__init__()
        self.settings = settings
        self.output_size = settings.n_mels
        filters = create_mel_filters(settings).float()
        # Each row is repeated, so that one matrix product also adds the squared real and imaginary parts.
        self.register_buffer("filters", filters.repeat_interleave(2, dim=0), persistent=False)
        self.register_buffer("window", torch.hann_window(settings.window), persistent=False)

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map waveforms (B, N) and lengths (B,) to (B, T, n_mels), zero where padded, and (B,)."""
        settings = self.settings
        with torch.autocast(inputs.device.type, enabled=False):
            spectrum = torch.stft(
                _pad_by_reflection(inputs, lengths, settings.n_fft // 2),
                settings.n_fft,
                settings.hop,
                settings.window,
                self.window,
                center=False,
                return_complex=True,
            ).transpose(1, 2)
            squares = torch.view_as_real(spectrum).flatten(2).square_()
            features = (squares @ self.filters).clamp_(min=POWER_FLOOR).log_()
        feature_lengths = settings.count_frames(lengths)
        padding_mask = make_padding_mask(feature_lengths, features.size(1))
        return features.masked_fill_(padding_mask[..., None], 0.0), feature_lengths

    def forward_cached(self, cached_features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return cached_features, self.settings.count_frames(lengths)


def create_mel_filters(settings: FrontendSettings) -> Tensor:
    """Return triangular filters of equal area, (n_fft / 2 + 1, n_mels).

    torchaudio computes its filters in float32, which leaves them 100 times further from ESPnet's.
    """
    max_hz = settings.sample_rate / 2
    max_mel = MIN_LOG_MEL * min(max_hz / MIN_LOG_HZ, 1) + max(math.log(max_hz / MIN_LOG_HZ), 0) / LOG_STEP
    mels = torch.linspace(0, max_mel, settings.n_mels + 2, dtype=torch.float64)
    edges_hz = MIN_LOG_HZ * torch.where(
        mels < MIN_LOG_MEL, mels / MIN_LOG_MEL, ((mels - MIN_LOG_MEL) * LOG_STEP).exp()
    )
    low, peak, high = edges_hz[:-2], edges_hz[1:-1], edges_hz[2:]
    bins_hz = torch.linspace(0, max_hz, settings.n_fft // 2 + 1, dtype=torch.float64)[:, None]
    heights = torch.minimum((bins_hz - low) / (peak - low), (high - bins_hz) / (high - peak))
    return heights.clamp(min=0) * 2 / (high - low)


def _pad_by_reflection(audio: Tensor, lengths: Tensor, padding: int) -> Tensor:
    """Reflect each waveform at its own end. `torch.stft` would reflect at the end of the padded batch."""
    padded = F.pad(audio, (padding, padding))
    offsets = torch.arange(padding, device=audio.device)
    last_indices = (lengths[:, None] - 1).clamp(min=0)
    padded[:, :padding] = audio.gather(1, torch.minimum(padding - offsets, last_indices))
    tails = audio.gather(1, (last_indices - 1 - offsets).clamp(min=0))
    return padded.scatter_(1, padding + last_indices + 1 + offsets, tails)


class GlobalNorm(nn.Module):
    """Standardizes each feature with the training set's mean and standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_size))
        self.register_buffer("std", torch.ones(feature_size))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized `features` (B, T, F), and the normalized value of a raw feature of 0."""
        return (features - self.mean) / self.std, -self.mean / self.std


class NormalizationPrior(NamedTuple):
    """Statistics of other speech, which `UtteranceNorm` interpolates with each utterance's own."""

    mean: Tensor  # (B, 1, F)
    variance: Tensor  # (B, 1, F)
    weight: Tensor  # (B, 1, 1), from 0 to 1


class UtteranceNorm(nn.Module):
    """Subtracts each utterance's mean from each feature, and optionally divides by its standard deviation."""

    def __init__(self, normalizes_variance: bool) -> None:
        super().__init__()
        self.normalizes_variance = normalizes_variance

    def forward(
        self, features: Tensor, lengths: Tensor, prior: NormalizationPrior | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `GlobalNorm.forward`. `features` must be zero where padded."""
        frame_counts = lengths.clamp(min=1)[:, None, None]
        mean = features.sum(1, keepdim=True) / frame_counts
        if prior:
            mean = mean.lerp(prior.mean, prior.weight)
        if not self.normalizes_variance:
            return features - mean, -mean
        centered = (features - mean).masked_fill(make_padding_mask(lengths, features.size(1))[..., None], 0.0)
        variance = centered.square().sum(1, keepdim=True) / frame_counts
        if prior:
            variance = variance.lerp(prior.variance, prior.weight)
        std = variance.clamp(min=STD_FLOOR**2).sqrt()
        return centered / std, -mean / std


class SpeechMeanNorm(nn.Module):
    """Subtracts the mean of each utterance's speech frames, however much silence or quiet noise it has."""

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """As `GlobalNorm.forward`. `features` must be log-mels."""
        weights = _compute_speech_weights(features, lengths)[..., None]
        # The loudest frame's weight is nearly 1, so the limit only applies to an empty row.
        mean = (features * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=0.5)
        return (features - mean).clamp(min=NORMALIZED_FLOOR), -mean


def _compute_speech_weights(log_mels: Tensor, lengths: Tensor) -> Tensor:
    """Return (B, T): about 1 for a frame that is near a loud frame and not silent, and otherwise about 0."""
    padding_mask = make_padding_mask(lengths, log_mels.size(1))
    energies = log_mels.logsumexp(2).masked_fill(padding_mask, PADDING_ENERGY)
    levels = energies - _compute_speech_level(energies)
    loudness = ((levels + LOUD_RANGE) / LOUD_SCALE).sigmoid().masked_fill(padding_mask, 0.0)
    nearby_loudness = F.max_pool1d(loudness[:, None], 2 * MARGIN_FRAMES + 1, 1, MARGIN_FRAMES)[:, 0]
    audibility = ((levels + AUDIBLE_RANGE) / AUDIBLE_SCALE).sigmoid().masked_fill(padding_mask, 0.0)
    return nearby_loudness * audibility


def _compute_speech_level(energies: Tensor) -> Tensor:
    """Map log energies (B, T) to (B, 1): their mean after a minimum filter, weighted by energy."""
    radius = MIN_SUSTAINED_FRAMES // 2
    padded = F.pad(energies, (radius, radius), value=PADDING_ENERGY)
    sustained = -F.max_pool1d(-padded[:, None], MIN_SUSTAINED_FRAMES, stride=1)[:, 0]
    return (sustained.softmax(1) * sustained).sum(1, keepdim=True)


def create_normalizer(settings: ModelSettings, feature_size: int) -> nn.Module:
    if settings.normalize_over == "speech":
        return SpeechMeanNorm()
    # A `GlobalNorm` is the identity until statistics are loaded into it.
    if settings.normalize in ("global", "none"):
        return GlobalNorm(feature_size)
    return UtteranceNorm(normalizes_variance=settings.normalize == "utterance_variance")
