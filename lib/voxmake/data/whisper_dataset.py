"""Whisper's training data. Each utterance is padded to a window of its own, as it is in transcription."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.data.augment import FeatureAugment
from voxmake.data.batching import IntArray
from voxmake.data.dataset import DataSplit
from voxmake.data.speech_dataset import SpeechExample, WaveformCollator, WaveformDataset
from voxmake.data.speed_perturbation import SpeedPerturbation
from voxmake.data.utterances import UtteranceSet, Waveform
from voxmake.models.nn.layers import make_padding_mask


class WindowDataset(WaveformDataset):
    """Every example costs a window, so `lengths` sizes the batches by that. An example has its own length."""

    def __init__(self, utterances: UtteranceSet, speeds: Sequence[float], window_samples: int) -> None:
        super().__init__(utterances, speeds)
        self.speech_lengths, self.lengths = self.lengths, np.full_like(self.lengths, window_samples)

    def read_examples(self, indices: IntArray, step: int | None = None) -> list[SpeechExample[Waveform]]:
        examples = zip(
            super().read_examples(indices, step), self.speech_lengths[indices].tolist(), strict=True
        )
        return [replace(example, length=length) for example, length in examples]

    def get_worst_case_indices(self) -> list[int]:
        return [int(self.utterances.label_counts.argmax())]


def create_window_split(
    utterances: UtteranceSet, speeds: Sequence[float], window_samples: int
) -> DataSplit[SpeechExample[Waveform]]:
    dataset = WindowDataset(utterances, speeds, window_samples)
    return DataSplit(dataset, dataset.create_sampler(), WaveformCollator(speeds), SpeedPerturbation(speeds))


@dataclass(frozen=True)
class WindowAugment:
    """Applies `augment` to the first `speech_lengths` (B,) frames of each window. The rest are silence."""

    augment: FeatureAugment
    speech_lengths: Tensor

    def add_reverb_and_noise(self, log_mels: Tensor, _lengths: Tensor) -> Tensor:
        return self.augment.add_reverb_and_noise(log_mels, self.speech_lengths)

    def __call__(self, features: Tensor, lengths: Tensor, normalized_zero: Tensor) -> tuple[Tensor, Tensor]:
        frame_count = features.size(1)
        speech, new_lengths = self.augment(features, self.speech_lengths, normalized_zero)
        speech = F.pad(speech, (0, 0, 0, frame_count - speech.size(1)))
        # The silence moves with the end of the stretched speech.
        indices = (
            torch.arange(frame_count, device=features.device) + (self.speech_lengths - new_lengths)[:, None]
        )
        silence = features.take_along_dim(indices.clamp(0, frame_count - 1)[..., None], dim=1)
        return torch.where(make_padding_mask(new_lengths, frame_count)[..., None], silence, speech), lengths
