"""The frames that the best path assigns to each token, and the scores of ranges of tokens."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from voxmake.inference.alignment.posteriors import FloatArray, Posteriors
from voxmake.inference.alignment.targets import BLANK_LABEL, AlignmentTargets, IntArray
from voxmake.inference.alignment.viterbi import find_best_path, insert_misrecognized_parts

# A line is scored by its worst window of this many frames, so that a long line cannot hide a wrong word.
SCORE_FRAMES = 20
# The maximum score of a long line of which a part is not spoken.
INCOMPLETE_SCORE = -10.0
# A wildcard at an end of a line is spoken only if the model emits a token this close to the line.
MAX_WILDCARD_DISTANCE_S = 1.5


@dataclass(frozen=True)
class TokenAlignment:
    """The methods' `start` and `stop` are offsets into `targets.tokens`."""

    targets: AlignmentTargets
    posteriors: Posteriors
    start_frames: IntArray  # by token
    end_frames: IntArray  # by token, exclusive; equal to the start if the path skips the token
    log_probs: FloatArray  # (T,) of the path
    is_speech: NDArray[np.bool_]  # (T,) where the path or the greedy hypothesis has a token

    @classmethod
    def from_posteriors(cls, targets: AlignmentTargets, posteriors: Posteriors) -> Self:
        path = insert_misrecognized_parts(find_best_path(targets, posteriors), targets, posteriors)
        state_labels = np.full(2 * len(targets.tokens) + 1, BLANK_LABEL)
        state_labels[1::2] = targets.labels
        log_probs = posteriors.get_path_log_probs(state_labels[path])
        log_probs[np.isin(path, 2 * targets.wildcard_offsets)] = 0
        token_states = np.arange(1, len(state_labels), 2)
        return cls(
            targets,
            posteriors,
            start_frames=path.searchsorted(token_states),
            end_frames=path.searchsorted(token_states, "right"),
            log_probs=log_probs,
            is_speech=(state_labels[path] != BLANK_LABEL) | posteriors.is_speech,
        )

    def get_frames(self, start: int, stop: int) -> slice | None:
        """The frames that the tokens span, or None if the path skips them all."""
        aligned = start + np.flatnonzero(self._is_aligned(start, stop))
        if not len(aligned):
            return None
        return slice(int(self.start_frames[aligned[0]]), int(self.end_frames[aligned[-1]]))

    def get_time_range(self, frames: slice) -> tuple[float, float]:
        start_times = self.posteriors.start_times
        return start_times.item(frames.start), start_times.item(frames.stop - 1) + self.posteriors.frame_s

    def compute_score(self, start: int, stop: int) -> float:
        """Pauses are excluded, so that they cannot compensate for wrong words."""
        frames = self.get_frames(start, stop)
        score = compute_min_window_mean(self.log_probs[frames][self.is_speech[frames]], SCORE_FRAMES)
        return score if self._is_aligned(start, stop).all() else min(score, INCOMPLETE_SCORE)

    def compute_confidence(self, start: int, stop: int) -> float:
        """The product of the tokens' probabilities, each at its best frame."""
        spans = zip(self.start_frames[start:stop].tolist(), self.end_frames[start:stop].tolist(), strict=True)
        return math.exp(
            sum(max(self.log_probs[first:end].tolist(), default=-math.inf) for first, end in spans)
        )

    def has_speech_near(self, frame: int, offset: int) -> bool:
        """Whether the model emits a token near `frame`, in the gap at `offset`."""
        distance = round(MAX_WILDCARD_DISTANCE_S / self.posteriors.frame_s)
        start = max(frame - distance, self.end_frames[offset - 1] if offset else 0)
        end = min(frame + distance, *self.start_frames[offset : offset + 1], len(self.posteriors))
        return bool(self.is_speech[start:end].any())

    def _is_aligned(self, start: int, stop: int) -> NDArray[np.bool_]:
        return self.end_frames[start:stop] > self.start_frames[start:stop]


def compute_min_window_mean(values: FloatArray, window_length: int) -> float:
    return float(sliding_window_view(values, min(window_length, len(values))).mean(1).min())
