"""Settings for the language models."""

import re
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from voxmake.config.base import Settings
from voxmake.config.model import DecoderSettings
from voxmake.config.training import OptimizerSettings, TrainSettings

MAX_NGRAM_ORDER = 10
MAX_MICRO_BATCH_TOKENS = 10_000
# At least this many of the best epochs are retained, so that averaging fewer needs no retraining.
MIN_RETAINED_EPOCHS = 10
# An entry of `lm.words` with this prefix names a file within a built-in corpus.
CORPUS_FILE_PREFIX = "corpus:"
CORPUS_FILE_PATTERN = re.compile(CORPUS_FILE_PREFIX + r"[^/.*?\[][^*?\[]*")


class NgramSettings(Settings):
    # The hash covers the file's content, as an input, and not its location.
    HASH_EXCLUDED = frozenset({"arpa"})

    order: int = Field(default=3, ge=1, le=MAX_NGRAM_ORDER)
    """The length of the longest n-grams"""
    unit: Literal["token", "word", "auto"] = "token"
    """The unit of the n-grams: the model's tokens, words, or [whichever suits](language-models.md#n-grams)
    the text"""
    arpa: str | None = None
    """An existing ARPA file, which may be compressed, of up to 200 million n-grams"""

    @model_validator(mode="after")
    def _check_arpa_has_no_overrides(self) -> Self:
        # A recipe that sets neither has the defaults, and stored settings may have the baselines.
        is_customized = self.to_hash_dict() and self.model_dump(exclude={"arpa"}, exclude_defaults=True)
        if self.arpa and is_customized:
            raise ValueError("An ARPA file has its own order and unit. Remove those, or `arpa`.")
        return self


class TransformerLmSettings(DecoderSettings):
    blocks: PositiveInt = 16
    heads: PositiveInt = 8
    width: PositiveInt = 512
    """The model dimension of the language model"""
    embedding: PositiveInt = 128
    """The dimension of the token embeddings, which are projected to `width`"""

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"heads is {self.heads}; it must divide width, {self.width}.")
        return self

    def estimate_parameter_count(self) -> int:
        return self.blocks * self.width * (4 * self.width + 2 * self.ffn_units)


class LmTrainSettings(Settings):
    HASH_EXCLUDED = frozenset({"gpus"})

    epochs: PositiveInt = 25
    """The number of training epochs"""
    batch_tokens: PositiveInt = 3500
    """The number of tokens in one optimizer step, including padding"""
    optimizer: OptimizerSettings = OptimizerSettings()
    average: PositiveInt = 10
    """The number of epochs with the lowest validation loss whose weights are averaged"""
    seed: NonNegativeInt = 0
    """The random seed for initialization, dropout and the order of batches"""
    gpus: PositiveInt = 1
    """The number of GPUs to train on"""

    def to_train_settings(self) -> TrainSettings:
        """Return the trainer's settings, in which `batch_s` and `pass_s` are token counts.

        The rest take their baselines, because the stage's hash covers only this class.
        """
        return TrainSettings.from_baselines(
            epochs=self.epochs,
            batch_s=self.batch_tokens,
            pass_s=MAX_MICRO_BATCH_TOKENS,
            label_smoothing=0,
            optimizer=self.optimizer,
            keep_best=max(MIN_RETAINED_EPOCHS, self.average),
            seed=self.seed,
            compile=False,
            gpus=self.gpus,
        )


class LmSettings(Settings):
    HASH_EXCLUDED = frozenset({"text", "words"})

    text: tuple[str, ...] = ()
    """Text files to train the language models on, in addition to the transcripts"""
    words: tuple[str, ...] = ()
    """[Word lists or lexicons](language-models.md#word-lists), whose words enter the n-gram's vocabulary"""
    ngram: NgramSettings | None = None
    """[An n-gram language model](language-models.md#n-grams)"""
    transformer: TransformerLmSettings | None = None
    """[A Transformer language model](language-models.md#the-transformer)"""
    train: LmTrainSettings = LmTrainSettings()
    """The training settings of the Transformer language model"""

    @field_validator("words")
    @classmethod
    def _check_corpus_paths(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name.startswith(CORPUS_FILE_PREFIX) and not CORPUS_FILE_PATTERN.fullmatch(name):
                raise ValueError(
                    f"{name} needs a relative path with no wildcard, as in corpus:dict/words.txt."
                )
        return names

    @property
    def needs_training(self) -> bool:
        """Whether any language model is trained from text, rather than read from an ARPA file."""
        return bool(self.transformer or (self.ngram and not self.ngram.arpa))
