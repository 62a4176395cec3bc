"""The best path through a text's CTC states, where the text may omit speech and the audio may omit lines.

State 2n + 1 is the text's label n, and state 2n is the blank before it. The blanks between parts are gaps:
they also absorb speech that the text omits, and a path may jump from one gap to any later one.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from voxmake.inference.alignment.posteriors import FloatArray, Posteriors
from voxmake.inference.alignment.search_band import iter_search_band
from voxmake.inference.alignment.targets import BLANK_LABEL, AlignmentTargets, IntArray

# Costs are in nats, relative to each frame's likeliest label. They were tuned on AN4's training set.
# For a frame of speech that the text omits.
UNTRANSCRIBED_COST = 1.0
# For a jump over any number of parts that the audio omits, and for each of their labels.
JUMP_COST, UNSPOKEN_COST = 16.0, 3.0
# For each second within a line, so that no line extends across a silence to reach a likelier token.
DURATION_COST = 1.0
# Models are overconfident in their errors, so the excess of a cost over this threshold is scaled down.
DAMPING_THRESHOLD, DAMPING_FACTOR = 5.0, 0.2
# An isolated skipped part counts as misrecognised if its gap is short and has about as many labels.
MAX_LABEL_RATIO, MAX_MISRECOGNIZED_S = 3, 30.0

# The labels of the states that can emit any speech.
GAP_LABEL, WILDCARD_LABEL = -2, -1


@dataclass(frozen=True)
class _States:
    labels: IntArray
    skip_scores: FloatArray  # 0 where a label may follow the previous one with no blank between, else -inf
    entry_rewards: FloatArray  # a reward for each label passed is equivalent to a cost for each one skipped
    jump_cost: float

    @classmethod
    def from_targets(cls, targets: AlignmentTargets) -> Self:
        text_labels = targets.labels
        labels = np.full(2 * len(text_labels) + 1, BLANK_LABEL)
        labels[1::2] = text_labels
        labels[2 * targets.wildcard_offsets] = WILDCARD_LABEL
        labels[2 * targets.part_offsets] = GAP_LABEL
        skip_scores = np.full(len(labels), -np.inf, np.float32)
        skip_scores[3::2][np.diff(text_labels) != 0] = 0
        entry_rewards = np.zeros(len(labels), np.float32)
        entry_rewards[1::2] = UNSPOKEN_COST
        return cls(labels, skip_scores, entry_rewards, JUMP_COST)

    def __getitem__(self, indices: IntArray) -> "_States":
        return _States(
            self.labels[indices], self.skip_scores[indices], self.entry_rewards[indices], self.jump_cost
        )


class _Block(NamedTuple):
    frames: slice
    parts: IntArray
    initial_scores: FloatArray  # of its states, before its first frame


def find_best_path(targets: AlignmentTargets, posteriors: Posteriors) -> IntArray:
    """The state in each frame. The backward pass recomputes each block, so no backpointers are stored."""
    all_states = _States.from_targets(targets)
    blocks = []
    indices, scores = np.zeros(1, np.int64), np.zeros(1, np.float32)
    for frames, parts in iter_search_band(targets, posteriors):
        previous_indices, indices = indices, _get_state_indices(parts, targets)
        sources = previous_indices.searchsorted(indices, "right") - 1
        initial_scores = np.where(
            previous_indices[sources] == indices, scores[sources] - scores.max(), -np.inf
        )
        blocks.append(_Block(frames, parts, initial_scores))
        scores = _run_forward(all_states[indices], initial_scores, posteriors, frames)[-1, 2:]
    path = np.zeros(len(posteriors), np.int64)
    # The path ends in the last gap or on the last label.
    state = int(indices[np.where(indices >= len(all_states.labels) - 2, scores, -np.inf).argmax()])
    for frames, parts, initial_scores in reversed(blocks):
        indices = _get_state_indices(parts, targets)
        indices = indices[indices <= state]
        states = all_states[indices]
        trellis = _run_forward(states, initial_scores[: len(indices)], posteriors, frames)
        *visited, origin = _backtrack_path(states, trellis)
        path[frames], state = indices[visited[::-1]], int(indices[origin])
    return path


def insert_misrecognized_parts(path: IntArray, targets: AlignmentTargets, posteriors: Posteriors) -> IntArray:
    """Force each misrecognised part into the gap between its neighbours, which do not move.

    Its score will be low, which reports the uncertainty.
    """
    all_states = replace(_States.from_targets(targets), jump_cost=np.inf)
    _, label_frames = posteriors.decode_greedy()
    path, gaps = path.copy(), 2 * targets.part_offsets
    is_aligned = np.r_[True, np.isin(gaps[:-1] + 1, path), True]
    for part in np.flatnonzero(is_aligned[:-2] & ~is_aligned[1:-1] & is_aligned[2:]):
        left_gap, right_gap = gaps[part : part + 2]
        frames = slice(*path.searchsorted([left_gap, right_gap + 1]))
        hypothesis_label_count = np.ptp(label_frames.searchsorted([frames.start, frames.stop]))
        label_ratio = hypothesis_label_count / ((right_gap - left_gap) // 2)
        duration_s = len(path[frames]) * posteriors.frame_s
        if 1 / MAX_LABEL_RATIO <= label_ratio <= MAX_LABEL_RATIO and duration_s <= MAX_MISRECOGNIZED_S:
            states = all_states[np.arange(left_gap, right_gap + 1)]
            initial_scores = np.r_[0, np.full(right_gap - left_gap, -np.inf)]
            trellis = _run_forward(states, initial_scores, posteriors, frames)
            if np.isfinite(trellis[-1, -1]):
                path[frames] = left_gap + np.array(_backtrack_path(states, trellis)[-2::-1])
    return path


def _get_state_indices(parts: IntArray, targets: AlignmentTargets) -> IntArray:
    """The states of `parts` and their gaps. The first and last gap are included, so a path always exists."""
    offsets = targets.part_offsets
    ranges = map(np.arange, 2 * offsets[parts], 2 * offsets[parts + 1] + 1)
    return np.unique(np.concatenate([2 * offsets[[0, -1]], *ranges]))


def _compute_emission_scores(labels: IntArray, posteriors: Posteriors, frames: slice) -> FloatArray:
    """(frames, states), for the states' `labels`."""
    # The first three of `distinct_labels` are the appended ones.
    distinct_labels, columns = np.unique(
        np.append(labels, [GAP_LABEL, WILDCARD_LABEL, BLANK_LABEL]), return_inverse=True
    )
    relative = posteriors.get_log_probs(frames, distinct_labels[2:]) - posteriors.log_probs[frames, :1]
    damped = np.maximum(relative, DAMPING_FACTOR * (relative + DAMPING_THRESHOLD) - DAMPING_THRESHOLD)
    gap_scores = np.maximum(relative[:, :1], -UNTRANSCRIBED_COST)
    scores = np.hstack([gap_scores, gap_scores, damped])
    scores[:, 1:] -= DURATION_COST * posteriors.frame_s
    return scores.take(columns[: len(labels)], axis=1)


def _run_forward(
    states: _States, initial_scores: FloatArray, posteriors: Posteriors, frames: slice
) -> FloatArray:
    """The trellis (1 + frames, 2 + states). Row 0 is `initial_scores`; two columns of -inf pad the left."""
    emission_scores = _compute_emission_scores(states.labels, posteriors, frames)
    trellis = np.empty((len(emission_scores) + 1, len(initial_scores) + 2), np.float32)
    trellis[:, :2], trellis[0, 2:] = -np.inf, initial_scores
    gaps = np.flatnonzero(states.labels == GAP_LABEL)
    jump_costs = np.full(len(gaps), states.jump_cost, np.float32)
    # The loop runs once a frame, so attribute lookups are hoisted out of it.
    skip_scores, entry_rewards = states.skip_scores, states.entry_rewards
    add, maximum, cumulative_maximum = np.add, np.maximum, np.maximum.accumulate
    rows = zip(
        trellis[1:, 2:], trellis[:-1, 2:], trellis[:-1, 1:-1], trellis[:-1, :-2], emission_scores, strict=True
    )
    for row, same_state, one_back, two_back, emissions in rows:
        add(two_back, skip_scores, out=row)
        maximum(row, one_back, out=row)
        row += entry_rewards
        maximum(row, same_state, out=row)
        row += emissions
        gap_scores = row[gaps]
        row[gaps] = maximum(gap_scores, cumulative_maximum(gap_scores) - jump_costs)
    return trellis


def _backtrack_path(states: _States, trellis: FloatArray) -> list[int]:
    """From the last state: the path's state in each frame, last first, and then before the block."""
    gaps = np.flatnonzero(states.labels == GAP_LABEL)
    gap_scores = trellis[:, gaps + 2]
    gap_index_by_state = {state: index for index, state in enumerate(gaps.tolist())}
    # `item` returns a Python scalar, which is faster than indexing in a loop over frames.
    has_jumped = (gap_scores == np.maximum.accumulate(gap_scores, axis=1) - np.float32(states.jump_cost)).item
    get_score, get_skip_score, get_reward = trellis.item, states.skip_scores.item, states.entry_rewards.item
    state, visited = len(states.labels) - 1, []
    for frame in range(len(trellis) - 1, 0, -1):
        if state in gap_index_by_state and has_jumped(frame, gap_index_by_state[state]):
            state = int(gaps[gap_scores[frame, : gap_index_by_state[state]].argmax()])
        visited.append(state)
        one_back = get_score(frame - 1, state + 1)
        two_back = get_score(frame - 1, state) + get_skip_score(state)
        if max(one_back, two_back) + get_reward(state) > get_score(frame - 1, state + 2):
            state -= 1 if one_back >= two_back else 2
    return [*visited, state]
