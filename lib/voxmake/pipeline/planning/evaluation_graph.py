"""The stages that score a model and report on its data."""

from functools import cached_property
from pathlib import PurePath

from voxmake.config.lm import CORPUS_FILE_PREFIX
from voxmake.corpora.reader import TRAINING_SPLITS
from voxmake.pipeline.planning.data_graph import DataGraph
from voxmake.pipeline.planning.model_graph import ModelGraph
from voxmake.pipeline.planning.stage import Stage, StageInputs
from voxmake.utils.errors import UserError, format_unknown_name


class EvaluationGraph:
    def __init__(self, data: DataGraph, model: ModelGraph) -> None:
        self.data = data
        self.model = model
        self.recipe = data.recipe
        self.store = data.store

    def plan_decoding(self, test_set: str) -> list[Stage]:
        """Return one `decode` stage for each shard of `test_set`."""
        # The validation split is decoded on request, for tuning.
        available_splits = (*self.data.test_sets, "valid")
        if test_set not in available_splits:
            raise UserError(format_unknown_name("test set", test_set, available_splits))
        shards, manifest = self.data.plan_split(test_set)
        inputs: StageInputs = {"model": self.model.bundle, "manifest": manifest, "shards": shards}
        return [
            self.store.add(
                "decode",
                f"{self.data.experiment_name}-{test_set}-{shard_index + 1}of{len(shards)}",
                {
                    "decode": self.recipe.decode,
                    "shard_index": shard_index,
                    "search_version": self.model.search_version,
                    "unchecked_keys": self.recipe.list_unchecked_keys("decode"),
                },
                inputs,
                input_fraction=1 / len(shards),
            )
            for shard_index in range(len(shards))
        ]

    def plan_score(self, test_set: str) -> Stage:
        decode_stages = self.plan_decoding(test_set)
        arguments = {
            "test_set": test_set,
            "language": self.data.get_language(test_set),
            "is_synthetic": self.data.is_synthetic,
            "text": self.recipe.text,
            "decode": self.recipe.decode,
            "word_list_names": list(map(_describe_word_list, self.recipe.lm.words)),
        }
        inputs: StageInputs = {
            "model": self.model.bundle,
            "manifest": self.data.plan_split(test_set).manifest,
            "decode_outputs": decode_stages,
            "lm_text": [self.model.lm_text] if self.model.uses_extra_lm_text else [],
        }
        return self.store.add("score", f"{self.data.experiment_name}-{test_set}", arguments, inputs)

    def plan_leakage_check(self, test_set: str) -> list[Stage]:
        """Return the `check` stage, unless the test set and the training set were published together."""
        if not (self.recipe.train and self.data.needs_leakage_check(test_set)):
            return []
        train, valid, test = map(self.data.plan_split, ("train", "valid", test_set))
        train_manifests = self._list_train_split_manifests()
        is_valid_separate = valid.manifest not in (test.manifest, *train_manifests)
        inputs: StageInputs = {
            "train_manifests": train_manifests,
            "train_shards": train.shards,
            "valid_manifests": [valid.manifest] if is_valid_separate else [],
            "test_manifest": test.manifest,
            "test_shards": test.shards,
        }
        arguments = {
            "test_set": test_set,
            "joins_segments": bool(self.recipe.tasks and self.recipe.tasks.window_s),
        }
        return [self.store.add("check", f"{self.data.experiment_name}-{test_set}", arguments, inputs)]

    @cached_property
    def summary(self) -> Stage:
        """The counts of kept and rejected utterances in each split."""
        training_splits = TRAINING_SPLITS if self.recipe.train else ()
        splits = {name: self.data.plan_split(name) for name in (*training_splits, *self.data.test_sets)}
        arguments = {
            "shards_by_split": {
                name: [shard.path for shard in split.shards] for name, split in splits.items()
            },
            "sample_rate": self.data.sample_rate,
        }
        inputs = {
            "manifests": [split.manifest for split in splits.values()],
            "labels": [self.model.labels] if self.recipe.train else [],
            "unlabeled_manifests": self.data.unlabeled.manifests if self.recipe.uses_pseudo_labels else [],
        }
        return self.store.add("summary", self.data.experiment_name, arguments, inputs)

    @cached_property
    def suspects(self) -> Stage:
        """The ranking of training utterances by the disagreement between their text and their audio."""
        if self.recipe.starts_from_whisper:  # The stage would fail only after the training.
            raise UserError("suspects.tsv needs a CTC head, which Whisper does not have. Omit that target.")
        inputs: StageInputs = {
            "model": self.model.acoustic_model,
            "manifests": self._list_train_split_manifests(),
            "shards": self.data.plan_split("train").shards,
        }
        return self.store.add("suspects", self.data.experiment_name, {}, inputs)

    def _list_train_split_manifests(self) -> list[Stage]:
        """List the training manifest, and the validation manifest if it is held out from the same split."""
        train, valid = self.data.plan_split("train"), self.data.plan_split("valid")
        return [train.manifest, valid.manifest] if valid.shards == train.shards else [train.manifest]


def _describe_word_list(entry: str) -> str:
    """Name an entry of `lm.words` without a directory of the user's, as the notes may be shared."""
    member = entry.removeprefix(CORPUS_FILE_PREFIX)
    return PurePath(entry).name if member == entry else f"the corpus's {member}"
