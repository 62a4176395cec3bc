"""Utterances as a dataset of a frozen upstream's layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from voxmake.config.model import Framing
from voxmake.data.batch import SpeechBatch
from voxmake.data.batching import IntArray, RankBatch
from voxmake.data.dataset import DataSplit
from voxmake.data.speech_dataset import (
    SpeechDataset,
    SpeechExample,
    collate_without_audio,
    create_waveform_split,
    round_up,
)
from voxmake.data.utterances import UtteranceSet
from voxmake.models.nn.upstreams.upstream import Upstream

# The precision in which a GPU computes the layers during training. float16 would overflow in large models.
CACHE_DTYPE = torch.bfloat16


class SslLayerSource(Protocol):
    def read(
        self, indices: IntArray, frame_counts: IntArray, row_count: int, padded_frame_count: int
    ) -> Tensor:
        """Return the examples `indices` as (row_count, padded_frame_count, layers, hidden_size)."""


class SslLayerExtractor:
    """Computes layers on the CPU, for the cache or in its place, so that a cache changes no result."""

    def __init__(self, upstream: Upstream, utterances: UtteranceSet, speeds: Sequence[float]) -> None:
        self._upstream = upstream
        self._waveform_split = create_waveform_split(utterances, speeds)

    def read(
        self, indices: IntArray, frame_counts: IntArray, row_count: int, padded_frame_count: int
    ) -> Tensor:
        """See `SslLayerSource`."""
        layers = torch.zeros(row_count, padded_frame_count, *self._upstream.frame_shape, dtype=CACHE_DTYPE)
        # transformers draws random numbers even in evaluation mode.
        with torch.random.fork_rng(devices=[]):
            for index, frame_count, row in zip(indices, frame_counts, layers, strict=False):
                row[:frame_count] = self._compute_layers(index)[:frame_count]
        return layers

    def _compute_layers(self, index: int) -> Tensor:
        """Use a batch of one, because the last bits depend on a batch's shape and can decide the rounding."""
        split = self._waveform_split
        padded_length = max(self._upstream.framing.reach, int(split.dataset.lengths[index]))
        batch = split.read_batch(RankBatch(np.array([index]), 1, padded_length))
        batch = split.transfer_batch(batch, torch.device("cpu"))
        assert isinstance(batch, SpeechBatch)
        return self._upstream(batch.audio, batch.lengths)[0]


class SslFeatureDataset(SpeechDataset[int]):
    """An example's input is its index in the cache.

    The layers take up to 3 MB per second of audio, so the collate function reads them directly into the
    batch, without a copy.
    """

    def read_inputs(self, indices: IntArray) -> list[int]:
        return indices.tolist()


@dataclass(frozen=True)
class SslFeatureCollator:
    layer_source: SslLayerSource
    framing: Framing
    speeds: Sequence[float]
    length_multiple: int = 1  # The padded length is rounded up to a multiple of this.

    def __call__(
        self, examples: Sequence[SpeechExample[int]], row_count: int, padded_length: int
    ) -> SpeechBatch:
        padded_length = round_up(padded_length, self.length_multiple)
        indices = np.array([example.input for example in examples], np.int64)
        lengths = np.array([example.length for example in examples], np.int64)
        frame_counts = self.framing.count_feature_frames(lengths).clip(min=0)
        padded_frame_count = max(1, self.framing.count_feature_frames(padded_length))
        batch = collate_without_audio(examples, row_count, padded_length, self.speeds)
        return replace(
            batch, ssl_layers=self.layer_source.read(indices, frame_counts, row_count, padded_frame_count)
        )


def create_ssl_split(
    utterances: UtteranceSet,
    layer_source: SslLayerSource,
    framing: Framing,
    speeds: Sequence[float],
    length_multiple: int = 1,
) -> DataSplit[SpeechExample[int]]:
    """Return a split whose batches hold `ssl_layers`."""
    dataset = SslFeatureDataset(utterances, speeds)
    collate = SslFeatureCollator(layer_source, framing, speeds, length_multiple)
    return DataSplit(dataset, dataset.create_sampler(), collate)
