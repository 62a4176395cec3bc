"""Pads batches to a few static shapes. The padding adds empty rows and columns, and changes no result."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from voxmake.data.batch import Batch, MultitaskBatch, SpeechBatch
from voxmake.models.nn.base import TrainableModel

# Buckets between a size and its double. With 8, a dimension grows by 4% on average.
FINE_GRID, MEDIUM_GRID, COARSE_GRID, POWERS_OF_TWO = 8, 4, 2, 1
MIN_LABEL_COUNT = 16
# Below this product of input frames and parameters, a pass does not fill a GPU, so padding costs no time.
MAX_LATENCY_BOUND_WORK = 5e10


def round_up_to_bucket(size: int, grid: int) -> int:
    """The smallest bucket that holds `size`, with `grid` evenly spaced buckets for each doubling."""
    spacing = max(1, (1 << max(0, size.bit_length() - 1)) // grid)
    return -(-size // spacing) * spacing


@dataclass(frozen=True)
class ShapeBuckets:
    hop: int  # the cost of one input frame
    parameter_count: int
    has_fixed_width: bool  # a multitask model reads all samples of its window, padding included
    has_decoder: bool  # otherwise only the CTC loss reads the labels, and their padding costs little

    @classmethod
    def from_model(cls, model: TrainableModel) -> "ShapeBuckets":
        return cls(
            hop=model.hop_length,
            parameter_count=sum(parameter.numel() for parameter in model.parameters()),
            has_fixed_width=model.has_fixed_window,
            has_decoder=model.get_heads().keys() != {"ctc"},
        )

    def pad_batch(self, batch: Batch) -> Batch:
        """The batch in its bucket's shape, which depends on its own shape alone."""
        row_count, width = batch.row_count, batch.row_cost
        frame_count = -(-width // self.hop)
        is_latency_bound = row_count * frame_count * self.parameter_count < MAX_LATENCY_BOUND_WORK
        grid = COARSE_GRID if is_latency_bound else FINE_GRID
        label_grid = MEDIUM_GRID if self.has_decoder and not is_latency_bound else POWERS_OF_TWO
        padded_row_count = round_up_to_bucket(row_count, grid)

        def pad_rows(tensor: Tensor, value: int = 0) -> Tensor:
            return _pad_to(tensor, padded_row_count, value=value)

        def pad_tokens(tokens: Tensor) -> Tensor:
            token_count = round_up_to_bucket(max(MIN_LABEL_COUNT, tokens.size(1)), label_grid)
            return _pad_to(tokens, padded_row_count, token_count)

        def pad_frames(features: Tensor | None) -> Tensor | None:
            if features is None:
                return None
            return _pad_to(features, padded_row_count, round_up_to_bucket(features.size(1), grid))

        batch = replace(
            batch,
            lengths=pad_rows(batch.lengths),
            labels=pad_tokens(batch.labels),
            label_lengths=pad_rows(batch.label_lengths),
        )
        if isinstance(batch, MultitaskBatch):
            batch = replace(
                batch,
                prefix=pad_rows(batch.prefix),
                prompts=pad_tokens(batch.prompts),
                prompt_lengths=pad_rows(batch.prompt_lengths, value=1),  # attention over no token is NaN
                transcripts=pad_tokens(batch.transcripts),
                transcript_lengths=pad_rows(batch.transcript_lengths),
                transcript_weights=pad_rows(batch.transcript_weights),
            )
        if isinstance(batch, SpeechBatch):
            if not self.has_fixed_width:
                width = round_up_to_bucket(frame_count, grid) * self.hop
            return replace(
                batch,
                row_cost=width,
                audio=_pad_to(batch.audio, padded_row_count, width),
                log_mels=pad_frames(batch.log_mels),
                ssl_layers=pad_frames(batch.ssl_layers),
            )
        return batch


def _pad_to(tensor: Tensor, *sizes: int, value: int = 0) -> Tensor:
    """Extend the leading dimensions of `tensor` to `sizes`."""
    shape = (*sizes, *tensor.shape[len(sizes) :])
    if shape == tensor.shape:
        return tensor
    padding = [
        amount for dim in reversed(range(tensor.dim())) for amount in (0, shape[dim] - tensor.size(dim))
    ]
    return F.pad(tensor, padding, value=value)
