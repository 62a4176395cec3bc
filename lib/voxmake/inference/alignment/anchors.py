"""Anchors: the longest in-order chain of phrases that the greedy hypothesis shares with the text."""

import math
from bisect import bisect_left

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from voxmake.inference.alignment.targets import IntArray

# A phrase has as many labels as carry this much information, so that few phrases match by chance.
PHRASE_BITS = 24
MAX_PHRASE_LENGTH = 12
HASH_BASE = 1_000_003
# The most frequent phrases are ignored, to stay within this many matches for each label of the hypothesis.
MAX_MATCHES_PER_LABEL = 6


def find_anchors(hypothesis: IntArray, text: IntArray) -> tuple[IntArray, IntArray]:
    """The start index of each anchor in the labels `hypothesis`, and in the labels `text`."""
    phrase_length = _choose_phrase_length(text)
    hypothesis_indices, text_indices = _match_phrases(
        _hash_phrases(hypothesis, phrase_length), _hash_phrases(text, phrase_length)
    )
    chain = _find_longest_increasing_subsequence(text_indices.tolist())
    return hypothesis_indices[chain], text_indices[chain]


def _choose_phrase_length(labels: IntArray) -> int:
    frequencies = np.unique(labels, return_counts=True)[1] / len(labels)
    entropy_bits = float(-(frequencies * np.log2(frequencies)).sum())
    return math.ceil(PHRASE_BITS / max(entropy_bits, PHRASE_BITS / MAX_PHRASE_LENGTH))


def _hash_phrases(labels: IntArray, phrase_length: int) -> IntArray:
    """A hash of the phrase that starts at each label."""
    if len(labels) < phrase_length:
        return labels[:0]
    return sliding_window_view(labels, phrase_length) @ HASH_BASE ** np.arange(phrase_length)


def _match_phrases(hypothesis_hashes: IntArray, text_hashes: IntArray) -> tuple[IntArray, IntArray]:
    """The index pairs of equal hashes, by ascending hypothesis index and then by descending text index.

    In that order, an increasing subsequence of the text indices uses each hypothesis phrase at most once.
    """
    order = text_hashes.argsort(kind="stable")
    starts, ends = (text_hashes[order].searchsorted(hypothesis_hashes, side) for side in ("left", "right"))
    match_counts = ends - starts
    rarest_first = np.lexsort((hypothesis_hashes, match_counts))
    is_over_budget = match_counts[rarest_first].cumsum() > MAX_MATCHES_PER_LABEL * len(hypothesis_hashes)
    match_counts[rarest_first[is_over_budget]] = 0
    hypothesis_indices = np.arange(len(hypothesis_hashes)).repeat(match_counts)
    ranks = np.arange(len(hypothesis_indices)) - (match_counts.cumsum() - match_counts)[hypothesis_indices]
    return hypothesis_indices, order[ends[hypothesis_indices] - 1 - ranks]


def _find_longest_increasing_subsequence(values: list[int]) -> list[int]:
    """Its indices in `values`, by the patience sorting algorithm."""
    pile_tops: list[int] = []
    pile_indices = []
    for value in values:
        pile_index = bisect_left(pile_tops, value)
        pile_indices.append(pile_index)
        pile_tops[pile_index : pile_index + 1] = [value]
    chain: list[int] = []
    for index in reversed(range(len(values))):
        if pile_indices[index] == len(pile_tops) - 1 - len(chain):
            chain.append(index)
    return chain[::-1]
