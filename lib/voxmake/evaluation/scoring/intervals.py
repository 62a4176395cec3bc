"""The 95% confidence interval of an error rate, for any number of utterances and speakers."""

import math
from functools import cache

import numpy as np

from voxmake.evaluation.scoring.clusters import Clusters

ALPHA = 0.05
# Errors come in bursts, which a small test set may have missed. The variance therefore includes half of
# an unobserved burst, as long as the mean utterance but at most this many units.
MAX_BURST_LENGTH = 20
# Student's t is within 0.003 of the normal quantile from here on.
MAX_DEGREES_OF_FREEDOM = 1000


def compute_rate_interval(errors: np.ndarray, units: np.ndarray, clusters: Clusters) -> tuple[float, float]:
    """Return the bounds in percent, from each utterance's error count (N,) and reference length (N,).

    It is the union of the intervals by cluster and by utterance, since a few clusters may agree by chance.
    """
    burst_length = min(units[units > 0].mean(), MAX_BURST_LENGTH)
    lows, highs = zip(
        _compute_score_interval(errors, units, burst_length),
        _compute_score_interval(clusters.sum_values(errors), clusters.sum_values(units), burst_length),
        strict=True,
    )
    return round_outward(100 * min(lows), min(100 * max(highs), compute_max_rate(errors, units)))


def compute_max_rate(errors: np.ndarray, units: np.ndarray) -> float:
    """Return the limit of an interval in percent, which is 100 unless insertions have exceeded that."""
    return 100 * float(max(1, (errors / np.maximum(units, 1)).max(), errors.sum() / units.sum()))


def round_outward(low: float, high: float) -> tuple[float, float]:
    """Round to the two decimals of the tables, so that a narrow interval is not printed with zero width."""
    return math.floor(round(100 * low, 6)) / 100, math.ceil(round(100 * high, 6)) / 100


def _compute_score_interval(
    errors: np.ndarray, units: np.ndarray, burst_length: float
) -> tuple[float, float]:
    """Return a quasi-Poisson score interval, whose dispersion comes from a jackknife over the elements."""
    if np.count_nonzero(units) < 2:
        return 0, math.inf
    error_count, unit_count = errors.sum(), units.sum()
    rate = error_count / unit_count
    jackknife_rates = (error_count - errors) / (unit_count - units)
    count_variance = unit_count**2 * (1 - 1 / len(units)) * np.square(jackknife_rates - rate).sum()
    dispersion = (count_variance + burst_length**2 / 2) / (error_count + burst_length / 2)
    # Kish's effective sample size, which is lower for unequal lengths.
    effective_size = unit_count**2 / np.square(units).sum()
    quantile = _compute_t_quantile(min(max(1, round(effective_size) - 1), MAX_DEGREES_OF_FREEDOM))
    # The bounds solve (rate - bound)^2 = 2 * shift * bound.
    shift = quantile**2 * dispersion / (2 * unit_count)
    margin = math.sqrt(shift**2 + 2 * shift * rate)
    return max(0, rate + shift - margin), rate + shift + margin


@cache
def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value of Student's t at ALPHA."""
    # With t = sqrt(df) * tan(angle), the angle's density is proportional to cos(angle)^(df - 1).
    edges = np.linspace(0, math.pi / 2, 4097)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp((1 - ALPHA) * mass[-1], mass, edges[1:]))
