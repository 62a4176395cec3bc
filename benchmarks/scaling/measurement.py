"""Measurements, and the Markdown table that shows them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

HEADER = """Seconds are CPU time on one core, including start-up, and MB is peak memory.
Growth is the time per unit at the larger size divided by that at the smaller: above 1, it is superlinear.

| Feature | Sizes | Smaller | Larger | Growth | Baseline, smaller and larger |
| --- | --- | --- | --- | --- | --- |"""


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


class Measurement(NamedTuple):
    feature: str
    size: int
    unit: str
    usage: ResourceUsage
    baselines: dict[str, ResourceUsage | None] | None = None  # None for a program that is not installed


def format_rows(measurements: Iterable[Measurement]) -> Iterator[str]:
    """Yield a table row for each feature, which is measured at one or two sizes."""
    by_feature: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        by_feature.setdefault(measurement.feature, []).append(measurement)
    for feature, series in by_feature.items():
        small, large = series[0], series[-1]
        sizes = " and ".join(f"{measurement.size:,}" for measurement in series)
        growth = large.usage.seconds / small.usage.seconds * small.size / large.size
        large_cells = (str(large.usage), f"{growth:.2f}") if len(series) > 1 else ("", "")
        baselines = "; ".join(_format_baseline(name, series) for name in small.baselines or ())
        cells = (feature, f"{sizes} {small.unit}", str(small.usage), *large_cells, baselines)
        yield f"| {' | '.join(cells)} |"


def _format_baseline(name: str, series: list[Measurement]) -> str:
    all_usages = [measurement.baselines[name] for measurement in series if measurement.baselines]
    usages = [usage for usage in all_usages if usage]
    if not usages:
        return f"{name}: not installed"
    seconds = " and ".join(f"{usage.seconds:.2f}" for usage in usages)
    return f"{name}: {seconds} s, {usages[-1].megabytes:,.0f} MB"
