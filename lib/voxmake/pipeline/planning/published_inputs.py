"""Resolves a setting that names another experiment's result, such as `model.from: results/a/en/model`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from voxmake.config.loading import Config
from voxmake.config.model import PretrainedSettings
from voxmake.evaluation.results.files import ORIGIN_FILE
from voxmake.pipeline.planning.names import RESULTS
from voxmake.pipeline.planning.stage import Stage
from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from voxmake.pipeline.planning.experiment import Experiment

MODEL_DIRECTORY = "model"
# The files of a test set that a setting can use as text.
TEST_SET_FILES = ("hyp.txt", "ref.txt")


class PublishedInput(NamedTuple):
    stage: Stage  # It is planned with the other experiment's present settings.
    stored_path: str  # within `stage.path`
    target: str  # the Snakemake target that publishes it


PublishedInputResolver = Callable[[str], PublishedInput | None]


class DependencyCycleError(UserError):
    pass


class PublishedInputs:
    def __init__(self, config: Config, get_experiment: Callable[[str, str], "Experiment"]) -> None:
        self._config = config
        self._get_experiment = get_experiment
        self._pending_targets: list[str] = []

    def resolve_path(self, name: str) -> PublishedInput | None:
        """Return None if `name` is to be read as an ordinary file or directory."""
        if not (parts := self._split_path(name)):
            return None
        recipe_name, language, *rest = parts
        subdirectory, *stored_parts = rest or [MODEL_DIRECTORY]
        experiment_directory = f"{RESULTS}/{recipe_name}/{language}"
        if subdirectory == MODEL_DIRECTORY:
            target, origin_name = f"{experiment_directory}/{MODEL_DIRECTORY}", f"{ORIGIN_FILE}-model"
        elif "/".join(stored_parts) in TEST_SET_FILES:
            target, origin_name = "/".join((RESULTS, *parts)), f"{subdirectory}/{ORIGIN_FILE}"
        else:
            return None
        is_present = Path(target).exists()
        if is_present and not Path(experiment_directory, origin_name).exists():
            return None  # The user has put it there, and publishing would overwrite it.
        try:
            stage = self._plan_target(target, recipe_name, language, subdirectory)
        except UserError as error:
            if isinstance(error, DependencyCycleError) or not is_present:
                raise
            print(f"Using {target} as it is, because its recipe cannot be planned. {error}", file=sys.stderr)
            return None
        return PublishedInput(stage, "/".join((stage.path, *stored_parts)), target)

    def find_original_model(self, name: str) -> str | None:
        """Follow `model.from` from `name` to a model that no recipe makes. None if there is none."""
        visited_names = set()
        while name not in visited_names and (parts := self._split_path(name)):
            visited_names.add(name)
            model = self._config.recipes[parts[0]][parts[1]].model
            if not isinstance(model, PretrainedSettings):
                return None
            name = model.source
        return name

    def _split_path(self, name: str) -> tuple[str, ...]:
        """Return the recipe, the language and any further parts of a path in an experiment, or else none."""
        path, results_directory = Path(name).expanduser().resolve(), Path(RESULTS).resolve()
        parts = path.relative_to(results_directory).parts if path.is_relative_to(results_directory) else ()
        return parts if len(parts) >= 2 and parts[1] in self._config.recipes.get(parts[0], ()) else ()

    def _plan_target(self, target: str, recipe_name: str, language: str, subdirectory: str) -> Stage:
        if target in self._pending_targets:
            cycle = " -> ".join([*self._pending_targets[self._pending_targets.index(target) :], target])
            raise DependencyCycleError(
                f"These results are made from each other: {cycle}. "
                f"Copy one of them out of {RESULTS}/, and name the copy in the recipe that reads it."
            )
        self._pending_targets.append(target)
        try:
            experiment = self._get_experiment(recipe_name, language)
            if subdirectory == MODEL_DIRECTORY:
                return experiment.model.bundle
            return experiment.evaluation.plan_score(subdirectory)
        finally:
            self._pending_targets.pop()
