"""Compares two systems by a paired sign-flip test over clusters of utterances."""

import math
from typing import NamedTuple

import numpy as np

from voxmake.evaluation.scoring.clusters import MIN_CLUSTERS_FOR_SIGNIFICANCE, Clusters
from voxmake.evaluation.scoring.intervals import ALPHA, compute_max_rate, compute_rate_interval, round_outward

# Clusters are processed in blocks, each with a lookup table of the sums of all its subsets.
BLOCK_SIZE = 7
BLOCK_SUBSETS = np.arange(1 << BLOCK_SIZE)[:, None] >> np.arange(BLOCK_SIZE) & 1
# The test is exact if the systems differ in at most this many clusters.
ENUMERATED_COUNT = 2 * BLOCK_SIZE


class PairedDifference(NamedTuple):
    """The second system's error rate minus the first's, its 95% interval, and a two-sided p-value."""

    diff: float
    diff_low: float
    diff_high: float
    p_value: float


def compute_paired_difference(
    baseline_errors: np.ndarray, candidate_errors: np.ndarray, units: np.ndarray, clusters: Clusters
) -> PairedDifference:
    """Test whether each cluster's difference in errors could equally have had the opposite sign.

    The arrays (N,) have each utterance's error counts and reference length. The interval contains the
    differences in rate that the same test does not reject.
    """
    differences = clusters.sum_values(candidate_errors - baseline_errors)
    subset_differences, subset_units = _sum_subsets(differences, clusters.sum_values(units))
    # Flipping a subset's signs raises or lowers the total according to the sign of the subset's sum.
    tail_count = min(np.count_nonzero(subset_differences <= 0), np.count_nonzero(subset_differences >= 0))
    p_value = min(1.0, 2 * int(tail_count) / len(subset_differences))

    low = 100 * _compute_lower_bound(subset_differences, subset_units)
    high = -100 * _compute_lower_bound(-subset_differences, subset_units)
    if math.isinf(high - low):
        # With so few clusters the test rejects nothing, and only the two rates' own intervals are limits.
        baseline_low, baseline_high = compute_rate_interval(baseline_errors, units, clusters)
        candidate_low, candidate_high = compute_rate_interval(candidate_errors, units, clusters)
        low, high = min(0, candidate_low - baseline_high), max(0, candidate_high - baseline_low)
    diff = float(100 * differences.sum() / units.sum())
    margin = 100 * _compute_min_margin(differences) / units.sum()
    low = max(min(low, diff - margin), -compute_max_rate(baseline_errors, units))
    high = min(max(high, diff + margin), compute_max_rate(candidate_errors, units))
    return PairedDifference(diff, *round_outward(low, high), p_value)


def describe_power_limit(clusters: Clusters) -> list[str]:
    """Return a note if `clusters` are too few for any difference to be significant."""
    if clusters.size >= MIN_CLUSTERS_FOR_SIGNIFICANCE:
        return []
    note = f"With a sample of {clusters.size}, p cannot be below {2 / 2**clusters.size:g}."
    if clusters.size < len(clusters.indices):
        note += " `--by-utterance` tests the difference for these speakers only."
    return [note]


def _sum_subsets(differences: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the totals of both arrays over the same subsets of clusters, of which the first is empty.

    The clusters with the largest differences are enumerated, and the others are included at random.
    """
    # A complex number holds both values, so that one lookup gathers them.
    values = (differences + 1j * units)[np.argsort(-np.abs(differences), kind="stable")]
    enumerated_sums = np.add.outer(
        _tabulate_subsets(values[:BLOCK_SIZE]), _tabulate_subsets(values[BLOCK_SIZE:ENUMERATED_COUNT])
    )
    sums, rng = enumerated_sums.ravel(), np.random.default_rng(0)
    for start in range(ENUMERATED_COUNT, len(values), BLOCK_SIZE):
        table = _tabulate_subsets(values[start : start + BLOCK_SIZE])
        random_bytes = rng.bit_generator.random_raw(len(sums) // 8).view(np.uint8)
        sums += table.take(random_bytes & len(table) - 1, mode="clip")
    sums[0] = 0
    return sums.real, sums.imag


def _tabulate_subsets(block: np.ndarray) -> np.ndarray:
    return BLOCK_SUBSETS[: 1 << len(block), : len(block)] @ block


def _compute_min_margin(differences: np.ndarray) -> float:
    """Return the interval's minimum half-width in errors, since a test set may miss rare differences."""
    magnitudes = np.abs(differences[differences != 0])
    is_sparse = 0 < len(magnitudes) < min(len(differences), MIN_CLUSTERS_FOR_SIGNIFICANCE)
    return (MIN_CLUSTERS_FOR_SIGNIFICANCE - 1) * (magnitudes.mean() if is_sparse else 1)


def _compute_lower_bound(subset_differences: np.ndarray, subset_units: np.ndarray) -> float:
    """Return the lowest difference in rate that at least ALPHA / 2 of the subsets do not exceed."""
    rates = np.where(subset_differences > 0, np.inf, -np.inf)
    np.divide(subset_differences, subset_units, out=rates, where=subset_units > 0)
    index = math.ceil(ALPHA / 2 * len(rates)) - 1
    return float(np.partition(rates, index)[index])
