"""Settings for the corpus, its text and its tokens."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from voxmake.config.base import Name, Settings, convert_to_pairs

ColumnRole = Literal[
    "audio", "text", "id", "speaker", "lang", "start", "end", "duration", "prompt", "channel", "split"
]


class SynthesisSettings(Settings):
    train: PositiveInt = 600
    """The number of synthetic training utterances"""
    valid: PositiveInt = 40
    """The number of synthetic validation utterances"""
    test: PositiveInt = 40
    """The number of synthetic utterances in each test set"""
    seed: int = 0
    """The random seed that selects the synthetic sentences"""


class CorpusSettings(Settings):
    name: Name
    """The corpus's name, which is its key under `sources`"""
    reader: Name
    """The reader of a [built-in corpus](adding-a-corpus.md), such as `kathbath`; or `listed` or `owsm`, which
    read `corpus.splits`"""
    splits: tuple[tuple[Name, Annotated[str, Field(min_length=1)]], ...] = ()
    """Maps each split's name to its [file or directory](own-data-formats.md), relative to the corpus's source
    or else to the working directory. Every split but `train` and `valid` is a test set."""
    unlabeled: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Recordings without transcripts, for [pseudo-labelling](pseudo-labelling.md): an audio file, a
    directory, a glob, a table or a manifest, or a list of those"""
    columns: tuple[tuple[ColumnRole, str], ...] = ()
    """Maps roles to the table's [column names](own-data-formats.md#columns), such as `{text: Satz}`"""
    sheets: tuple[tuple[Name, str], ...] = ()
    """Maps each split's name to its sheet, for a spreadsheet that has several"""
    allow_commands: bool = False
    """Allow the shell commands in `wav.scp` or in a Lhotse manifest to run"""
    synthesis: SynthesisSettings | None = None
    """Synthesize the corpus with eSpeak NG"""
    test_sets: tuple[Name, ...] | None = None
    """The test sets to score; `null` for all"""
    train_parts: PositiveInt = 1
    """The number of shards, and so of conversion jobs, for each archive of the training set"""
    test_parts: PositiveInt = 1
    """The number of shards, and so of conversion and decoding jobs, for each test set"""
    unlabeled_parts: PositiveInt = 1
    """The number of shards, and so of segmentation and labelling jobs, for `corpus.unlabeled`"""

    _convert_mappings = field_validator("splits", "columns", "sheets", mode="before")(convert_to_pairs)

    @field_validator("unlabeled", mode="before")
    @classmethod
    def _accept_single_path(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value or ()


class MixedCorpus(CorpusSettings):
    languages: tuple[Name, ...] = Field(min_length=1)


class TaskSettings(Settings):
    window_s: NonNegativeFloat = 30.0
    """The maximum duration, in seconds, to which consecutive segments are joined; 0 joins none"""


class DurationSettings(Settings):
    min_s: NonNegativeFloat = 0.1
    """Training and validation utterances must be longer than this many seconds"""
    max_s: PositiveFloat = 30.0
    """Training and validation utterances must be shorter than this many seconds"""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_s >= self.max_s:
            raise ValueError(
                f"min_s is {self.min_s:g}, but must be less than max_s, which is {self.max_s:g}."
            )
        return self


class TextSettings(Settings):
    lowercase: bool = False
    """Convert text to lower case by the rules of its language, for both training and scoring"""
    strip_punctuation: bool = False
    """Remove punctuation other than apostrophes, for both training and scoring"""


class PhonemeSettings(Settings):
    # The hash covers a file's content, as the stage's source, and not its path.
    HASH_EXCLUDED = frozenset({"dictionary", "function"})

    espeak: str | None = None
    """The eSpeak NG language that converts text to phonemes"""
    dictionary: str | None = None
    """The path of a pronunciation dictionary, which lists words and their phones"""
    function: str | None = None
    """A Python function that converts text to phonemes, as `module:name` or `file.py:name`. This runs your
    code."""

    @model_validator(mode="after")
    def _check_single_method(self) -> Self:
        if sum(map(bool, (self.espeak, self.dictionary, self.function))) != 1:
            raise ValueError("Set one of espeak, dictionary and function, and the others to null.")
        return self


class TokenSettings(Settings):
    type: Literal["unigram", "bpe", "char", "word"] = "unigram"
    """The SentencePiece model type"""
    size: PositiveInt = 500
    """The vocabulary size, including the blank, unknown and end tokens. The nearest size that the text
    supports is used. `char` and `word` keep every token that occurs."""
    sentences: PositiveInt | None = None
    """Train the tokenizer on a seeded sample of this many transcripts; `null` for all"""
