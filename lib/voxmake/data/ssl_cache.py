"""A frozen upstream's layers for every utterance at every speed, on disk, so that it runs only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from voxmake.data.batching import IntArray
from voxmake.data.ssl_dataset import CACHE_DTYPE
from voxmake.utils.tables import read_table, write_table


@dataclass(frozen=True)
class SslFeatureCache:
    """A binary file of frames, and a Parquet index beside it."""

    path: Path
    frame_offsets: IntArray  # the first frame of each example
    frame_shape: tuple[int, int]  # (layers, hidden_size)

    @classmethod
    def create(
        cls, path: Path, ids: Sequence[str], frame_counts: IntArray, frame_shape: tuple[int, int]
    ) -> Self:
        """Create an empty cache. `frame_counts` has all utterances at the first speed, then at the next."""
        frame_offsets = frame_counts.cumsum() - frame_counts
        index = pd.DataFrame(frame_offsets.reshape(-1, len(ids)).T).rename(columns=str)
        layer_count, hidden_size = frame_shape
        write_table(index.assign(id=ids, layers=layer_count, width=hidden_size), path.with_suffix(".parquet"))
        path.touch()
        return cls(path, frame_offsets, frame_shape)

    @classmethod
    def open(cls, path: Path, ids: Sequence[str]) -> Self:
        """Open the cache for the utterances `ids`, in that order."""
        index = read_table(path.with_suffix(".parquet")).set_index("id").loc[ids]
        frame_shape = int(index.pop("layers").iloc[0]), int(index.pop("width").iloc[0])
        return cls(path, index.to_numpy().T.ravel(), frame_shape)

    def write(self, indices: IntArray, frame_counts: IntArray, layers: Tensor) -> None:
        """Store the first `frame_counts[i]` frames of row i of `layers` as example `indices[i]`."""
        rows = _view_as_bytes(layers.to("cpu", CACHE_DTYPE))
        with self.path.open("r+b") as file:
            for index, frame_count, row in zip(indices, frame_counts, rows, strict=True):
                file.seek(self.frame_offsets[index] * row[0].nbytes)
                file.write(row[:frame_count])

    def read(
        self, indices: IntArray, frame_counts: IntArray, row_count: int, padded_frame_count: int
    ) -> Tensor:
        """Return the examples `indices` as (row_count, padded_frame_count, layers, hidden_size)."""
        layers = torch.empty(row_count, padded_frame_count, *self.frame_shape, dtype=CACHE_DTYPE)
        layers[len(indices) :] = 0
        with self.path.open("rb") as file:
            for index, frame_count, row in zip(indices, frame_counts, _view_as_bytes(layers), strict=False):
                file.seek(self.frame_offsets[index] * row[0].nbytes)
                row[frame_count:] = 0
                if file.readinto(row[:frame_count]) < row[:frame_count].nbytes:
                    raise OSError(f"{self.path} is truncated. Delete its directory and run again.")
        return layers


def _view_as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()
