"""The mean and standard deviation of each mel bin, for global normalisation."""

import numpy as np
import torch
from torch import Tensor

from voxmake.config.model import FrontendSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.models.nn.frontend import LogMel

STATISTICS_FILE = "statistics.safetensors"
# These hold millions of frames, spread evenly over the corpus. More would not change the result.
MAX_UTTERANCES = 10_000
# Keeps a constant bin, as above a low-pass filter's cutoff, from being scaled up without bound.
MIN_STD = 1e-2


@torch.inference_mode()
def compute_feature_statistics(utterances: UtteranceSet, settings: FrontendSettings) -> dict[str, Tensor]:
    """Return `mean` and `std`, each of shape (n_mels,)."""
    frontend = LogMel(settings)
    feature_sum, square_sum = torch.zeros(2, settings.n_mels, dtype=torch.float64)
    frame_count = 0
    indices = np.linspace(0, len(utterances) - 1, min(len(utterances), MAX_UTTERANCES)).round().astype(int)
    for index in indices:
        log_mels, _ = frontend(*utterances.read_padded([index]))
        features = log_mels[0].double()
        feature_sum += features.sum(0)
        square_sum += features.square().sum(0)
        frame_count += len(features)
    mean = feature_sum / frame_count
    std = (square_sum / frame_count - mean.square()).clamp(min=MIN_STD**2).sqrt()
    return {"mean": mean.float(), "std": std.float()}
