"""SpecAugment and related augmentations, sampled for each utterance and applied to a whole batch at once.

`lengths` (B,) counts each row's feature frames. The order of the random draws is part of a trained result.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.config.training import AugmentSettings
from voxmake.data.resampling import resample_features
from voxmake.models.nn.cpu_kernels import is_eager_on_cpu
from voxmake.models.nn.layers import make_padding_mask
from voxmake.utils.thread_generator import get_thread_generator

# Levels relative to the power of the speech.
REVERB_DB_RANGE = (-12.0, 3.0)
NOISE_DB_RANGE = (-25.0, -5.0)
# The reverberation decays by 60 dB in this many frames.
RT60_FRAMES_RANGE = (10.0, 80.0)
# The probability that the noise is another utterance of the batch.
BABBLE_PROBABILITY = 0.3


@dataclass(frozen=True)
class FeatureAugment:
    settings: AugmentSettings
    # (B,), true for a row into which no other utterance may be mixed. None if there is no such row.
    is_non_speech: Tensor | None = None

    def add_reverb_and_noise(self, log_mels: Tensor, lengths: Tensor) -> Tensor:
        """Augment unnormalised log-mels (B, T, n_mels).

        Adding to each band's power needs no noise recordings and no second Fourier transform.
        """
        settings = self.settings
        if not (settings.reverberation or settings.noise):
            return log_mels
        is_valid = ~make_padding_mask(lengths, log_mels.size(1))[..., None]
        power = log_mels.exp()
        if settings.reverberation:
            reverb = _sample_reverb(log_mels, lengths)
            power = power + reverb * _sample_power_ratio(lengths, REVERB_DB_RANGE, settings.reverberation)
        if settings.noise:
            noise = _sample_noise(power, lengths, self._get_rows_to_mix(power, lengths))
            signal_sum = (power * is_valid).sum((1, 2), keepdim=True)
            noise_sum = (noise * is_valid).sum((1, 2), keepdim=True)
            power_ratio = _sample_power_ratio(lengths, NOISE_DB_RANGE, settings.noise)
            power = power + noise * (signal_sum / noise_sum * power_ratio)
        return torch.where(is_valid, power.log(), 0.0)

    def __call__(self, features: Tensor, lengths: Tensor, normalized_zero: Tensor) -> tuple[Tensor, Tensor]:
        """Augment normalised features (B, T, n_mels), and return them with their new lengths.

        `normalized_zero` is the value that normalisation gives a log-mel of 0.
        """
        settings = self.settings
        if settings.time_warp or settings.time_stretch or settings.frequency_warp:
            features, lengths = self._warp_features(features, lengths)
        if settings.contrast:
            features = features * (1 + _sample_symmetric(lengths, settings.contrast))[..., None]
        if settings.blend:
            blend_weights = settings.blend * _sample_uniform(lengths)[..., None]
            features = features.lerp(self._get_rows_to_mix(features, lengths), blend_weights)
        if settings.gain or settings.tilt:
            slope = torch.linspace(-1, 1, features.size(2), device=features.device)
            gain = _sample_symmetric(lengths, settings.gain)
            tilt = _sample_symmetric(lengths, settings.tilt)
            features = features + (gain + tilt * slope)[:, None]
        mask = self._sample_mask(features, lengths)
        fill_value = normalized_zero if settings.mask_with == "zero" else torch.zeros_like(normalized_zero)
        return torch.where(mask, fill_value, features), lengths

    def _get_rows_to_mix(self, features: Tensor, lengths: Tensor) -> Tensor:
        """A non-speech row gets itself, as unlabelled speech in it would teach deletions in noise."""
        previous_rows = _get_previous_rows(features, lengths)
        if self.is_non_speech is None:
            return previous_rows
        return torch.where(self.is_non_speech[:, None, None], features, previous_rows)

    def _sample_mask(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Return (B, T, n_mels), true within SpecAugment's frequency masks and time masks."""
        settings = self.settings
        _, frame_count, n_mels = features.shape
        bin_counts = torch.full_like(lengths, n_mels)
        max_bins = bin_counts.clamp(max=settings.frequency_mask_bins)
        frequency_mask = _sample_spans(settings.frequency_masks, max_bins, bin_counts, n_mels)
        if settings.time_mask_frames:
            max_frames = lengths.clamp(max=settings.time_mask_frames)
        else:
            max_frames = (lengths * settings.time_mask_share).floor()
        time_mask = _sample_spans(settings.time_masks, max_frames, lengths, frame_count)
        return frequency_mask[:, None] | time_mask[..., None]

    def _warp_features(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Stretch time, and warp time and frequency, in one bicubic resampling."""
        settings = self.settings
        _, frame_count, n_mels = features.shape
        old_lengths = lengths[:, None]
        new_lengths = (old_lengths * (1 + _sample_symmetric(lengths, settings.time_stretch))).ceil()
        new_frame_count = math.ceil(frame_count * (1 + settings.time_stretch))
        if is_eager_on_cpu(features):  # Reading the lengths does not stall a CPU.
            new_frame_count = min(new_frame_count, int(new_lengths.max()))
        # Positions are those of cell centres, so that a cell's edges are integers.
        times = (torch.arange(new_frame_count, device=features.device) + 0.5) * old_lengths / new_lengths
        if settings.time_warp:
            window = settings.time_warp
            center = window + (_sample_uniform(lengths) * (old_lengths - 2 * window)).floor()
            new_center = center - window + 1 + (_sample_uniform(lengths) * (2 * window - 1)).floor()
            left = times * center / new_center
            right = center + (times - new_center) * (old_lengths - center) / (old_lengths - new_center)
            times = torch.where(old_lengths > 2 * window, torch.where(times < new_center, left, right), times)
        times = torch.minimum(times, old_lengths - 0.5)
        bins = torch.arange(n_mels, device=features.device) + 0.5
        bins = bins * (1 + _sample_symmetric(lengths, settings.frequency_warp))
        return resample_features(features, times, bins), new_lengths[:, 0].long().clamp(max=new_frame_count)


def _sample_reverb(log_mels: Tensor, lengths: Tensor) -> Tensor:
    """Return (B, T, n_mels): the exponential moving average of the power, at a random decay rate."""
    decay_rate = (math.log(1e6) / _sample_range(lengths, RT60_FRAMES_RANGE))[..., None]
    log_decay = decay_rate * torch.arange(log_mels.size(1), device=lengths.device)[:, None]
    return ((log_mels + log_decay).logcumsumexp(1) - log_decay).exp() * -(-decay_rate).expm1()


def _sample_noise(power: Tensor, lengths: Tensor, babble: Tensor) -> Tensor:
    """Return (B, T, n_mels): the power of `babble`, or noise with a random spectrum and envelope."""
    _, frame_count, n_mels = power.shape
    spectrum = _sample_curve(lengths, n_mels, 6) * 3 - torch.linspace(0, 4, n_mels, device=lengths.device)
    envelope = _sample_curve(lengths, frame_count, 24) * 2 * _sample_uniform(lengths)
    jitter = torch.rand(power.shape, generator=get_thread_generator(), device=power.device)
    colored_noise = (spectrum[:, None] + envelope[..., None] + 2 * jitter).exp()
    is_babble = (_sample_uniform(lengths) < BABBLE_PROBABILITY) & ((lengths > 1).sum() > 1)
    return torch.where(is_babble[..., None], babble, colored_noise)


def _sample_curve(like: Tensor, size: int, knot_count: int) -> Tensor:
    """Return (B, size): piecewise linear curves between -1 and 1."""
    knots = 2 * _sample_uniform(like, knot_count)[:, None] - 1
    return F.interpolate(knots, size, mode="linear", align_corners=True)[:, 0]


def _sample_power_ratio(like: Tensor, db_range: tuple[float, float], probability: float) -> Tensor:
    """Return (B, 1, 1): with `probability` a power ratio within `db_range`, and otherwise 0."""
    return (10 ** (_sample_range(like, db_range) / 10) * (_sample_uniform(like) < probability))[..., None]


def _get_previous_rows(features: Tensor, lengths: Tensor) -> Tensor:
    """Return the row before each row, repeated where it is too short, so that its padding is never read."""
    times = torch.arange(features.size(1), device=lengths.device) % lengths.clamp(min=1)[:, None]
    rows = torch.arange(len(lengths), device=lengths.device)
    # Empty rows come last and have one frame. They are never selected.
    row_count = ((rows + 1) * (lengths > 1)).max().clamp(min=1)
    previous_rows = (rows - 1) % row_count
    return features[previous_rows[:, None], times[previous_rows]]


def _sample_uniform(like: Tensor, count: int = 1) -> Tensor:
    """Return (B, count) in [0, 1). `like` gives B and the device."""
    return torch.rand(len(like), count, generator=get_thread_generator(), device=like.device)


def _sample_range(like: Tensor, bounds: tuple[float, float]) -> Tensor:
    return bounds[0] + (bounds[1] - bounds[0]) * _sample_uniform(like)


def _sample_symmetric(like: Tensor, bound: float) -> Tensor:
    return (2 * _sample_uniform(like) - 1) * bound


def _sample_spans(count: int, width_limits: Tensor, lengths: Tensor, size: int) -> Tensor:
    """Return (B, size), true inside `count` random spans that are narrower than `width_limits`."""
    widths = (_sample_uniform(lengths, count) * width_limits[:, None]).floor()
    starts = (_sample_uniform(lengths, count) * (lengths[:, None] - widths + 1)).floor()
    offsets = torch.arange(size, device=lengths.device) - starts[..., None]
    return ((offsets >= 0) & (offsets < widths[..., None])).any(1)
