"""A test set's error rates, with confidence intervals."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.errors import EditAlignment
from voxmake.evaluation.scoring.intervals import compute_rate_interval


class ErrorRates(NamedTuple):
    """A row of wer.tsv. All fields except the name and the counts are percentages."""

    testset: str
    sentences: int
    units: int
    corr: float
    sub: float
    del_: float
    ins: float
    err: float
    sent_err: float
    err_low: float
    err_high: float


COLUMNS = [name.rstrip("_") for name in ErrorRates._fields]


class ErrorCounts(NamedTuple):
    """The statistics of a test set's alignments from which its rates are computed."""

    errors: np.ndarray  # per utterance
    units: np.ndarray  # reference units per utterance
    steps: str  # of all the alignments, concatenated

    def compute_rate(self) -> float:
        """Return the pooled error rate in percent."""
        return 100 * int(self.errors.sum()) / int(self.units.sum())


def count_errors(alignments: Collection[EditAlignment]) -> ErrorCounts:
    return ErrorCounts(
        errors=np.array([alignment.error_count for alignment in alignments]),
        units=np.array([len(alignment.reference) for alignment in alignments]),
        steps="".join(alignment.steps for alignment in alignments),
    )


def compute_rates(test_set: str, counts: ErrorCounts, clusters: Clusters) -> ErrorRates:
    """Pool the errors over a test set, which must have at least one reference unit."""
    errors, units, steps = counts
    unit_count = int(units.sum())
    correct, substituted, deleted, inserted = (100 * steps.count(step) / unit_count for step in "CSDI")
    low, high = compute_rate_interval(errors, units, clusters)
    return ErrorRates(
        testset=test_set,
        sentences=len(units),
        units=unit_count,
        corr=correct,
        sub=substituted,
        del_=deleted,
        ins=inserted,
        err=counts.compute_rate(),
        sent_err=100 * float(np.mean(errors > 0)),
        err_low=low,
        err_high=high,
    )
