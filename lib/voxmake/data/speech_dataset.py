"""Utterances as a dataset of waveforms, and what the datasets of cached features share with it."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from voxmake.data.batch import SpeechBatch
from voxmake.data.batching import BucketingSampler, IntArray
from voxmake.data.dataset import Dataset, DataSplit, Example, Modality, pad_lengths, pad_tokens
from voxmake.data.speed_perturbation import SpeedPerturbation
from voxmake.data.utterances import UtteranceSet, Waveform

Input = TypeVar("Input")


@dataclass(frozen=True, slots=True)
class SpeechExample(Generic[Input]):
    id: str
    input: Input  # a waveform at its original speed, or cached features
    length: int  # in samples, after speed perturbation
    speed_index: int
    labels: Sequence[int]


class UtteranceDataset(Dataset[Example]):
    """Every utterance at every speed. With n utterances, example i is utterance i % n at speed i // n."""

    utterances: UtteranceSet
    speeds: Sequence[float]

    @property
    def source_count(self) -> int:
        return len(self.utterances) - self.utterances.composite_count

    def get_sampling_weights(self) -> NDArray[np.float32] | None:
        weights = self.utterances.weights
        return None if weights is None else np.tile(weights, len(self.speeds))

    def get_worst_case_indices(self) -> list[int]:
        """Return the longest example, and the one with the most labels per second."""
        utterances = self.utterances
        max_speed_offset = int(np.argmax(self.speeds)) * len(utterances)
        densest_index = int((utterances.label_counts / utterances.sample_counts).argmax())
        return [int(self.lengths.argmax()), max_speed_offset + densest_index]


class SpeechDataset(UtteranceDataset[SpeechExample[Input]]):
    """One utterance for each example. A subclass chooses the form of the model's input."""

    def __init__(self, utterances: UtteranceSet, speeds: Sequence[float] = (1.0,)) -> None:
        self.utterances = utterances
        self.speeds = speeds
        self.lengths = np.concatenate(
            [np.ceil(utterances.sample_counts / speed).astype(np.int64) for speed in speeds]
        )

    @abstractmethod
    def read_inputs(self, indices: IntArray) -> Sequence[Input]:
        """Return the `input` of each example in `indices`."""

    def read_examples(self, indices: IntArray, step: int | None = None) -> list[SpeechExample[Input]]:
        utterances, examples = self.utterances, []
        for index, model_input in zip(indices.tolist(), self.read_inputs(indices), strict=True):
            speed_index, utterance_index = divmod(index, len(utterances))
            labels = utterances.labels[utterance_index] if len(utterances.label_counts) else ()
            utterance_id, length = utterances.ids[utterance_index], int(self.lengths[index])
            examples.append(SpeechExample(utterance_id, model_input, length, speed_index, labels))
        return examples

    def create_sampler(self) -> BucketingSampler:
        return BucketingSampler(self.lengths, self.get_sampling_weights())


class WaveformDataset(SpeechDataset[Waveform]):
    def read_inputs(self, indices: IntArray) -> list[Waveform]:
        return self.utterances.read_waveforms((indices % len(self.utterances)).tolist())


@dataclass(frozen=True)
class WaveformCollator:
    """Pads waveforms at their original speed. The examples must be sorted by `speed_index`."""

    speeds: Sequence[float] = (1.0,)
    length_multiple: int = 1  # The padded length is rounded up to a multiple of this.

    def __call__(
        self, examples: Sequence[SpeechExample[Waveform]], row_count: int, padded_length: int
    ) -> SpeechBatch:
        padded_length = round_up(padded_length, self.length_multiple)
        audio = np.zeros((row_count, math.ceil(padded_length * max(self.speeds))), np.float32)
        for row, example in enumerate(examples):
            audio[row, : len(example.input)] = example.input
        batch = _create_batch(examples, audio, padded_length)
        speed_indices = [example.speed_index for example in examples]
        return replace(batch, row_counts_by_speed=count_rows_by_speed(speed_indices, self.speeds))


def create_waveform_split(
    utterances: UtteranceSet, speeds: Sequence[float] = (1.0,), length_multiple: int = 1
) -> DataSplit[SpeechExample[Waveform]]:
    """Return a split whose batches hold audio, padded to a multiple of `length_multiple` samples."""
    dataset = WaveformDataset(utterances, speeds)
    collate = WaveformCollator(speeds, length_multiple)
    return DataSplit(dataset, dataset.create_sampler(), collate, SpeedPerturbation(speeds))


def create_audio_modality(sample_rate: int) -> Modality:
    return Modality(
        example_name="utterance",
        unit_name="s of audio",
        length_per_unit=sample_rate,
        settings_key="train",
        long_example_hint="Lower durations.max_s, or use a smaller model or a larger GPU.",
        micro_batch_hint="Set train.pass_s to {size:.0f} and run again: training resumes.",
    )


def collate_without_audio(
    examples: Sequence[SpeechExample[Any]], row_count: int, padded_length: int, speeds: Sequence[float]
) -> SpeechBatch:
    """Return a batch whose `audio` is all zeros, for a collate function that adds cached features."""
    # If all speeds are below 1, a row costs its length before perturbation. The cost decides the
    # micro-batches, and through them the random draws, so it is part of a trained result.
    row_cost = min(padded_length, math.ceil(padded_length * max(speeds)))
    return _create_batch(examples, np.zeros((row_count, row_cost), np.float32), row_cost)


def count_rows_by_speed(speed_indices: Sequence[int], speeds: Sequence[float]) -> tuple[int, ...] | None:
    """Return a batch's `row_counts_by_speed`, which is None if `speeds` need no resampling."""
    if set(speeds) == {1}:
        return None
    return tuple(speed_indices.count(index) for index in range(len(speeds)))


def round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def _create_batch(
    examples: Sequence[SpeechExample[Any]], audio: NDArray[np.float32], row_cost: int
) -> SpeechBatch:
    labels, label_lengths = pad_tokens([example.labels for example in examples], len(audio))
    return SpeechBatch(
        ids=[example.id for example in examples],
        row_cost=row_cost,
        lengths=pad_lengths([example.length for example in examples], len(audio)),
        labels=labels,
        label_lengths=label_lengths,
        audio=torch.from_numpy(audio),
    )
