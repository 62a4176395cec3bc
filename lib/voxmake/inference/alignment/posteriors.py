"""The CTC posteriors of a whole recording, pruned to a few hundred bytes a frame for any vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxmake.inference.alignment.targets import BLANK_LABEL, IntArray

FloatArray = NDArray[np.float32]

# Every other label of a frame gets the log-probability of the last of these.
TOP_LABEL_COUNT = 32
# Sums of smaller probabilities are denormal, and slow.
MIN_LOG_PROB = -60.0


class ChunkLogProbs(NamedTuple):
    start_s: float  # of the first frame
    log_probs: Tensor  # (T, V)
    speech_range: tuple[float, float] | None = None  # in seconds, if the chunk is speech between two pauses


@dataclass(frozen=True)
class Posteriors:
    start_times: NDArray[np.float64]  # (T,) in seconds
    frame_s: float
    labels: NDArray[np.int32]  # (T, K), likeliest first
    log_probs: FloatArray  # (T, K)
    label_count: int
    speech_ranges: NDArray[np.float64]  # (N, 2): those of the chunks that have one

    @classmethod
    def from_chunks(cls, chunks: Iterable[ChunkLogProbs], label_by_token: IntArray, frame_s: float) -> Self:
        """Sum the probabilities of each label's tokens, and keep the likeliest labels of each frame."""
        label_count = int(label_by_token.max()) + 1
        top_count, label_indices = min(TOP_LABEL_COUNT, label_count), torch.from_numpy(label_by_token)
        # These grow in place. A list of small arrays would pin the model's freed memory between them.
        start_times, labels, log_probs = bytearray(), bytearray(), bytearray()
        speech_ranges = []
        for start_s, token_log_probs, speech_range in chunks:
            if speech_range:
                speech_ranges.append(speech_range)
            probs = token_log_probs.float().clamp_min(MIN_LOG_PROB).exp_()
            index = label_indices.to(probs.device).expand_as(probs)
            top = probs.new_zeros(len(probs), label_count).scatter_add_(1, index, probs).topk(top_count)
            start_times += (start_s + frame_s * np.arange(len(probs))).tobytes()
            labels += top.indices.int().cpu().numpy().tobytes()
            log_probs += top.values.log().clamp_max(0).cpu().numpy().tobytes()
        return cls(
            np.frombuffer(start_times, np.float64),
            frame_s,
            np.frombuffer(labels, np.int32).reshape(-1, top_count),
            np.frombuffer(log_probs, np.float32).reshape(-1, top_count),
            label_count,
            np.array(speech_ranges, np.float64).reshape(-1, 2),
        )

    def __len__(self) -> int:
        return len(self.start_times)

    def get_log_probs(self, frames: slice, labels: IntArray) -> FloatArray:
        """The dense log-probabilities (frames, labels). `labels` must be distinct."""
        column_by_label = np.full(self.label_count, len(labels))
        column_by_label[labels] = np.arange(len(labels))
        top_log_probs = self.log_probs[frames]
        dense = np.repeat(top_log_probs[:, -1:], len(labels) + 1, axis=1)
        np.put_along_axis(dense, column_by_label[self.labels[frames]], top_log_probs, axis=1)
        return dense[:, :-1]

    def get_path_log_probs(self, labels: IntArray) -> FloatArray:
        """Map one label for each frame, (T,), to its log-probability."""
        is_match = self.labels == labels[:, None]
        matched_log_probs = self.log_probs[np.arange(len(self)), is_match.argmax(1)]
        return np.where(is_match.any(1), matched_log_probs, self.log_probs[:, -1])

    @property
    def is_speech(self) -> NDArray[np.bool_]:
        return self.labels[:, 0] != BLANK_LABEL

    def decode_greedy(self) -> tuple[IntArray, IntArray]:
        """The labels of the greedy hypothesis, and the frame at which each starts."""
        best_labels = self.labels[:, 0].astype(np.int64)
        frames = np.flatnonzero(self.is_speech & (np.diff(best_labels, prepend=BLANK_LABEL) != 0))
        return best_labels[frames], frames
