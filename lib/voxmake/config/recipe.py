"""A complete recipe, and the validation that spans its sections."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from pydantic import Field, PositiveFloat, PrivateAttr, field_validator, model_validator

from voxmake.config.auto_search import expand_auto_search
from voxmake.config.base import Name, Settings
from voxmake.config.data import (
    CorpusSettings,
    DurationSettings,
    MixedCorpus,
    PhonemeSettings,
    TaskSettings,
    TextSettings,
    TokenSettings,
)
from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import LmSettings
from voxmake.config.model import ModelSettings, PretrainedSettings
from voxmake.config.pseudo_labels import PseudoLabelSettings
from voxmake.config.training import (
    COMPOSITES_UNSUPPORTED_MESSAGE,
    LOG_MELS_REQUIRED_MESSAGE,
    AverageSettings,
    TrainSettings,
)
from voxmake.config.unused import find_unused_keys, flatten_settings
from voxmake.config.upstream import AUTO_UPSTREAM

# With `adapt`, training chooses the keys in these sections that the recipe does not set.
ADAPTED_PREFIXES = ("model.encoder.", "train.")


class Recipe(Settings):
    """The settings of one language, after `extends` and `by_language` are applied."""

    languages: tuple[Name, ...] = Field(min_length=1)
    """The languages of the corpus to use. Each is a separate experiment."""
    adapt: bool = False
    """[Choose automatically](own-data.md#what-quick-chooses) the tokens, model and schedule that the recipe
    does not set"""
    corpus: CorpusSettings
    mix: tuple[MixedCorpus, ...] = ()
    """[Additional corpora](multitask.md#data), each with the keys of `corpus` and a list of `languages`"""
    group_validation: bool = False
    """For a corpus with no `valid` split, [hold out whole speakers](own-data.md#the-validation-set) even if
    there are fewer than 20, or else whole recordings"""
    tasks: TaskSettings | None = None
    """Prepare the data for [a multitask model](multitask.md)"""
    durations: DurationSettings = DurationSettings()
    text: TextSettings = TextSettings()
    phonemes: PhonemeSettings | None = None
    """[Train on phonemes](phonemes.md), from eSpeak NG, a dictionary or a function"""
    tokens: TokenSettings | None = TokenSettings()
    """The tokenizer to train; `null` keeps that of `model.from`, or lets `adapt` choose"""
    max_token_rate: PositiveFloat | None = None
    """With `adapt` and `tokens: null`, an open vocabulary gets the fewest BPE tokens that keep the mean
    number of tokens per second below this; `null` derives the number from the amount of text"""
    model: ModelSettings | PretrainedSettings = ModelSettings()
    """The architecture or, with `model.from`, [a pretrained model](models.md#fine-tune). `model.from` accepts
    only the dropout rates, the sample rate, which must be that model's, and
    the `language` of
    [Whisper](whisper.md#in-a-recipe) or [MMS](upstreams.md#language-adapters)."""
    train: TrainSettings | None = TrainSettings()
    """The training settings; `null` scores `model.from` without training it"""
    average: AverageSettings = AverageSettings()
    pseudo_labels: PseudoLabelSettings = PseudoLabelSettings()
    lm: LmSettings = LmSettings()
    decode: DecodeSettings = DecodeSettings()

    _given_keys: tuple[str, ...] = PrivateAttr(())
    _starts_from_whisper: bool = PrivateAttr(False)

    @field_validator("model", mode="before")
    @classmethod
    def _select_model_class(cls, value: Any) -> Any:
        """Select the union's member here, so that pydantic does not report an error once for each member."""
        if isinstance(value, dict) and "from" in value:
            return PretrainedSettings.model_validate(
                {"source" if key == "from" else key: value[key] for key in value}
            )
        return value if isinstance(value, PretrainedSettings) else ModelSettings.model_validate(value)

    # pydantic runs these two validators in reverse order.
    @model_validator(mode="before")
    @classmethod
    def _expand_auto_search(cls, values: Any) -> Any:
        return expand_auto_search(values) if isinstance(values, dict) else values

    @model_validator(mode="before")
    @classmethod
    def _disable_training_without_data(cls, values: Any) -> Any:
        """A pretrained model is only scored if `corpus.splits` has no training split and `mix` is empty."""
        if not isinstance(values, dict):
            return values
        corpus, model = values.get("corpus"), values.get("model")
        splits = corpus.get("splits") if isinstance(corpus, dict) else None
        has_only_test_data = (
            isinstance(splits, dict) and splits and not (splits.get("train") or values.get("mix"))
        )
        is_pretrained = isinstance(model, dict) and "from" in model
        return values | {"train": None} if has_only_test_data and is_pretrained else values

    @property
    def max_joined_s(self) -> float:
        """The maximum duration of joined segments: within `durations`, and within a window at any speed."""
        if not self.tasks:
            return 0.0
        min_speed = min(1.0, *self.train.augment.speeds) if self.train else 1.0
        return min(self.tasks.window_s * min_speed, self.durations.max_s - 0.001)

    @property
    def chooses_upstream(self) -> bool:
        upstream = self.model.upstream if isinstance(self.model, ModelSettings) else None
        return bool(upstream and upstream.name == AUTO_UPSTREAM)

    @property
    def uses_pseudo_labels(self) -> bool:
        return bool(self.train and self.corpus.unlabeled)

    def get_explicit_keys(self, *sections: str) -> set[str]:
        """Return the dotted keys in `sections` that some layer of the recipe sets."""
        return {key for section in sections for key in _iter_explicit_keys(getattr(self, section), section)}

    @property
    def starts_from_whisper(self) -> bool:
        """Whether planning has found `model.from` to be Whisper."""
        return self._starts_from_whisper

    def with_whisper(self, **sections: Settings) -> Self:
        """Return a copy that starts from Whisper, in which `sections` replace the recipe's own."""
        recipe = self.model_copy(update=sections)
        recipe._starts_from_whisper = True
        return recipe

    @property
    def given_keys(self) -> tuple[str, ...]:
        return self._given_keys

    def with_given_keys(self, keys: Iterable[str]) -> Self:
        """Return a copy that records the dotted `keys` which the recipe sets itself, and does not inherit."""
        recipe = self.model_copy()
        recipe._given_keys = tuple(keys)
        return recipe

    def list_unchecked_keys(self, *sections: str) -> list[str]:
        """List the given keys in `sections` that a stage must check, once it knows the model."""
        keys = [key for key in self._given_keys if key.partition(".")[0] in sections]
        if not (keys and (self.adapt or isinstance(self.model, PretrainedSettings))):
            return []
        # A key that is known to be unused has been accepted, for another language or a derived recipe.
        accepted_keys = find_unused_keys(keys, self.get_known_values())
        return [key for key in keys if key not in accepted_keys]

    def get_known_values(self) -> dict[str, Any]:
        """Return the values for `find_unused_keys`, except those that `model.from` or `adapt` decides."""
        values = flatten_settings(self.model_dump())
        language_models = {"has_transformer_lm": bool(self.lm.transformer), "has_ngram": bool(self.lm.ngram)}
        if self.lm.ngram and self.lm.ngram.arpa:
            del values["lm.ngram.unit"]
        if isinstance(self.model, PretrainedSettings):
            values = {key: value for key, value in values.items() if not key.startswith("model.")}
            values |= {"model.from": self.model.source, "model.multitask": values["tasks"]}
        if self.adapt:
            explicit_keys = self.get_explicit_keys("model", "train")
            values = {
                key: value
                for key, value in values.items()
                if key in explicit_keys or not key.startswith(ADAPTED_PREFIXES)
            }
        # A model that is not trained keeps its own language models.
        return values | {key: value for key, value in language_models.items() if value or self.train}

    def describe_partial_lr(self) -> str | None:
        """Return a warning if the recipe sets `train.optimizer.lr`, but leaves Muon's rate as it was."""
        if "train.optimizer.lr" not in self._given_keys or "train.optimizer.muon_lr" in self._given_keys:
            return None
        if not self.train or (isinstance(self.model, ModelSettings) and self.model.finetunes_upstream):
            return None
        adapted_type = "muon" if isinstance(self.model, ModelSettings) else "adamw"
        if self.get_known_values().get("train.optimizer.type", adapted_type) != "muon":
            return None
        return (
            "With Muon, train.optimizer.lr applies only to the few weights outside the blocks' matrices. "
            "The others follow train.optimizer.muon_lr. Set that too, or set train.optimizer.type to adamw."
        )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        errors = [
            *self._find_training_errors(),
            *self._find_language_model_errors(),
            *self._find_multitask_errors(),
        ]
        if errors:
            raise ValueError(" ".join(errors))
        return self

    def _find_training_errors(self) -> Iterator[str]:
        model, train = self.model, self.train
        if isinstance(model, ModelSettings) and not (train and (self.tokens or self.adapt)):
            yield "Only a recipe with model.from can omit `train` or `tokens`."
            return
        if not train:
            if self.tokens:
                yield "A new vocabulary needs training. Remove `tokens`."
            return
        if self.adapt and not train.minutes:
            yield "A recipe with `adapt` needs a time budget. Set train.minutes."
        # A pretrained model's architecture is known only once the model is loaded.
        if isinstance(model, ModelSettings):
            yield from self._find_head_errors(model, train)
            if model.upstream and train.augment.needs_log_mels:
                yield LOG_MELS_REQUIRED_MESSAGE
            if train.augment.adds_composites and not model.accepts_composites:
                yield COMPOSITES_UNSUPPORTED_MESSAGE
            if self.chooses_upstream and not self.adapt:
                yield "model.upstream.name: auto needs `adapt`. Extend quick-pretrained, or name a model."
            if (train.lora or train.top_layers) and not (model.finetunes_upstream or self.chooses_upstream):
                yield (
                    f"train.{'lora' if train.lora else 'top_layers'} needs an encoder with pretrained "
                    "weights. Remove it, or set model.from, or set model.upstream and model.encoder.block: "
                    "upstream."
                )
        if self.average.criterion not in (None, *train.criteria):
            yield f"Training keeps no epochs by {self.average.criterion}. Add it to train.other_criteria."
        if self.average.best > train.keep_best:
            yield (
                f"average.best is {self.average.best}, but training keeps {train.keep_best} checkpoints. "
                "Lower it, or raise train.keep_best."
            )

    def _find_head_errors(self, model: ModelSettings, train: TrainSettings) -> Iterator[str]:
        """Check that the search and the validation criteria use only heads that exist and are trained."""
        if model.decoder is None:
            if self.decode.search == "joint":
                yield "Joint search needs model.decoder. Set decode.search to greedy."
            if "accuracy" in train.criteria:
                yield "Accuracy needs model.decoder. Set train.criterion to loss or ctc_error."
        elif train.ctc_weight == 1:
            yield "train.ctc_weight 1 leaves the decoder untrained. For CTC alone, set model.decoder to null."
        elif train.ctc_weight == 0 and (
            self.decode.effective_ctc_weight > 0 or train.criterion == "ctc_error"
        ):
            yield (
                "train.ctc_weight 0 leaves CTC untrained. Raise it, or use joint search with "
                "decode.ctc_weight 0 and a train.criterion other than ctc_error."
            )

    def _find_language_model_errors(self) -> Iterator[str]:
        lm = self.lm
        if self.decode.search == "greedy" and (lm.ngram or lm.transformer or self.decode.tune):
            yield (
                "Greedy search has no language model and no weights, so lm.ngram, lm.transformer and "
                "decode.tune have no effect. Set decode.search to prefix."
            )
        if lm.text and not lm.needs_training:
            yield "Nothing is trained on lm.text. Set lm.ngram or lm.transformer, such as to {}."
        if lm.words and lm.ngram and (lm.ngram.arpa or lm.ngram.unit == "token"):
            yield "lm.words needs an n-gram of words that is estimated here. Set lm.ngram to {unit: word}."

    def _find_multitask_errors(self) -> Iterator[str]:
        tasks = self.tasks
        corpus_names = [corpus.name for corpus in (self.corpus, *self.mix)]
        if len(set(corpus_names)) < len(corpus_names):
            yield "Each corpus in `mix` needs a unique name."
        if any(corpus.unlabeled for corpus in self.mix):
            yield "A corpus in `mix` cannot have `unlabeled`. Add those paths to corpus.unlabeled."
        if tasks and self.corpus.unlabeled:
            yield "A recipe with `tasks` cannot use corpus.unlabeled. Set one of the two to null."
        if tasks and self.phonemes:
            yield "`tasks` and `phonemes` are mutually exclusive. Set one to null."
        if tasks and (self.decode.tune or self.lm.needs_training):
            yield (
                "A recipe with `tasks` trains no language model and tunes no search. "
                "Remove lm.ngram, lm.transformer and decode.tune."
            )
        if isinstance(self.model, PretrainedSettings):
            return
        multitask = self.model.multitask
        if bool(multitask) != bool(tasks):
            yield "`tasks` and model.multitask require each other. Set both, such as by extending owsm-ctc."
        elif tasks and multitask and tasks.window_s > multitask.window_s:
            yield f"tasks.window_s must be at most model.multitask.window_s, {multitask.window_s:g}."


def _iter_explicit_keys(value: object, key: str) -> Iterator[str]:
    """Fields in `HASH_EXCLUDED` are skipped, because these keys enter the run directory's hash."""
    if not isinstance(value, Settings):
        yield key
        return
    for name in value.model_fields_set - value.HASH_EXCLUDED:
        yield from _iter_explicit_keys(getattr(value, name), f"{key}.{value.get_serialized_names()[name]}")
