"""Speed perturbation of a whole batch, on the device that trains."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import nn
from torchaudio.transforms import Resample

from voxmake.data.batch import SpeechBatch


class SpeedPerturbation(nn.Module):
    """Resamples each group of rows by its speed. The batch's `lengths` are already the resampled ones."""

    def __init__(self, speeds: Sequence[float]) -> None:
        super().__init__()
        self.speeds = speeds
        self.resamplers = nn.ModuleList(Resample(round(100 * speed), 100) for speed in speeds)

    def forward(self, batch: SpeechBatch) -> SpeechBatch:
        """Return the batch with `audio` of shape (B, `row_cost`)."""
        if batch.row_counts_by_speed is None:
            return batch
        padded_length, start = batch.row_cost, 0
        audio = batch.audio.new_zeros(batch.row_count, padded_length)
        groups = zip(self.speeds, self.resamplers, batch.row_counts_by_speed, strict=True)
        for speed, resample, row_count in groups:
            rows = slice(start, start + row_count)
            if row_count:
                resampled = resample(batch.audio[rows, : math.ceil(padded_length * speed)])
                audio[rows, : resampled.size(1)] = resampled[:, :padded_length]
            start += row_count
        return replace(batch, audio=audio, row_counts_by_speed=None)
