"""One recipe in one language."""

from collections.abc import Sequence

from voxmake.config.recipe import Recipe
from voxmake.pipeline.planning.corpus_source import CorpusSource
from voxmake.pipeline.planning.data_graph import DataGraph
from voxmake.pipeline.planning.evaluation_graph import EvaluationGraph
from voxmake.pipeline.planning.model_graph import ModelGraph
from voxmake.pipeline.planning.pseudo_label_graph import PseudoLabelGraph
from voxmake.pipeline.planning.published_inputs import PublishedInputResolver


class Experiment:
    """The stages of an experiment, in three graphs that each plan a stage when it is first requested.

    `source` is the source of `recipe.corpus`, and `mix_sources` has one for each corpus in `recipe.mix`.
    """

    def __init__(
        self,
        recipe: Recipe,
        language: str,
        source: CorpusSource,
        mix_sources: Sequence[CorpusSource],
        resolve_published: PublishedInputResolver,
    ) -> None:
        self.recipe = recipe
        self.language = language
        self.store = source.store
        self.data = DataGraph(recipe, language, source, mix_sources)
        self.model = (PseudoLabelGraph if recipe.uses_pseudo_labels else ModelGraph)(
            self.data, resolve_published
        )
        self.evaluation = EvaluationGraph(self.data, self.model)

    @property
    def name(self) -> str:
        return self.data.experiment_name
