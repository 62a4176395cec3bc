"""Simulates comparisons of two systems, and prints how often the intervals and the paired test fail."""

import argparse

import numpy as np
from tabulate import tabulate
from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.intervals import ALPHA, compute_rate_interval
from voxmake.evaluation.scoring.significance import compute_paired_difference

UTTERANCE_COUNTS = (1, 3, 6, 10, 30, 100, 500)
# Pairs of an utterance count and a speaker count.
SPEAKER_DESIGNS = ((60, 2), (100, 4), (480, 6), (130, 10), (500, 25))
# The WER, the beta distribution's shape between speakers, and whether whole utterances fail.
ERROR_MODELS = ((0.15, 100, False), (0.15, 4, False), (0.15, 1, False), (0.01, 4, False), (0.1, 4, True))
# The better system's WER, as a fraction of the baseline's.
IMPROVED_FRACTION = 0.5
HEADER = ("Utterances", "Speakers", "False positives", "Coverage, WER", "Coverage, difference", "Power")


def simulate_comparison(
    rng: np.random.Generator, speakers: np.ndarray, rate: float, shape: float, has_bursts: bool
) -> tuple[bool, ...]:
    """Return the outcomes that HEADER names. Each system has its own rate for each speaker."""
    units = rng.integers(3, 21, len(speakers))
    clusters = Clusters.from_speakers(list(map(str, range(len(speakers)))), list(map(str, speakers)))

    def draw_errors(mean_rate: float) -> np.ndarray:
        rates = rng.beta(shape, shape * (1 - mean_rate) / mean_rate, speakers.max() + 1)[speakers]
        return units * rng.binomial(1, rates) if has_bursts else rng.binomial(units, rates)

    baseline = draw_errors(rate)
    low, high = compute_rate_interval(baseline, units, clusters)
    equal, improved = (
        compute_paired_difference(baseline, draw_errors(fraction * rate), units, clusters)
        for fraction in (1, IMPROVED_FRACTION)
    )
    return (
        equal.p_value < ALPHA,
        low <= 100 * rate <= high,
        improved.diff_low <= 100 * rate * (IMPROVED_FRACTION - 1) <= improved.diff_high,
        improved.p_value < ALPHA,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="comparisons for each error model and size")
    count = parser.parse_args().count
    rng, rows = np.random.default_rng(0), []
    for utterance_count, speaker_count in (*((size, size) for size in UTTERANCE_COUNTS), *SPEAKER_DESIGNS):
        outcomes = []
        for error_model in ERROR_MODELS * count:
            # Every speaker has an utterance, and the others are assigned at random.
            speakers = rng.integers(speaker_count, size=utterance_count)
            speakers[:speaker_count] = np.arange(speaker_count)
            outcomes.append(simulate_comparison(rng, speakers, *error_model))
        rows.append((utterance_count, speaker_count, *100 * np.mean(outcomes, axis=0)))
    print(tabulate(rows, HEADER, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
