"""The beam of the frame-synchronous search: merging, recombination and pruning, for a whole batch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.config.decoding import DecodeSettings
from voxmake.models.ngram.host import FloatArray, IntArray

# A path is pruned if it is this far below its utterance's best. Margins are scaled by 1 + `ngram_weight`.
SCORE_MARGIN = 6.0
# If a beam is full, a path's extension is scored only if it is within this margin of the beam's worst.
FULL_BEAM_MARGIN = 1.0
# An odd constant, for hashes modulo 2 ** 64.
HASH_BASE = 0x1E3779B97F4A7C15
# Scores are sorted as fixed-point numbers, below the utterance's index in one integer.
SCORE_BITS, SCORE_FRACTION_BITS = 40, 24


class Paths(NamedTuple):
    """N sets of CTC paths. The paths of one set spell one text, and end on one token or on the blank."""

    utterances: IntArray
    last_tokens: IntArray
    text_hashes: IntArray
    states: IntArray
    scores: FloatArray
    lookaheads: FloatArray
    parents: IntArray  # an index into the previous frame's paths
    emitted_tokens: IntArray  # the token that this frame appended, or the blank

    def select(self, indices: IntArray) -> "Paths":
        return Paths._make([column[indices] for column in self])


class Selection(NamedTuple):
    """The M candidates that remain after merging, by utterance and then best first."""

    rows: IntArray  # (M,) indices of the candidates
    leaders: IntArray  # (M,) the position in `rows` of the best candidate with the same state
    is_kept: NDArray[np.bool_]  # (M,)
    cutoffs: FloatArray  # (B,) the next frame's lowest score, relative to that frame's best token


def select_paths(candidates: Paths, batch_size: int, settings: DecodeSettings, nbest: int) -> Selection:
    """Choose each utterance's beam. The `scores` of merged candidates are updated in place."""
    scale, utterances = 1 + settings.ngram_weight, candidates.utterances
    totals = candidates.scores + candidates.lookaheads
    best_totals = np.full(batch_size, -np.inf)
    np.maximum.at(best_totals, utterances, totals)
    deficits = best_totals[utterances] - totals
    state_keys = (
        (candidates.states * HASH_BASE + candidates.last_tokens) * HASH_BASE + utterances
    ) * HASH_BASE

    def sort_rows(rows: IntArray) -> IntArray:
        fixed_point = (deficits[rows] * (2**SCORE_FRACTION_BITS / scale)).astype(np.int64)
        return rows[((utterances[rows] << SCORE_BITS) + fixed_point).argsort(kind="stable")]

    # The best of the candidates with one text and one state takes their sum.
    rows = sort_rows((deficits < SCORE_MARGIN * scale).nonzero()[0])
    leaders = _find_first_occurrences(state_keys[rows] + candidates.text_hashes[rows])
    sums = np.bincount(leaders, np.exp(deficits[rows[leaders]] - deficits[rows]))
    merged = sums.nonzero()[0]
    rows, gains = rows[merged], np.log(sums[merged])
    candidates.scores[rows] += gains
    deficits[rows] -= gains
    rows = sort_rows(rows)

    # Texts with one state have the same future, so only the best `nbest` matter, and they take one slot.
    leaders, row_utterances = _find_first_occurrences(state_keys[rows]), utterances[rows]
    is_leader = leaders == np.arange(len(rows))
    leader_counts = is_leader.cumsum()
    slots = leader_counts - leader_counts[row_utterances.searchsorted(np.arange(batch_size))[row_utterances]]
    is_kept = is_leader & (slots < settings.beam)
    if nbest > 1:
        is_kept = is_kept[leaders] & (_count_earlier_occurrences(leaders) < nbest)

    margins = np.full(batch_size, SCORE_MARGIN * scale)
    worst_rows = rows[is_leader & (slots == settings.beam - 1)]
    margins[utterances[worst_rows]] = np.maximum(deficits[worst_rows], 0) + FULL_BEAM_MARGIN * scale
    return Selection(rows, leaders, is_kept, best_totals - margins)


def _find_first_occurrences(keys: IntArray) -> IntArray:
    """Map each element to the lowest index that has its value."""
    order = keys.argsort()
    sorted_keys, is_new = keys[order], np.ones(len(keys), bool)
    is_new[1:] = sorted_keys[1:] != sorted_keys[:-1]
    first_occurrences = np.empty_like(order)
    first_occurrences[order] = np.minimum.reduceat(order, is_new.nonzero()[0])[is_new.cumsum() - 1]
    return first_occurrences


def _count_earlier_occurrences(keys: IntArray) -> IntArray:
    order = keys.argsort(kind="stable")
    sorted_keys, counts = keys[order], np.empty_like(order)
    counts[order] = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return counts
