"""The batch types: examples as padded tensors whose first dimension is the row."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """What the trainer needs of any batch. A subclass adds its model's inputs as further tensor fields.

    Lengths and costs are in the dataset's unit: samples for speech, tokens for text.
    """

    ids: list[str]  # Rows beyond these are empty. They give every rank the same shape.
    row_cost: int  # the cost of one row, padding included
    lengths: Tensor  # (B,), 0 for an empty row
    labels: Tensor  # (B, L)
    label_lengths: Tensor  # (B,)

    @property
    def row_count(self) -> int:
        return len(self.lengths)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the fields that hold a tensor, in the order of their declaration."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a batch in which `function` was applied to every tensor."""
        mapped: dict[str, Any] = {name: function(tensor) for name, tensor in self.get_tensors().items()}
        return replace(self, **mapped)

    def flatten(self) -> tuple["BatchSpec[Self]", list[Tensor]]:
        """Return the batch's tensors, and the spec that rebuilds a batch from them."""
        tensors = self.get_tensors()
        constants = {name: value for name, value in vars(self).items() if name not in tensors}
        return BatchSpec(type(self), tuple(tensors), constants), list(tensors.values())

    def to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        """Copy the batch to page-locked memory. `DataLoader` calls this method by name."""
        return self.map_tensors(Tensor.pin_memory)

    def slice_rows(self, start: int, end: int) -> Self:
        return replace(self.map_tensors(lambda tensor: tensor[start:end]), ids=self.ids[start:end])

    def split(self, max_cost: float, count_multiple: int = 1) -> list[Self]:
        """Split evenly into micro-batches that cost at most `max_cost`, or have one row.

        Their number is a multiple of `count_multiple` if there are enough rows. The last is the largest.
        """
        row_count = self.row_count
        count = math.ceil(row_count / max(1, max_cost // self.row_cost))
        count = min(row_count, math.ceil(count / count_multiple) * count_multiple)
        return [
            self.slice_rows(row_count * index // count, row_count * (index + 1) // count)
            for index in range(count)
        ]


BatchT = TypeVar("BatchT", bound=Batch, covariant=True)


@dataclass(frozen=True)
class BatchSpec(Generic[BatchT]):
    """A batch without its tensors, for code that handles plain tensors: CUDA graphs and shared memory."""

    batch_type: type[BatchT]
    tensor_names: tuple[str, ...]
    constants: dict[str, Any]

    def unflatten(self, tensors: Iterable[Tensor]) -> BatchT:
        """Invert `Batch.flatten`."""
        values: dict[str, Any] = self.constants | dict(zip(self.tensor_names, tensors, strict=True))
        return self.batch_type(**values)


@dataclass(frozen=True, kw_only=True)
class TextBatch(Batch):
    """Sentences. `lengths` counts the tokens to predict: the labels and the end-of-sentence token."""


@dataclass(frozen=True, kw_only=True)
class SpeechBatch(Batch):
    """Utterances. `lengths` counts samples after speed perturbation."""

    audio: Tensor  # (B, N), all zeros if the batch has cached features
    log_mels: Tensor | None = None  # (B, T, n_mels), if they are cached
    ssl_layers: Tensor | None = None  # (B, T, layers, hidden_size) of a frozen upstream, if they are cached
    # While `audio` awaits `SpeedPerturbation`: the number of consecutive rows at each speed.
    row_counts_by_speed: tuple[int, ...] | None = None

    @property
    def cached_features(self) -> Tensor | None:
        """The features that replace `audio` as the model's input, if there are any."""
        return self.ssl_layers if self.log_mels is None else self.log_mels


@dataclass(frozen=True, kw_only=True)
class MultitaskBatch(SpeechBatch):
    """Windows of one length, each with its language, task and prompt."""

    prefix: Tensor  # (B, 2): the language token and the task token
    prompts: Tensor  # (B, P)
    prompt_lengths: Tensor  # (B,), at least 1
    transcripts: Tensor  # (B, L), in the spoken language
    transcript_lengths: Tensor  # (B,)
    transcript_weights: Tensor  # (B,), 0 for a row without a transcript
