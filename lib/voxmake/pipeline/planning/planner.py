"""Resolves a recipe's name, or a path in the store, to planned stages."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from voxmake.config.data import CorpusSettings
from voxmake.config.loading import Config
from voxmake.config.model import PretrainedSettings
from voxmake.config.recipe import Recipe
from voxmake.config.whisper_recipe import adapt_recipe_to_whisper
from voxmake.corpora.reader import TRAINING_SPLITS
from voxmake.corpora.readers import CUSTOM_READERS, READERS
from voxmake.pipeline.planning.corpus_source import CorpusSource
from voxmake.pipeline.planning.data_graph import DataGraph
from voxmake.pipeline.planning.experiment import Experiment
from voxmake.pipeline.planning.model_check import is_whisper
from voxmake.pipeline.planning.names import RESULTS
from voxmake.pipeline.planning.published_inputs import PublishedInputs
from voxmake.pipeline.planning.sources import create_corpus_source
from voxmake.pipeline.planning.stage import Stage, Store
from voxmake.pipeline.planning.upstream_chooser import UpstreamChooser
from voxmake.utils.errors import UserError, format_unknown_name

# An experiment's directory has these subdirectories besides one for each test set.
RESERVED_SPLIT_NAMES = frozenset({"model", "training", "text"})


class Planner:
    def __init__(self, config: Config, upstream_chooser: UpstreamChooser | None = None) -> None:
        self.config = config
        self.upstream_chooser = upstream_chooser or UpstreamChooser()
        self.store = Store()
        self._sources: dict[CorpusSettings, CorpusSource] = {}
        self._published_inputs = PublishedInputs(config, self.get_experiment)
        self.experiments: dict[tuple[str, str], Experiment] = {}
        for recipe_name, language, recipe in self._iter_recipes():
            _validate_corpus(recipe_name, language, recipe.corpus)
            for corpus in recipe.mix:
                for mix_language in corpus.languages:
                    _validate_corpus(recipe_name, mix_language, corpus)

    def get_experiment(self, recipe_name: str, language: str) -> Experiment:
        if (recipe_name, language) not in self.experiments:
            recipe = self.config.get_recipe(recipe_name, language)
            if isinstance(recipe.model, PretrainedSettings):
                experiment_directory = Path(RESULTS, recipe_name, language).resolve()
                if Path(recipe.model.source).resolve().is_relative_to(experiment_directory):
                    raise UserError(
                        f"Recipe {recipe_name} would replace the model that model.from names. "
                        "Give the recipe a new name."
                    )
                original_model = self._published_inputs.find_original_model(recipe.model.source)
                # A published model is used as it is if its own source has been removed.
                if original_model and is_whisper(*dict.fromkeys((original_model, recipe.model.source))):
                    recipe = adapt_recipe_to_whisper(recipe, language, f"Recipe {recipe_name}")
            source, *mix_sources = map(self._get_source, (recipe.corpus, *recipe.mix))
            if recipe.chooses_upstream:
                recipe = self.upstream_chooser.resolve_recipe(
                    DataGraph(recipe, language, source, mix_sources)
                )
            self.experiments[recipe_name, language] = Experiment(
                recipe, language, source, mix_sources, self._published_inputs.resolve_path
            )
        return self.experiments[recipe_name, language]

    def get_stage(self, path: str) -> Stage:
        if path not in self.store.stages:
            self._plan_until_found(path)
        return self.store.stages[path]

    def _get_source(self, corpus: CorpusSettings) -> CorpusSource:
        if corpus not in self._sources:
            location = self.config.sources.get(corpus.name)
            self._sources[corpus] = create_corpus_source(corpus, location, self.store)
        return self._sources[corpus]

    def _plan_until_found(self, path: str) -> None:
        """A cluster job's target is a path in the store, which does not name its recipe."""
        stage_name = path.split("/", 3)[-1]
        candidates = [
            (recipe_name, language)
            for recipe_name, language, recipe in self._iter_recipes()
            if any(stage_name.startswith(f"{corpus.name}-") for corpus in (recipe.corpus, *recipe.mix))
        ]
        # Try first the experiments whose language is in the stage's name.
        candidates.sort(key=lambda candidate: f"-{candidate[1]}-" not in stage_name)
        for recipe_name, language in candidates:
            _plan_available_stages(self.get_experiment(recipe_name, language))
            if path in self.store.stages:
                return
        raise UserError(
            f"No recipe leads to {path}: the settings or the data have changed since it was planned. "
            "Request a target under results/<recipe>/ again."
        )

    def _iter_recipes(self) -> Iterator[tuple[str, str, Recipe]]:
        for recipe_name, by_language in self.config.recipes.items():
            for language, recipe in by_language.items():
                yield recipe_name, language, recipe


def _plan_available_stages(experiment: Experiment) -> None:
    """Plan every stage except those whose data is missing, which the requested stage may not need."""
    evaluation = experiment.evaluation
    for test_set in ("valid", *experiment.data.test_sets):
        with suppress(UserError):
            evaluation.plan_score(test_set)
            evaluation.plan_leakage_check(test_set)
    with suppress(UserError):
        _ = evaluation.summary
    with suppress(UserError):
        _ = evaluation.suspects


def _validate_corpus(recipe_name: str, language: str, corpus: CorpusSettings) -> None:
    location = f"Recipe {recipe_name}"
    if corpus.reader in CUSTOM_READERS:
        test_sets = tuple(split for split, _ in corpus.splits if split not in TRAINING_SPLITS)
        if reserved_names := RESERVED_SPLIT_NAMES.intersection(test_sets):
            raise UserError(
                f"{location}, corpus.splits: the name {min(reserved_names)} is reserved. Choose another."
            )
    else:
        if corpus.reader not in READERS:
            error = format_unknown_name("reader", corpus.reader, [*READERS, *CUSTOM_READERS])
            raise UserError(f"{location}, corpus.reader: {error}")
        if corpus.splits:
            raise UserError(f"{location}: {corpus.reader} has its own splits. Set corpus.reader to listed.")
        reader = READERS[corpus.reader]
        if language not in reader.hours:
            raise UserError(
                f"{location}, languages: {format_unknown_name('language', language, reader.hours)}"
            )
        test_sets = reader.test_sets
    for test_set in corpus.test_sets or ():
        if test_set not in test_sets:
            raise UserError(
                f"{location}, corpus.test_sets: {format_unknown_name('test set', test_set, test_sets)}"
            )
