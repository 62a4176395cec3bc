"""Gives per-utterance normalization the statistics of the same speaker's nearby segments.

The mean and variance of a few seconds depend on their words and pauses, and so on the cuts. A long recording
has more speech from the same speaker and channel, which gives a better estimate.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from voxmake.audio.recordings import Audio
from voxmake.config.model import FrontendSettings
from voxmake.inference.search.transfer import copy_to_device
from voxmake.inference.segmentation import Segment
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.frontend import LogMel, NormalizationPrior, UtteranceNorm

# The number of segments on each side that contribute to a segment's prior.
CONTEXT_SEGMENTS = 6
# The weight of a frame in a segment with the same mean, relative to a frame of the segment itself.
CONTEXT_WEIGHT = 0.3
# That weight falls by a factor of e at this mean squared difference of the mean log-mels, so another speaker
# or channel has little effect.
DISTANCE_SCALE = 1.5
# Only every third frame is computed. The stride is coprime with the periods of mains hum, 2 and 5 frames.
FRAME_STRIDE = 3
# A segment with fewer of those frames neither has nor contributes to a prior.
MIN_FRAMES = 4
# This many segments are concatenated for one call of the front end, whose overhead exceeds a segment's cost.
BLOCK_SEGMENTS = 8


@torch.inference_mode()
def estimate_priors(
    model: AsrModel, audio: Audio, segments: Sequence[Segment]
) -> dict[Segment, NormalizationPrior]:
    """Return the prior of each segment of speech, if there are several and `model` can use one.

    It runs on the CPU, so that the result is the same on every device.
    """
    min_length = MIN_FRAMES * FRAME_STRIDE * model.hop_length
    speech = [
        segment for segment in segments if segment.has_speech and segment.end - segment.start >= min_length
    ]
    if len(speech) < 2 or model.settings.upstream or not isinstance(model.normalize, UtteranceNorm):
        return {}
    means, variances = _compute_statistics(model.settings.frontend, audio, speech)
    lengths = torch.tensor([segment.end - segment.start for segment in speech])
    # (segments, 2 * CONTEXT_SEGMENTS): the indices of each segment's neighbours.
    offsets = torch.arange(1, CONTEXT_SEGMENTS + 1)
    neighbours = torch.arange(len(speech))[:, None] + torch.cat([-offsets, offsets])
    context = neighbours.clamp(0, len(speech) - 1)
    distances = (means[context] - means[:, None]).square_().mean(2)
    log_weights = (CONTEXT_WEIGHT * lengths[context] / lengths[:, None]).log() - distances / DISTANCE_SCALE
    log_weights.masked_fill_(context != neighbours, -math.inf)
    weights = log_weights.softmax(1)[..., None]
    priors = map(
        NormalizationPrior,
        (weights * means[context]).sum(1),
        (weights * variances[context]).sum(1),
        log_weights.logsumexp(1, keepdim=True).sigmoid(),
    )
    return dict(zip(speech, priors, strict=True))


def stack_priors(
    priors: Sequence[NormalizationPrior | None], device: torch.device
) -> NormalizationPrior | None:
    """Batch the priors. A row without one gets a weight of 0."""
    first = next(filter(None, priors), None)
    if first is None:
        return None
    neutral = NormalizationPrior(*map(torch.zeros_like, first))
    columns = zip(*(prior or neutral for prior in priors), strict=True)
    return NormalizationPrior(*(copy_to_device(torch.stack(column)[:, None], device) for column in columns))


def _compute_statistics(
    settings: FrontendSettings, audio: Audio, segments: Sequence[Segment]
) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each segment's log-mels, both (segments, n_mels)."""
    hop_length = FRAME_STRIDE * settings.hop
    frontend = LogMel(settings.model_copy(update={"hop": hop_length}))
    means, variances = torch.empty(2, len(segments), settings.n_mels).numpy()
    for first in range(0, len(segments), BLOCK_SEGMENTS):
        waveforms = [audio[start:end] for start, end, _ in segments[first : first + BLOCK_SEGMENTS]]
        samples = torch.from_numpy(np.concatenate(waveforms))
        log_mels = frontend(samples[None], torch.tensor([len(samples)]))[0][0].numpy()
        offsets = np.cumsum([0, *map(len, waveforms)]).tolist()
        for index, (start, end) in enumerate(itertools.pairwise(offsets), start=first):
            # The frames at the ends overlap the neighbours.
            frames = log_mels[start // hop_length + 1 : end // hop_length]
            means[index], variances[index] = frames.mean(0), frames.var(0)
    return torch.from_numpy(means), torch.from_numpy(variances)
