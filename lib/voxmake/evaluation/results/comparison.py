"""Compares experiments: error rates, a paired test against the first, and the settings that differ."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from voxmake.evaluation.results.files import PROVENANCE_FILE, SYNTHETIC_NOTE, is_synthetic
from voxmake.evaluation.results.result import PublishedResult, format_setting
from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.intervals import compute_rate_interval
from voxmake.evaluation.scoring.significance import compute_paired_difference, describe_power_limit
from voxmake.evaluation.scoring.units import UNSPACED_NOTE
from voxmake.evaluation.scoring.utterances import COUNT_COLUMNS
from voxmake.utils.errors import UserError, format_unknown_name

METRIC_BY_UNIT = {"word": "WER", "char": "CER"}
MISSING_CELL = "-"
PAIRED_TEST_HEADER = ("Difference", "95% interval", "p")
NO_RATE = (MISSING_CELL, "")
NO_PAIRED_TEST = ("", "", "")
METHOD_NOTE = (
    "Differences are from the first experiment, by a paired sign-flip test. p is two-sided, is not corrected "
    "for multiple comparisons, and excludes the variance between seeds."
)
MIN_PRINTED_P_VALUE = 0.001


class Comparison(NamedTuple):
    """The first row of each table is its header."""

    scores: list[list[str]]
    settings: list[list[str]]
    notes: list[str]


def compare_results(
    results: Sequence[PublishedResult], test_sets: Sequence[str], unit: str, by_utterance: bool
) -> Comparison:
    """Compare `results` with the first of them, which is the baseline.

    Args:
        results: At least two experiments.
        test_sets: If empty, the test sets that all experiments have scored.
        unit: `word` or `char`.
        by_utterance: Whether to resample utterances even if the speakers are known.
    """
    test_sets = test_sets or _find_common_test_sets(results)
    for result in results:
        _check_test_sets(result, test_sets)
    names = [result.name for result in results]
    if len(set(names)) < len(names):
        names = [str(result.directory) for result in results]

    notes = [METHOD_NOTE]
    if any(is_synthetic(result.directory / test_sets[0]) for result in results):
        notes.append(SYNTHETIC_NOTE)
    rows, unspaced_flags = [], set()
    for test_set in test_sets:
        tables = [result.read_utterances(test_set) for result in results]
        clusters = [_create_clusters(table, by_utterance) for table in tables]
        if len(tables[0]):
            notes.append(
                " ".join([f"{test_set}:", clusters[0].description, *describe_power_limit(clusters[0])])
            )
        for index, (name, table) in enumerate(zip(names, tables, strict=True)):
            unspaced_flags.update(table["is_unspaced"])
            rate_cells, test_cells = _format_rate(table, clusters[index], unit), NO_PAIRED_TEST
            if index > 0 and rate_cells != NO_RATE:
                test_cells = _format_paired_test(tables[0], table, clusters[0], unit)
                if test_cells == NO_PAIRED_TEST:
                    notes.append(
                        f"{name} and {names[0]} have different references for {test_set}, "
                        "so there is no test."
                    )
            rows.append([test_set, name, *rate_cells, *test_cells])
    if any(unspaced_flags):
        notes.append(UNSPACED_NOTE)
    notes += _iter_budget_notes(results, names, test_sets[0])
    metric = METRIC_BY_UNIT["char" if unspaced_flags == {True} else unit]
    scores = [["Test set", "Experiment", metric, "95% interval", *PAIRED_TEST_HEADER], *rows]
    settings = [["Setting", *names], *_iter_differing_settings(results, test_sets[0])]
    return Comparison(scores, settings, notes)


def _find_common_test_sets(results: Sequence[PublishedResult]) -> list[str]:
    """The validation set is included only if there is no other."""
    common = [name for name in results[0].test_sets if all(name in result.test_sets for result in results)]
    if not common:
        available = "; ".join(f"{result.name} has {', '.join(result.test_sets)}" for result in results)
        raise UserError(f"No test set is scored for all of the experiments: {available}.")
    return [name for name in common if name != "valid"] or common


def _check_test_sets(result: PublishedResult, test_sets: Sequence[str]) -> None:
    """Raise UserError unless all `test_sets` were scored, with the same weights and search settings."""
    for name in test_sets:
        if name not in result.test_sets:
            message = format_unknown_name("scored test set", name, result.test_sets)
            raise UserError(f"{result.directory}: {message}")
    provenance = {name: (result.directory / name / PROVENANCE_FILE).read_bytes() for name in test_sets}
    first_name, *other_names = test_sets
    for name in other_names:
        if provenance[name] != provenance[first_name]:
            raise UserError(
                f"In {result.directory}, {first_name} and {name} were scored with different models or "
                "searches. Build its wer.tsv again with Snakemake, or select one with --testset."
            )


def _create_clusters(table: pd.DataFrame, by_utterance: bool) -> Clusters:
    if by_utterance:
        return Clusters.from_utterances(table["id"].tolist())
    return Clusters.from_speakers(table["id"].tolist(), table["speaker"].tolist())


def _format_rate(table: pd.DataFrame, clusters: Clusters, unit: str) -> tuple[str, str]:
    """Return the error rate and its interval. A test set that is only translated has none."""
    errors, units = (table[column].to_numpy() for column in COUNT_COLUMNS[unit])
    if not units.any():
        return NO_RATE
    low, high = compute_rate_interval(errors, units, clusters)
    return f"{100 * errors.sum() / units.sum():.2f}", f"{low:.2f} to {high:.2f}"


def _format_paired_test(
    baseline: pd.DataFrame, candidate: pd.DataFrame, clusters: Clusters, unit: str
) -> tuple[str, str, str]:
    error_column, length_column = COUNT_COLUMNS[unit]
    if any(candidate[name].tolist() != baseline[name].tolist() for name in ("id", "text", length_column)):
        return NO_PAIRED_TEST
    difference, low, high, p_value = compute_paired_difference(
        baseline[error_column].to_numpy(),
        candidate[error_column].to_numpy(),
        baseline[length_column].to_numpy(),
        clusters,
    )
    p_cell = f"{p_value:.3f}" if p_value >= MIN_PRINTED_P_VALUE else f"<{MIN_PRINTED_P_VALUE}"
    return f"{difference:+.2f}", f"{low:+.2f} to {high:+.2f}", p_cell


def _iter_budget_notes(
    results: Sequence[PublishedResult], names: Sequence[str], test_set: str
) -> Iterator[str]:
    """Yield a note for each run that got another step count than the baseline from the same time budget."""
    baseline, *others = (result.read_settings(test_set) for result in results)
    for name, settings in zip(names[1:], others, strict=True):
        has_same_budget = settings.get("train.minutes") and settings["train.minutes"] == baseline.get(
            "train.minutes"
        )
        step_counts = baseline.get("train.max_steps"), settings.get("train.max_steps")
        if has_same_budget and step_counts[0] != step_counts[1]:
            yield (
                f"train.minutes gave {names[0]} {step_counts[0]} steps and {name} {step_counts[1]}, "
                "so they are not replicates: the difference includes the effect of the training length."
            )


def _iter_differing_settings(results: Sequence[PublishedResult], test_set: str) -> Iterator[list[str]]:
    all_settings = [result.read_settings(test_set) for result in results]
    for key in sorted(set().union(*all_settings)):
        baseline_value = all_settings[0].get(key, MISSING_CELL)
        if any(settings.get(key, MISSING_CELL) != baseline_value for settings in all_settings):
            cells = [
                format_setting(settings[key]) if key in settings else MISSING_CELL
                for settings in all_settings
            ]
            yield [key, *cells]
