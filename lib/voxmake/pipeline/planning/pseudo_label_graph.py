"""The rounds of pseudo-labelling. Round 0 is the recipe's training on its transcripts alone."""

from functools import cached_property

from voxmake.pipeline.planning.data_graph import DataGraph
from voxmake.pipeline.planning.evaluation_graph import EvaluationGraph
from voxmake.pipeline.planning.model_graph import ModelGraph
from voxmake.pipeline.planning.published_inputs import PublishedInputResolver
from voxmake.pipeline.planning.stage import Stage


class RoundGraph(ModelGraph):
    """Continues the training of `teacher` on the transcripts and on that model's labels.

    Only the training set differs from round 0's. The tokenizer, the language models and the validation set
    are planned as for that round, and so are the same stages.
    """

    def __init__(
        self, teacher: ModelGraph, round_number: int, resolve_published: PublishedInputResolver
    ) -> None:
        super().__init__(teacher.data, resolve_published)
        self.initial_model = [teacher.acoustic_model]
        self.selection = self._plan_selection(teacher.bundle, f"round{round_number}")

    def _plan_selection(self, bundle: Stage, round_name: str) -> Stage:
        data, unlabeled, recipe = self.data, self.data.unlabeled, self.recipe
        parts = zip(unlabeled.list_part_names(round_name), unlabeled.shards, unlabeled.manifests, strict=True)
        pseudo_labels = [
            data.store.add(
                "pseudo_label",
                name,
                {"decode": recipe.decode, "search_version": self.search_version},
                {"model": bundle, "manifest": manifest, "shards": shard},
            )
            for name, shard, manifest in parts
        ]
        train_shards, train_manifest = data.plan_split("train")
        arguments = {
            "corpus_name": recipe.corpus.name,
            "first_shard": len(train_shards),
            "keep": recipe.pseudo_labels.keep,
            "min_transcribed": recipe.pseudo_labels.min_transcribed,
        }
        name = f"{data.experiment_name}-{round_name}"
        return data.store.add(
            "select_labels", name, arguments, {"manifest": train_manifest, "pseudo_labels": pseudo_labels}
        )

    @property
    def _manifest_inputs(self) -> dict[str, Stage]:
        return super()._manifest_inputs | {"train_manifest": self.selection}

    @property
    def _shard_inputs(self) -> dict[str, list[Stage]]:
        inputs = super()._shard_inputs
        return inputs | {"train_shards": inputs["train_shards"] + self.data.unlabeled.shards}


class PseudoLabelGraph(ModelGraph):
    """Its `bundle` is that of the best round. Its other stages are those of round 0."""

    def __init__(self, data: DataGraph, resolve_published: PublishedInputResolver) -> None:
        super().__init__(data, resolve_published)
        self._first_round = ModelGraph(data, resolve_published)
        self.published_targets = self._first_round.published_targets

    @cached_property
    def later_rounds(self) -> list[RoundGraph]:
        rounds: list[RoundGraph] = []
        for round_number in range(1, self.recipe.pseudo_labels.rounds + 1):
            rounds.append(
                RoundGraph(rounds[-1] if rounds else self._first_round, round_number, self._resolve_published)
            )
        return rounds

    @cached_property
    def bundle(self) -> Stage:
        rounds = [self._first_round, *self.later_rounds]
        self.planned_train_stage = self._first_round.train
        return self._add_stage(
            "select_round",
            {"sample_rate": self.data.sample_rate},
            models=[graph.bundle for graph in rounds],
            train_outputs=[graph.train for graph in rounds],
            scores=[EvaluationGraph(self.data, graph).plan_score("valid") for graph in rounds],
            selections=[graph.selection for graph in self.later_rounds],
        )
