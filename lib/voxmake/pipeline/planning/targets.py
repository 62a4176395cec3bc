"""Maps the published paths under results/<recipe>/ to the stored outputs that they are copied from."""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from voxmake.config.base import Settings
from voxmake.config.model import PretrainedSettings
from voxmake.config.recipe import Recipe
from voxmake.evaluation.results.files import FORMAT, ORIGIN_FILE, RECIPE_FILE
from voxmake.evaluation.results.rounds import LABELS_TABLE
from voxmake.models.importers.hub import is_hub_id
from voxmake.pipeline.planning.experiment import Experiment
from voxmake.pipeline.planning.names import RESULTS
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.pseudo_label_graph import PseudoLabelGraph
from voxmake.pipeline.planning.run_links import upgrade_training_link
from voxmake.pipeline.planning.run_record import RunRecord
from voxmake.pipeline.planning.snakemake_adapter import Wildcards
from voxmake.utils.errors import UserError


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Snakemake would print a traceback for the error, or fall back on a stale file at the target's path."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


class Targets:
    """The input and parameter functions of the rules that publish.

    `force_output` takes the path of an output, and makes Snakemake rerun the job that writes it.
    """

    def __init__(self, planner: Planner, force_output: Callable[[str], None]) -> None:
        self.planner = planner
        self.force_output = force_output
        # Paths in the store, by recipe name and language.
        self.requested_paths: dict[tuple[str, str], set[str]] = defaultdict(set)

    def request_scores(self, wildcards: Wildcards) -> dict[str, list[str]]:
        with exit_on_user_error():
            evaluation = self._get_experiment(wildcards).evaluation
            score_paths = [evaluation.plan_score(wildcards.testset).path]
            check_paths = [stage.path for stage in evaluation.plan_leakage_check(wildcards.testset)]
        directory = _get_experiment_directory(wildcards)
        self._force_if_stale(f"{directory}/{wildcards.testset}/{ORIGIN_FILE}", score_paths)
        self._force_if_stale(
            f"{directory}/{wildcards.testset}/{RECIPE_FILE}", [self.serialize_recipe(wildcards)]
        )
        self._record_request(wildcards, score_paths + check_paths)
        return {"scores": score_paths, "checks": check_paths, "model": [f"{directory}/model"]}

    def request_summary(self, wildcards: Wildcards) -> list[str]:
        with exit_on_user_error():
            paths = [self._get_experiment(wildcards).evaluation.summary.path]
        self._force_if_stale(f"{_get_experiment_directory(wildcards)}/{ORIGIN_FILE}-data", paths)
        self._record_request(wildcards, paths)
        return paths

    def request_suspects(self, wildcards: Wildcards) -> list[str]:
        with exit_on_user_error():
            paths = [self._get_experiment(wildcards).evaluation.suspects.path]
        self._force_if_stale(f"{_get_experiment_directory(wildcards)}/{ORIGIN_FILE}-suspects", paths)
        self._record_request(wildcards, paths)
        return paths

    def request_pseudo_labels(self, wildcards: Wildcards) -> dict[str, list[str]]:
        with exit_on_user_error():
            model = self._get_experiment(wildcards).model
            if not isinstance(model, PseudoLabelGraph):
                raise UserError(f"Only a recipe that trains with corpus.unlabeled has {LABELS_TABLE}.")
            paths = [model.bundle.path]
        origin_path = f"{_get_experiment_directory(wildcards)}/{ORIGIN_FILE}-labels"
        self._force_if_stale(origin_path, [*paths, self.locate_unlabeled(wildcards)])
        self._record_request(wildcards, paths)
        return {"bundle": paths, "selections": [graph.selection.path for graph in model.later_rounds]}

    def locate_unlabeled(self, wildcards: Wildcards) -> str:
        """Return the JSON of the arguments of `UnlabeledListing.from_paths`. `.origin-labels` stores it."""
        unlabeled = self._get_experiment(wildcards).data.unlabeled
        return json.dumps([unlabeled.paths, unlabeled.manifest_options.to_stored()], separators=(",", ":"))

    def request_model(self, wildcards: Wildcards) -> dict[str, list[str]]:
        directory = Path(_get_experiment_directory(wildcards))
        with exit_on_user_error():
            model = self._get_experiment(wildcards).model
            paths = [model.bundle.path]
            record = RunRecord.read(directory)
        origin_path = f"{directory}/{ORIGIN_FILE}-model"
        self._force_if_stale(origin_path, [*paths, self.describe_model(wildcards)])
        # Snakemake calls `onstart`, which writes a new record, only if it has a job to run.
        if directory.exists() and (not record or record.is_abandoned):
            self.force_output(origin_path)
        upgrade_training_link(directory)
        self._record_request(wildcards, paths)
        return {"bundle": paths, "published_inputs": sorted(model.published_targets)}

    def describe_model(self, wildcards: Wildcards) -> str:
        """Return the JSON from which the model card is written. `.origin-model` stores it."""
        experiment = self._get_experiment(wildcards)
        recipe = experiment.recipe
        training: dict[str, Settings | None] = (
            {"tokens": recipe.tokens, "train": recipe.train, "average": recipe.average}
            if recipe.train
            else {}
        )
        if recipe.uses_pseudo_labels:
            training["pseudo_labels"] = recipe.pseudo_labels
        description = {
            "recipe": wildcards.recipe,
            "language": wildcards.lang,
            "corpus": recipe.corpus.name,
            "credit": experiment.data.credit if recipe.train or recipe.lm.needs_training else None,
            "synthetic": experiment.data.is_synthetic,
            "decode": recipe.decode.to_hash_dict(),
            "start": _format_pretrained_name(recipe),
            # Baselines are omitted, so that a setting added by a later release does not republish the model.
            "training": {name: settings.to_hash_dict() for name, settings in training.items() if settings},
        }
        return json.dumps(description, separators=(",", ":"))

    def serialize_recipe(self, wildcards: Wildcards) -> str:
        """Return the JSON that is published beside a test set's scores."""
        recipe = self._get_experiment(wildcards).recipe
        settings = recipe.to_full_dict()
        del settings["languages"], settings["corpus"]["test_sets"]
        if not recipe.uses_pseudo_labels:
            del (
                settings["pseudo_labels"],
                settings["corpus"]["unlabeled"],
                settings["corpus"]["unlabeled_parts"],
            )
        # `to_full_dict` omits file names, because hashes cover the files' content instead.
        if isinstance(recipe.model, PretrainedSettings):
            settings["model"]["from"] = recipe.model.source
        elif recipe.model.upstream:
            settings["model"]["upstream"]["name"] = recipe.model.upstream.name
        settings["lm"]["text"] = recipe.lm.text
        if recipe.lm.ngram:
            settings["lm"]["ngram"]["arpa"] = recipe.lm.ngram.arpa
        if recipe.phonemes:
            settings["phonemes"] = recipe.phonemes.model_dump()
        return json.dumps({"format": FORMAT, **settings}, separators=(",", ":"))

    def list_test_set_tables(self, wildcards: Wildcards) -> dict[str, list[str]]:
        directory = _get_experiment_directory(wildcards)
        with exit_on_user_error():
            experiment = self._get_experiment(wildcards)
        tables = [f"{directory}/{test_set}/wer.tsv" for test_set in experiment.data.test_sets]
        self._force_if_stale(f"{directory}/{ORIGIN_FILE}", tables)
        names = ["data.tsv", LABELS_TABLE] if experiment.recipe.uses_pseudo_labels else ["data.tsv"]
        return {"tables": tables, "data": [f"{directory}/{name}" for name in names]}

    def list_language_tables(self, wildcards: Wildcards) -> list[str]:
        with exit_on_user_error():
            languages = self.planner.config.get_languages(wildcards.recipe)
        tables = [f"{RESULTS}/{wildcards.recipe}/{language}/wer.tsv" for language in languages]
        self._force_if_stale(f"{RESULTS}/{wildcards.recipe}/{ORIGIN_FILE}", tables)
        return tables

    def list_language_reports(self, wildcards: Wildcards) -> list[str]:
        return [
            table.removesuffix("wer.tsv") + "report.html" for table in self.list_language_tables(wildcards)
        ]

    def list_provenance_files(self, wildcards: Wildcards) -> list[str]:
        """List files whose content changes with any result. Snakemake ignores an input with equal content."""
        recipe_name, paths = wildcards.recipe, []
        with exit_on_user_error():
            has_language = hasattr(wildcards, "lang")
            for language in (
                [wildcards.lang] if has_language else self.planner.config.get_languages(recipe_name)
            ):
                directory = f"{RESULTS}/{recipe_name}/{language}"
                for test_set in self.planner.get_experiment(recipe_name, language).data.test_sets:
                    paths += [
                        f"{directory}/{test_set}/{ORIGIN_FILE}",
                        f"{directory}/{test_set}/{RECIPE_FILE}",
                    ]
                paths.append(f"{directory}/{ORIGIN_FILE}-data")
        return paths

    def list_task_table_inputs(self, wildcards: Wildcards) -> list[str]:
        """`wildcards.result_name` is `<recipe>` or `<recipe>/<language>`."""
        recipe_name, *subdirectories = wildcards.result_name.split("/")
        with exit_on_user_error():
            config = self.planner.config
            languages = subdirectories[:1] or config.get_languages(recipe_name)
            if not any(config.get_recipe(recipe_name, language).tasks for language in languages):
                raise UserError(f"Only a recipe with `tasks` has {wildcards.table}.tsv. Request wer.tsv.")
        return [f"{RESULTS}/{wildcards.result_name}/wer.tsv"]

    def _force_if_stale(self, output: str, expected_lines: list[str]) -> None:
        """Publish again if the file `output` does not consist of `expected_lines`.

        Modification times cannot show this, because reverting a setting leads to older files. Nor can
        Snakemake's record of inputs, which is lost with the .snakemake directory.
        """
        path = Path(output)
        if path.parent.exists() and not (path.exists() and path.read_text().splitlines() == expected_lines):
            self.force_output(output)

    def _record_request(self, wildcards: Wildcards, stage_paths: list[str]) -> None:
        self.requested_paths[wildcards.recipe, wildcards.lang].update(stage_paths)

    def _get_experiment(self, wildcards: Wildcards) -> Experiment:
        return self.planner.get_experiment(wildcards.recipe, wildcards.lang)


def _format_pretrained_name(recipe: Recipe) -> str | None:
    """Name `model.from` without revealing a local path.

    `.origin-model` stores the result, so another wording would republish every model that has one.
    """
    if not isinstance(recipe.model, PretrainedSettings):
        return None
    source = recipe.model.source
    return f"`{source}`" if is_hub_id(source) else "a model on its maker's own disk"


def _get_experiment_directory(wildcards: Wildcards) -> str:
    return f"{RESULTS}/{wildcards.recipe}/{wildcards.lang}"
