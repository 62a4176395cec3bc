"""Renders the report of an experiment, and that of a recipe over its languages."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from voxmake.evaluation.report.breakdown import Breakdown
from voxmake.evaluation.report.charts import plot_durations, plot_training_curves
from voxmake.evaluation.report.scores import Score, read_scores
from voxmake.evaluation.report.utterance_list import UtteranceList
from voxmake.evaluation.results.files import (
    SYNTHETIC_NOTE,
    TASK_TABLES,
    is_synthetic,
    merge_notes,
    read_splits,
)
from voxmake.evaluation.results.result import PublishedResult, format_setting
from voxmake.evaluation.results.rounds import ROUNDS_FILE
from voxmake.evaluation.results.software import describe_software_versions, read_software_versions
from voxmake.evaluation.results.tables import read_source_directories
from voxmake.utils.tsv import read_tsv

# In the order of TASK_TABLES.
TASK_TITLES = ("Translation", "Language identification", "Language confusions", "Recognition by language")

templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_experiment_page(result: PublishedResult) -> str:
    """Return the HTML of results/<recipe>/<lang>/report.html."""
    test_sets = _list_current_test_sets(result)
    split_index = read_splits(result.directory)
    sample_rate, splits = split_index["rate"], split_index["splits"]
    tables = {}
    for test_set in test_sets:
        table = result.read_utterances(test_set)
        if len(table):
            tables[test_set] = table.assign(seconds=table["samples"] / sample_rate)
    shard_directories = {test_set: list(map(Path, splits[test_set]["shards"])) for test_set in tables}
    manifest_directories = {split: Path(paths["manifest"]) for split, paths in splits.items()}
    return _render_page(
        "experiment.html",
        [result],
        title=f"{result.recipe}, {result.language}",
        scores=[(score.test_set, score) for score in read_scores(result, test_sets)],
        task_tables=_read_task_tables(result.directory),
        training_charts=plot_training_curves(result.directory) if _is_trained(result) else [],
        round_rows=read_tsv(result.directory / "model" / ROUNDS_FILE),
        data_rows=read_tsv(result.directory / "data.tsv"),
        duration_charts=plot_durations(manifest_directories, sample_rate),
        breakdowns={test_set: Breakdown.from_utterances(table) for test_set, table in tables.items()},
        utterances=UtteranceList.from_tables(tables, shard_directories),
    )


def render_recipe_page(results: Sequence[PublishedResult]) -> str:
    """Return the HTML of results/<recipe>/report.html, from the result of each language."""
    scores_by_test_set: dict[str, list[tuple[str, Score]]] = {}
    for result in results:
        for score in read_scores(result, _list_current_test_sets(result)):
            scores_by_test_set.setdefault(score.test_set, []).append((result.language, score))
    data_rows = [
        {"lang": result.language} | row
        for result in results
        for row in read_tsv(result.directory / "data.tsv")[:1]
    ]
    return _render_page(
        "recipe.html",
        results,
        title=results[0].recipe,
        scores_by_test_set=scores_by_test_set,
        task_tables=_read_task_tables(results[0].directory.parent),
        data_rows=data_rows,
    )


def _render_page(template_name: str, results: Sequence[PublishedResult], **context: object) -> str:
    # The page shows the note on synthetic speech as a warning.
    notes = [note for note in merge_notes([result.directory for result in results]) if note != SYNTHETIC_NOTE]
    run_directories = [result.directory / "training" for result in results if _is_trained(result)]
    training_versions = dict.fromkeys(
        line for directory in run_directories for line in read_software_versions(directory)
    )
    return templates.get_template(template_name).render(
        warning=SYNTHETIC_NOTE if any(map(_is_synthetic, results)) else "",
        notes=notes,
        settings=_format_settings(results),
        training_versions=list(training_versions),
        report_versions=describe_software_versions(),
        **context,
    )


def _is_synthetic(result: PublishedResult) -> bool:
    return is_synthetic(result.directory / _list_current_test_sets(result)[0])


def _format_settings(results: Sequence[PublishedResult]) -> dict[str, str]:
    """Format settings by dotted key. A value that not all languages share is followed by its languages."""
    languages_by_key_and_value: dict[str, dict[str, list[str]]] = {}
    for result in results:
        for key, value in result.read_settings(_list_current_test_sets(result)[0]).items():
            languages_by_value = languages_by_key_and_value.setdefault(key, {})
            languages_by_value.setdefault(format_setting(value), []).append(result.language)
    return {
        key: "; ".join(
            f"{value} ({', '.join(languages)})" if len(languages) < len(results) else value
            for value, languages in languages_by_value.items()
        )
        for key, languages_by_value in languages_by_key_and_value.items()
    }


def _list_current_test_sets(result: PublishedResult) -> list[str]:
    """List the test sets of its wer.tsv. The directory may contain others, scored with earlier settings."""
    return [directory.name for directory in read_source_directories(result.directory)]


def _is_trained(result: PublishedResult) -> bool:
    return "train.epochs" in result.read_settings(_list_current_test_sets(result)[0])


def _read_task_tables(directory: Path) -> dict[str, list[dict[str, str]]]:
    tables = {
        title: read_tsv(directory / f"{name}.tsv")
        for name, title in zip(TASK_TABLES, TASK_TITLES, strict=True)
    }
    return {title: rows for title, rows in tables.items() if rows}
