"""Caches a small corpus's log-mels in memory. On a CPU, they take a quarter of a small model's step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from voxmake.config.model import FrontendSettings
from voxmake.data.batch import SpeechBatch
from voxmake.data.batching import IntArray, RankBatch
from voxmake.data.dataset import DataSplit
from voxmake.data.speech_dataset import (
    SpeechDataset,
    SpeechExample,
    collate_without_audio,
    create_waveform_split,
)
from voxmake.data.utterances import UtteranceSet
from voxmake.models.nn.frontend import LogMel

MAX_CACHE_BYTES = 1 << 30


class CachedFeatureDataset(SpeechDataset[Tensor]):
    """An example's input is its log-mels (T, n_mels), computed when it is first read."""

    caches_examples = True

    def __init__(self, utterances: UtteranceSet, speeds: Sequence[float], frontend: LogMel) -> None:
        super().__init__(utterances, speeds)
        self.frontend = frontend
        self._waveform_split = create_waveform_split(utterances, speeds)
        self._log_mels: dict[int, Tensor] = {}

    @property
    def fits_in_memory(self) -> bool:
        settings = self.frontend.settings
        frame_count = settings.count_frames(self.lengths).sum()
        return frame_count * settings.n_mels * torch.float32.itemsize <= MAX_CACHE_BYTES

    def read_inputs(self, indices: IntArray) -> list[Tensor]:
        for index in indices.tolist():
            if index not in self._log_mels:
                self._log_mels[index] = self._compute_log_mels(index)
        return [self._log_mels[index] for index in indices.tolist()]

    def _compute_log_mels(self, index: int) -> Tensor:
        """Use a batch of one, so that the bits do not depend on the step at which a run resumes."""
        split = self._waveform_split
        batch = split.read_batch(RankBatch(np.array([index]), 1, int(self.lengths[index])))
        batch = split.transfer_batch(batch, torch.device("cpu"))
        assert isinstance(batch, SpeechBatch)
        log_mels, _ = self.frontend(batch.audio, batch.lengths)
        return log_mels[0]


@dataclass(frozen=True)
class LogMelCollator:
    settings: FrontendSettings
    speeds: Sequence[float]

    def __call__(
        self, examples: Sequence[SpeechExample[Tensor]], row_count: int, padded_length: int
    ) -> SpeechBatch:
        log_mels = torch.zeros(row_count, self.settings.count_frames(padded_length), self.settings.n_mels)
        for row, example in enumerate(examples):
            log_mels[row, : len(example.input)] = example.input
        batch = collate_without_audio(examples, row_count, padded_length, self.speeds)
        return replace(batch, log_mels=log_mels)


def create_log_mel_split(dataset: CachedFeatureDataset) -> DataSplit[SpeechExample[Tensor]]:
    """Return a split whose batches hold `log_mels`."""
    return DataSplit(
        dataset, dataset.create_sampler(), LogMelCollator(dataset.frontend.settings, dataset.speeds)
    )
