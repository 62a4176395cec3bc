"""The trainer's interface to its data: a dataset, a sampler and a collate function for each split."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from voxmake.data.batch import Batch
from voxmake.data.batching import BatchSampler, IntArray, RankBatch

Example = TypeVar("Example")
# Pads examples to a batch. Its other arguments are the row count and the padded length.
CollateFunction = Callable[[Sequence[Example], int, int], Batch]


class Dataset(ABC, Generic[Example]):
    """Examples whose lengths are known without reading them."""

    # Each example's cost in a batch, in any unit: samples for speech, tokens for text.
    lengths: IntArray
    # True if only the first read of an example takes time. Throughput estimates then exclude reading.
    caches_examples = False

    @property
    def source_count(self) -> int:
        """The number of utterances or sentences, not counting the copies that augmentation adds."""
        return len(self.lengths)

    @abstractmethod
    def read_examples(self, indices: IntArray, step: int | None) -> list[Example]:
        """Read the examples at `indices`. `step` seeds any augmentation, and None disables it."""

    def get_worst_case_indices(self) -> list[int]:
        """Return the examples whose batches need the most memory."""
        return [int(self.lengths.argmax())]


@dataclass(frozen=True)
class DataSplit(Generic[Example]):
    """How the batches of one split are chosen, read and padded."""

    dataset: Dataset[Example]
    sampler: BatchSampler
    collate: CollateFunction[Example]
    # Maps a batch to a batch after the transfer, for preprocessing that is faster on a GPU.
    device_transform: nn.Module | None = None

    def read_batch(self, rank_batch: RankBatch) -> Batch:
        """Read and collate a batch on the host. A loader's workers call this."""
        examples = self.dataset.read_examples(rank_batch.indices, rank_batch.step)
        return self.collate(examples, rank_batch.row_count, rank_batch.padded_length)

    def move_transform(self, device: torch.device) -> None:
        """Move `device_transform` to `device`, once before any `transfer_batch` to it."""
        if self.device_transform is not None:
            self.device_transform.to(device)

    def transfer_batch(self, batch: Batch, device: torch.device) -> Batch:
        """Move a collated batch to `device`, and apply `device_transform` there."""
        batch = batch.to(device)
        return batch if self.device_transform is None else self.device_transform(batch)


@dataclass(frozen=True)
class Modality:
    """How settings and messages refer to a dataset's examples and lengths."""

    example_name: str
    unit_name: str  # the unit of `batch_s` and `pass_s`
    length_per_unit: int  # converts that unit to the unit of `Dataset.lengths`
    settings_key: str  # the recipe's section that configures the training
    # Hints for out-of-memory errors. `micro_batch_hint` is formatted with a `size` that would fit.
    long_example_hint: str
    micro_batch_hint: str

    def format_length(self, length: float) -> str:
        return f"{round(length / self.length_per_unit, 1):g} {self.unit_name}"


class TrainingData(NamedTuple):
    train: DataSplit[Any]
    valid: DataSplit[Any]
    modality: Modality

    @property
    def splits(self) -> dict[str, DataSplit[Any]]:
        return {"train": self.train, "valid": self.valid}


def pad_lengths(lengths: Sequence[int], row_count: int) -> Tensor:
    """Return `lengths` as (row_count,), with 0 for the empty rows."""
    padded = np.zeros(row_count, np.int64)
    padded[: len(lengths)] = lengths
    return torch.from_numpy(padded)


def pad_tokens(sequences: Sequence[Sequence[int]], row_count: int) -> tuple[Tensor, Tensor]:
    """Return the tokens (row_count, L), padded with 0 to L >= 1, and their lengths (row_count,)."""
    lengths = [len(tokens) for tokens in sequences]
    padded = np.zeros((row_count, max([1, *lengths])), np.int64)
    for row, tokens in enumerate(sequences):
        padded[row, : len(tokens)] = tokens
    return torch.from_numpy(padded), pad_lengths(lengths, row_count)
