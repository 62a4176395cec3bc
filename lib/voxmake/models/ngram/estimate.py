"""Estimates n-grams by interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), unpruned."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.models.ngram.model import BOS_WORD, EOS_WORD, SPECIAL_WORDS, UNKNOWN_WORD, NgramLevel

# For counts of 1, 2, and 3 or more, if the text is too small or too regular to estimate discounts from.
FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
# By ARPA convention, for <s>, which is never predicted.
BOS_LOG10_PROB = -99


class _NgramCounts(NamedTuple):
    """The distinct n-grams of one order."""

    words: NDArray[np.int32]  # (count, order)
    counts: NDArray[np.int64]
    context_rows: NDArray[np.int64]  # in the order below: the n-gram without its last word
    suffix_rows: NDArray[np.int64]  # in the order below: the n-gram without its first word


def estimate_ngrams(
    sentences: Iterable[Sequence[str]], order: int, known_words: Iterable[str] = ()
) -> tuple[list[str], list[NgramLevel]]:
    """Return the vocabulary, which includes `known_words`, and the n-grams of each order up to `order`."""
    word_ids = {word: word_id for word_id, word in enumerate(dict.fromkeys((*SPECIAL_WORDS, *known_words)))}
    # A literal <s> or </s> in the text is not a sentence boundary.
    word_ids |= dict.fromkeys(SPECIAL_WORDS, UNKNOWN_WORD)
    text = array("i")
    for sentence in sentences:
        text.extend([BOS_WORD, *(word_ids.setdefault(word, len(word_ids)) for word in sentence), EOS_WORD])
    counts_by_order = _count_ngrams(np.frombuffer(text, np.int32), order, len(word_ids))

    levels: list[NgramLevel] = []
    # The unigrams are interpolated with a uniform distribution over all words but <s>.
    lower_probs = np.array([1 / (len(word_ids) - 1)])
    for index, ngrams in enumerate(counts_by_order):
        counts = ngrams.counts
        if index + 1 < len(counts_by_order):
            # A lower order uses continuation counts: the number of distinct words that precede an n-gram.
            continuation_counts = np.bincount(counts_by_order[index + 1].suffix_rows, minlength=len(counts))
            counts = np.where(ngrams.words[:, 0] == BOS_WORD, counts, continuation_counts)
        counts = counts * (ngrams.words[:, -1] != BOS_WORD)
        discounts = _estimate_discounts(counts)[counts.clip(max=3)]
        contexts, context_count = ngrams.context_rows, len(lower_probs)
        totals = np.bincount(contexts, counts, context_count)
        discount_totals = np.bincount(contexts, discounts, context_count)
        backoffs = np.divide(discount_totals, totals, np.ones(context_count), where=totals > 0)
        probs = (counts - discounts) / totals[contexts] + backoffs[contexts] * lower_probs[ngrams.suffix_rows]
        if levels:
            levels[-1] = levels[-1]._replace(backoffs=np.log(backoffs, dtype=np.float32))
        levels.append(
            NgramLevel(ngrams.words, np.log(probs, dtype=np.float32), np.zeros(len(probs), np.float32))
        )
        lower_probs = probs
    levels[0].log_probs[BOS_WORD] = BOS_LOG10_PROB * np.log(10)
    return list(word_ids), levels


def _count_ngrams(text: NDArray[np.int32], max_order: int, vocab_size: int) -> list[_NgramCounts]:
    unigrams, zeros = np.arange(vocab_size, dtype=np.int32)[:, None], np.zeros(vocab_size, np.int64)
    counts_by_order = [_NgramCounts(unigrams, np.bincount(text, minlength=vocab_size), zeros, zeros)]
    # At each position, the row of the n-gram that ends there, or -1 if it would cross a sentence's start.
    rows = text.astype(np.int64)
    for order in range(2, max_order + 1):
        ends = 1 + np.flatnonzero((rows[:-1] >= 0) & (text[1:] != BOS_WORD))
        if not len(ends):
            break
        keys, first_indices, inverse, counts = np.unique(
            rows[ends - 1] * vocab_size + text[ends],
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        words = text[ends[first_indices, None] + np.arange(1 - order, 1)]
        counts_by_order.append(_NgramCounts(words, counts, keys // vocab_size, rows[ends[first_indices]]))
        rows = np.full(len(text), -1)
        rows[ends] = inverse
    return counts_by_order


def _estimate_discounts(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the discounts for counts of 0, 1, 2, and 3 or more."""
    # The number of n-grams that occur 1, 2, 3 and 4 times.
    frequencies = np.bincount(counts.clip(max=5), minlength=6)[1:5].astype(float)
    if frequencies.all():
        k = np.arange(1, 4)
        singletons, doubletons = frequencies[:2]
        discounts = (
            k - (k + 1) * singletons / (singletons + 2 * doubletons) * frequencies[1:] / frequencies[:-1]
        )
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, *FALLBACK_DISCOUNTS])
