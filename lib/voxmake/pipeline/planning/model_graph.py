"""The stages from manifests to the bundle that decodes. Each is planned when a target first needs it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from voxmake.config.base import compute_hash
from voxmake.config.lm import CORPUS_FILE_PREFIX, LmSettings
from voxmake.config.model import ModelSettings, PretrainedSettings
from voxmake.config.training import TrainSettings
from voxmake.corpora.reader import TRAINING_SPLITS
from voxmake.models.importers.loading import ModelKind
from voxmake.pipeline.planning.corpus_source import IndexedSource
from voxmake.pipeline.planning.data_graph import DataGraph
from voxmake.pipeline.planning.external_data import create_files_source
from voxmake.pipeline.planning.model_check import find_model_kind, plan_checked_model
from voxmake.pipeline.planning.published_inputs import PublishedInputResolver
from voxmake.pipeline.planning.sources import create_model_source
from voxmake.pipeline.planning.stage import Source, Stage

# Change this when the same ARPA file would give another model. Estimated n-grams keep their hashes.
ARPA_READER_VERSION = "2"
# Change this when the frame-synchronous search would give other results. Other searches keep their hashes.
FRAME_SEARCH_VERSION = 2


class ModelGraph:
    """An optional stage is a list of one stage or none, which is how a rule receives it."""

    def __init__(self, data: DataGraph, resolve_published: PublishedInputResolver) -> None:
        self.data = data
        self.recipe = data.recipe
        self.planned_train_stage: Stage | None = None  # `train`, once a target has needed it
        self.published_targets: set[str] = set()  # the results of other experiments that planned stages read
        self.initial_model: list[Stage] = []  # the bundle whose training `train` continues
        self._resolve_published = resolve_published

    @cached_property
    def pretrained(self) -> list[Stage]:
        """The model that `model.from` names."""
        model = self.recipe.model
        if not isinstance(model, PretrainedSettings):
            return []
        source, language = self._plan_model_source(model.source), model.language
        if not language and find_model_kind(source) == ModelKind.LANGUAGE_ADAPTERS:
            language = self.data.get_language("valid")
        arguments = {
            "sample_rate": self.data.sample_rate,
            "expected_fingerprint": source.fingerprint,
            "language": language,
            "requires_language": "model.language" in self.recipe.given_keys,
            "expects_whisper": self.recipe.starts_from_whisper,
        }
        return [
            plan_checked_model(source, partial(self._add_stage, "pretrained", arguments), is_upstream=False)
        ]

    @cached_property
    def upstream(self) -> list[Stage]:
        model = self.recipe.model
        if not (isinstance(model, ModelSettings) and model.upstream):
            return []
        arguments, source = {"layers": model.upstream.layers}, self._plan_model_source(model.upstream.name)
        # Its name has no language, so that a corpus's languages share one copy.
        add_stage = partial(self.data.store.add, "upstream", self.recipe.corpus.name, arguments, {})
        return [plan_checked_model(source, add_stage, is_upstream=True)]

    @cached_property
    def features(self) -> list[Stage]:
        """The cached output of a frozen upstream."""
        model, train = self.recipe.model, self._train_settings
        if not isinstance(model, ModelSettings) or not model.upstream:
            return []
        if model.finetunes_upstream or not train.cache_gb:
            return []
        arguments = {
            "speeds": train.augment.speeds,
            "cache_gb": train.cache_gb,
            "summed_layers": model.upstream.summed_layers,
        }
        return [
            self._add_stage(
                "features", arguments, upstream=self.upstream, **self._manifest_inputs, **self._shard_inputs
            )
        ]

    @cached_property
    def tokenizer(self) -> Stage:
        """The stage whose output contains the tokenizer."""
        recipe = self.recipe
        if recipe.tokens:
            arguments = {"tokens": recipe.tokens, "has_tags": self.data.has_tags("train")}
            return self._add_stage("tokenizer", arguments, manifest=self._train_manifest)
        if recipe.train and (recipe.tasks or recipe.adapt) and not recipe.starts_from_whisper:
            arguments = {
                "adapt": recipe.adapt,
                "max_token_rate": recipe.max_token_rate if recipe.adapt else None,
                "sample_rate": self.data.sample_rate,
                "has_tags": self.data.has_tags("train"),
            }
            return self._add_stage(
                "vocabulary", arguments, pretrained=self.pretrained, manifest=self._train_manifest
            )
        return self.pretrained[0]

    @cached_property
    def labels(self) -> Stage:
        model, augment = self.recipe.model, self._train_settings.augment
        if isinstance(model, ModelSettings):
            is_multitask = model.multitask is not None
            framing, window_samples = model.framing, model.window_samples if is_multitask else None
        else:
            # The stage reads the framing and the window from the pretrained model.
            is_multitask = self.recipe.tasks is not None
            framing, window_samples = None, None
        arguments = {
            "framing": framing,
            "max_speed": max(augment.speeds),
            "time_stretch": augment.time_stretch,
            "is_multitask": is_multitask,
            "window_samples": window_samples,
            "min_speed": min(augment.speeds),
            "whisper_min_speed": min(augment.speeds) if self.recipe.starts_from_whisper else None,
        }
        return self._add_stage(
            "labels", arguments, tokenizer=self.tokenizer, pretrained=self.pretrained, **self._manifest_inputs
        )

    @cached_property
    def statistics(self) -> list[Stage]:
        model = self.recipe.model
        if not isinstance(model, ModelSettings) or model.normalize != "global":
            return []
        shards, manifest = self.data.plan_split("train")
        return [self._add_stage("statistics", {"frontend": model.frontend}, manifest=manifest, shards=shards)]

    @cached_property
    def train(self) -> Stage:
        recipe = self.recipe
        arguments = {
            "experiment_name": self.data.experiment_name,
            "model": recipe.model,
            "train": self._train_settings,
            # With `adapt`, training chooses every setting but these.
            "explicit_keys": sorted(recipe.get_explicit_keys("model", "train")) if recipe.adapt else None,
            "unchecked_keys": recipe.list_unchecked_keys("model", "train"),
        }
        if not self.initial_model and (warning := recipe.describe_partial_lr()):
            print(f"Warning: {self.data.experiment_name}: {warning}", file=sys.stderr)
        self.planned_train_stage = self._add_stage(
            "train",
            arguments,
            tokenizer=self.tokenizer,
            labels=self.labels,
            statistics=self.statistics,
            pretrained=self.pretrained,
            upstream=self.upstream,
            features=self.features,
            initial_model=self.initial_model,
            **self._shard_inputs,
        )
        return self.planned_train_stage

    @cached_property
    def acoustic_model(self) -> Stage:
        """The bundle before language models are added and search weights are tuned."""
        recipe = self.recipe
        if not recipe.train:
            return self.pretrained[0]
        arguments = {
            "model": recipe.model,
            "text": recipe.text,
            "criterion": recipe.train.criterion,
            "average": recipe.average,
            "other_criteria": list(recipe.train.other_criteria),
            "may_choose_frontend": recipe.adapt and isinstance(recipe.model, ModelSettings),
        }
        return self._add_stage(
            "average",
            arguments,
            train_output=self.train,
            tokenizer=self.tokenizer,
            pretrained=self.pretrained,
            upstream=self.upstream,
            manifest=self._train_manifest,
        )

    @property
    def uses_extra_lm_text(self) -> bool:
        return bool(self.recipe.lm.text) and self.recipe.lm.needs_training

    @cached_property
    def lm_text(self) -> Stage:
        recipe = self.recipe
        source = self._plan_files_source("lm.text", recipe.lm.text)
        # Only `lm.text` is passed, so that the language models' own settings do not change this hash.
        text_only = LmSettings.from_baselines(text=source.files)
        # Without `lm.text`, neither the test sets nor the language can affect the result.
        test_sets = self.data.test_sets if self.uses_extra_lm_text else ()
        language = self.data.get_language("valid") if self.uses_extra_lm_text else ""
        return self._add_stage(
            "lm_text",
            {"lm": text_only, "text": recipe.text, "phonemes": recipe.phonemes, "language": language},
            source,
            train_manifests=[self._train_manifest] if recipe.lm.needs_training else [],
            valid_manifest=self.data.plan_split("valid").manifest,
            test_manifests=[self.data.plan_split(test_set).manifest for test_set in test_sets],
            tokenizer=self.tokenizer,
        )

    @cached_property
    def transformer_lm(self) -> list[Stage]:
        lm = self.recipe.lm
        if not lm.transformer:
            return []
        arguments = {"experiment_name": self.data.experiment_name, "lm": lm.transformer, "lm_train": lm.train}
        return [self._add_stage("train_lm", arguments, lm_text=self.lm_text, tokenizer=self.tokenizer)]

    @cached_property
    def ngram(self) -> list[Stage]:
        ngram = self.recipe.lm.ngram
        if not ngram:
            return []
        if ngram.arpa:
            source = self._plan_files_source("lm.ngram.arpa", [ngram.arpa], ARPA_READER_VERSION)
            ngram = ngram.model_copy(update={"arpa": source.files[0]})
        else:
            source = create_files_source("lm.ngram.arpa", [])
        word_lists = list(map(self._plan_word_list, self.recipe.lm.words))
        inputs = {"lm_text": self.lm_text, "tokenizer": self.tokenizer}
        return [self._add_stage("ngram", {"ngram": ngram}, source, word_lists=word_lists, **inputs)]

    @property
    def search_version(self) -> int:
        """The `search_version` of the stages that decode. A model that is not trained may have an n-gram."""
        recipe = self.recipe
        may_have_only_ngram = (recipe.lm.ngram or not recipe.train) and not recipe.lm.transformer
        return FRAME_SEARCH_VERSION if may_have_only_ngram and recipe.decode.allows_frame_search else 1

    @cached_property
    def bundle(self) -> Stage:
        """The bundle that decodes and is published."""
        recipe, bundle = self.recipe, self.acoustic_model
        if self.transformer_lm or self.ngram:
            arguments = {"lm": recipe.lm.transformer}
            bundle = self._add_stage(
                "fuse", arguments, model=bundle, transformer=self.transformer_lm, ngram=self.ngram
            )
        if not recipe.decode.tune:
            return bundle
        shards, manifest = self.data.plan_split("valid")
        return self._add_stage(
            "tune",
            {
                "decode": recipe.decode,
                "text": recipe.text,
                "language": self.data.get_language("valid"),
                "search_version": self.search_version,
            },
            model=bundle,
            manifest=manifest,
            shards=shards,
        )

    @property
    def _train_manifest(self) -> Stage:
        return self.data.plan_split("train").manifest

    @property
    def _manifest_inputs(self) -> dict[str, Stage]:
        return {f"{split}_manifest": self.data.plan_split(split).manifest for split in TRAINING_SPLITS}

    @property
    def _shard_inputs(self) -> dict[str, list[Stage]]:
        return {f"{split}_shards": self.data.plan_split(split).shards for split in TRAINING_SPLITS}

    @property
    def _train_settings(self) -> TrainSettings:
        assert self.recipe.train
        return self.recipe.train

    def _plan_word_list(self, name: str) -> Stage:
        """`name` is an entry of `lm.words`."""
        recipe, language = self.recipe, self.data.get_language("valid")
        member = name.removeprefix(CORPUS_FILE_PREFIX)
        if member == name:
            source, index = IndexedSource(self._plan_files_source("lm.words", [name]), [])
        else:
            source, index = self.data.source.locate_file(language, member, "lm.words")
        arguments = {
            "path": "" if index else source.files[0],
            "member": member if index else "",
            "text": recipe.text,
            "phonemes": recipe.phonemes,
            "language": language,
        }
        return self._add_stage("word_list", arguments, source, index=index, tokenizer=self.tokenizer)

    def _plan_model_source(self, model: str) -> Source:
        if published := self._resolve_published(model):
            self.published_targets.add(published.target)
            path = published.stored_path
            return Source(path, compute_hash(path), (published.stage.path,))
        return create_model_source(model)

    def _plan_files_source(self, key: str, names: Sequence[str], *extra_values: str) -> Source:
        """The job must read the source's `files`, in which a published file has its path in the store."""
        published = {name: result for name in names if (result := self._resolve_published(name))}
        source = create_files_source(key, [name for name in names if name not in published], *extra_values)
        if not published:
            return source
        self.published_targets.update(result.target for result in published.values())
        stored_paths = [published[name].stored_path if name in published else None for name in names]
        return replace(
            source,
            fingerprint=compute_hash(source.fingerprint, stored_paths),
            producer_paths=tuple(result.stage.path for result in published.values()),
            files=tuple(path or name for path, name in zip(stored_paths, names, strict=True)),
        )

    def _add_stage(
        self,
        rule_name: str,
        arguments: Mapping[str, Any],
        source: Source | None = None,
        /,
        **inputs: Stage | Sequence[Stage],
    ) -> Stage:
        return self.data.store.add(rule_name, self.data.experiment_name, arguments, inputs, source)
