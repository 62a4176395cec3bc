"""The stages from a corpus to the shards and the manifest of each split."""

from collections.abc import Sequence
from typing import NamedTuple

from voxmake.config.recipe import Recipe
from voxmake.corpora.reader import TRAINING_SPLITS, Subset
from voxmake.corpora.readers import CUSTOM_READERS
from voxmake.pipeline.planning.corpus_source import CorpusSource
from voxmake.pipeline.planning.sources import create_phoneme_source
from voxmake.pipeline.planning.stage import Stage
from voxmake.pipeline.planning.unlabeled_graph import UnlabeledGraph
from voxmake.text.clean import uses_script_rules


class CorpusSplit(NamedTuple):
    """One corpus's contribution to a split of the recipe."""

    source: CorpusSource
    language: str
    split: str
    id_prefix: str = ""  # keeps its utterance ids distinct from those of other corpora


class SplitStages(NamedTuple):
    shards: list[Stage]
    manifest: Stage


class DataGraph:
    def __init__(
        self, recipe: Recipe, language: str, source: CorpusSource, mix_sources: Sequence[CorpusSource]
    ) -> None:
        self.recipe = recipe
        self.source = source
        self.mix_sources = mix_sources
        self.store = source.store
        self.experiment_name = f"{recipe.corpus.name}-{language}"
        self.sample_rate = recipe.model.frontend.sample_rate
        self._corpus_splits = _assign_corpus_splits(recipe, language, source, mix_sources)
        self.test_sets = tuple(name for name in self._corpus_splits if name not in TRAINING_SPLITS) or (
            "valid",
        )
        self.unlabeled = UnlabeledGraph(self)
        self._planned_splits: dict[str, SplitStages] = {}

    @property
    def is_synthetic(self) -> bool:
        return any(corpus.synthesis for corpus in (self.recipe.corpus, *self.recipe.mix))

    @property
    def credit(self) -> str:
        """The attribution of every corpus, for the model card."""
        credits = [source.credit for source in (self.source, *self.mix_sources) if source.credit]
        return " And from ".join(dict.fromkeys(credits))

    def needs_leakage_check(self, test_set: str) -> bool:
        """A published test set needs it only if another corpus contributes to training."""
        source, _, split, _ = self._corpus_splits[test_set][0]
        is_mixed = any(corpus_split.source is not source for corpus_split in self._corpus_splits["train"])
        return source.needs_leakage_check(split) or (is_mixed and test_set != "valid")

    def get_language(self, split: str) -> str:
        """Return the language of those utterances of `split` that have none of their own."""
        return self._corpus_splits[split][0].language

    def has_tags(self, split: str) -> bool:
        """Return whether the transcripts of `split` may contain non-speech tags."""
        return any(
            source.has_tags(subset, source.get_manifest_options(self.recipe, subset))
            for source, language, source_split, _ in self._corpus_splits[split]
            for subset in source.list_subsets(language, source_split)
        )

    def count_training_utterances(self) -> int:
        """Count the rows of the training set's input manifests. A built-in corpus has none."""
        return sum(
            source.count_utterances(self.recipe, language, split)
            for source, language, split, _ in self._corpus_splits["train"]
        )

    def estimate_training_hours(self) -> float:
        return sum(
            source.estimate_hours(self.recipe, language, split)
            for source, language, split, _ in self._corpus_splits["train"]
        )

    def plan_split(self, split: str) -> SplitStages:
        """Return the stages of "train", "valid" or one of the `test_sets`."""
        if split not in self._planned_splits:
            shards, manifest = self._plan_pooled_subsets(split)
            self._planned_splits[split] = SplitStages(shards, self._plan_text_stages(split, manifest))
        return self._planned_splits[split]

    def _plan_pooled_subsets(self, split: str) -> SplitStages:
        subsets = [
            (corpus_split, subset)
            for corpus_split in self._corpus_splits[split]
            for subset in corpus_split.source.list_subsets(corpus_split.language, corpus_split.split)
        ]
        subset_stages = [self._plan_subset(corpus_split, subset) for corpus_split, subset in subsets]
        train = self.recipe.train
        needs_metadata = self.recipe.tasks or (train and train.weights and split == "train")
        if len(subsets) == 1 and not needs_metadata:
            return subset_stages[0]

        id_prefixes, metadata = [], []
        for (source, language, _, id_prefix), subset in subsets:
            id_prefixes.append(id_prefix if subset.language == language else f"{id_prefix}{subset.language}_")
            metadata.append((source.corpus.name, source.corpus.reader, subset.language))
        arguments = {
            "id_prefixes": id_prefixes,
            "shard_counts": [len(stages.shards) for stages in subset_stages],
            "subset_metadata": metadata if needs_metadata else [],
        }
        inputs = {"manifests": [stages.manifest for stages in subset_stages]}
        manifest = self.store.add("pool", f"{self.experiment_name}-{split}", arguments, inputs)
        return SplitStages([shard for stages in subset_stages for shard in stages.shards], manifest)

    def _plan_text_stages(self, split: str, manifest: Stage) -> Stage:
        """Add the stages that rewrite the text of `manifest`, and return the last."""
        recipe, name = self.recipe, f"{self.experiment_name}-{split}"
        if recipe.phonemes:
            arguments = {
                "phonemes": recipe.phonemes,
                "split": split,
                "is_test": split not in TRAINING_SPLITS,
                "has_tags": self.has_tags(split),
            }
            source = create_phoneme_source(recipe.phonemes)
            manifest = self.store.add("phonemize", name, arguments, {"manifest": manifest}, source)
        if recipe.tasks:
            manifest = self.store.add(
                "tasks", name, {"text": recipe.text, "split": split}, {"manifest": manifest}
            )
        return manifest

    def _plan_subset(self, corpus_split: CorpusSplit, subset: Subset) -> SplitStages:
        """The shards do not depend on the recipe's split, so all splits that contain `subset` share them."""
        recipe, store, source, split = self.recipe, self.store, corpus_split.source, corpus_split.split
        corpus = source.corpus
        name = f"{corpus.name}-{subset.language}-{subset.split}"
        options = source.get_manifest_options(recipe, subset)
        subset_arguments = {
            "reader": corpus.reader,
            **subset._asdict(),
            "sample_rate": self.sample_rate,
            "manifest_options": options,
        }

        audio, index = source.locate_audio(subset, options)
        # A validation set that is held out from the training set is in the training set's shards.
        is_partitioned = source.is_partitioned(subset)
        sharded_split = "train" if is_partitioned else split
        shard_count = {"train": corpus.train_parts, "valid": 1}.get(sharded_split, corpus.test_parts)
        shards = []
        for shard_index in range(shard_count):
            shard_name, fraction = f"{name}-{shard_index + 1}of{shard_count}", 1 / shard_count
            arguments = subset_arguments | {
                "shard_index": shard_index,
                "shard_count": shard_count,
                "decoding_version": source.decoding_version,
            }
            converted = store.add("convert", shard_name, arguments, {"index": index}, audio, fraction)
            shards.append(
                store.add("shard", shard_name, {}, {"converted_audio": converted}, input_fraction=fraction)
            )

        transcripts, index = source.locate_transcripts(subset, options)
        is_affected = corpus.reader in CUSTOM_READERS or uses_script_rules(recipe.text, subset.language)
        arguments = subset_arguments | {
            "cleaning_version": 2 if is_affected else 1,
            "text": recipe.text,
            "durations": recipe.durations if split in TRAINING_SPLITS else None,
            "has_tasks": recipe.tasks is not None,
            "train_partition": split if is_partitioned else None,
            "group_validation": is_partitioned and recipe.group_validation,
        }
        manifest = store.add("manifest", name, arguments, {"index": index, "shards": shards}, transcripts)
        return SplitStages(shards, manifest)


def _assign_corpus_splits(
    recipe: Recipe, language: str, source: CorpusSource, mix_sources: Sequence[CorpusSource]
) -> dict[str, list[CorpusSplit]]:
    """Map each split of the recipe to the corpus splits that it consists of."""
    split_names = (*TRAINING_SPLITS, *(recipe.corpus.test_sets or source.test_sets))
    assignments = {split: [CorpusSplit(source, language, split)] for split in split_names}
    for corpus, mix_source in zip(recipe.mix, mix_sources, strict=True):
        for mix_language in corpus.languages:
            prefix = f"{corpus.name}_{mix_language}_"
            for split in TRAINING_SPLITS:
                assignments[split].append(CorpusSplit(mix_source, mix_language, split, prefix))
            for split in mix_source.test_sets if corpus.test_sets is None else corpus.test_sets:
                assignments[prefix + split] = [CorpusSplit(mix_source, mix_language, split)]
    for split in TRAINING_SPLITS:
        # In a mix, a corpus may serve only for testing.
        trainable = [
            corpus_split for corpus_split in assignments[split] if corpus_split.source.has_train_split
        ]
        assignments[split] = trainable or assignments[split]
    return assignments
