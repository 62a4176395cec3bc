"""A report's charts, as SVG."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from voxmake.data.manifest import MANIFEST_FILE
from voxmake.evaluation.results.rounds import ROUNDS_FILE
from voxmake.training.run_files import EPOCHS_FILE, METRICS_FILE
from voxmake.utils.tables import read_table

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "voxmake",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}
# For each chart title, the legend label of each metrics column.
CURVES = {
    "Loss per utterance": {"train_loss": "training, with augmentation", "valid_loss": "validation"},
    "Validation metrics, %": {"valid_ctc_error": "CTC token error", "valid_accuracy": "decoder accuracy"},
}
MAX_POINTS_WITH_MARKERS = 40
MAX_SPLITS = 6


class Chart(NamedTuple):
    title: str
    svg_base64: str


def plot_training_curves(result_directory: Path) -> list[Chart]:
    """Plot the run's per-minute metrics, or the bundle's per-epoch metrics if the run has been deleted."""
    candidates = [result_directory / "training" / METRICS_FILE, result_directory / "model" / EPOCHS_FILE]
    if (result_directory / "model" / ROUNDS_FILE).exists():
        del candidates[0]  # The link leads to round 0, which need not be the published round.
    metrics_path = next((path for path in candidates if path.exists()), None)
    if metrics_path is None:
        return []
    metrics = pd.read_csv(metrics_path, sep="\t").set_index("step")
    charts: list[Chart] = []
    for title, labels in CURVES.items():
        with _append_chart(charts, title, "step") as axes:
            for column, label in labels.items():
                values = metrics[column].dropna()
                if len(values):
                    axes.plot(
                        values, marker="." if len(values) <= MAX_POINTS_WITH_MARKERS else "", label=label
                    )
            axes.set_ylim(bottom=0)
    return charts


def plot_durations(manifest_directories: Mapping[str, Path], sample_rate: int) -> list[Chart]:
    """Plot each split's duration histogram in one chart. There is no chart if no manifest exists."""
    durations_s: dict[str, pd.Series] = {}
    for split, directory in manifest_directories.items():
        path = directory / MANIFEST_FILE
        if len(durations_s) < MAX_SPLITS and path.exists():
            durations_s[split] = read_table(path, columns=["samples"])["samples"] / sample_rate
    charts: list[Chart] = []
    if durations_s:
        bin_edges = np.linspace(0, max(values.quantile(0.999) for values in durations_s.values()), 25)
        with _append_chart(charts, "Utterances by duration, % of each split", "seconds") as axes:
            for split, values in durations_s.items():
                percentages = 100 * np.histogram(values, bin_edges)[0] / len(values)
                axes.stairs(percentages, bin_edges, label=split, linewidth=1.5)
    return charts


@contextmanager
def _append_chart(charts: list[Chart], title: str, x_label: str) -> Iterator[Axes]:
    """Yield empty axes, and append them to `charts` if anything is plotted."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((4.8, 2.8), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label)
        yield axes
        if axes.has_data():
            axes.legend()
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
            charts.append(Chart(title, base64.b64encode(svg.getvalue()).decode()))
