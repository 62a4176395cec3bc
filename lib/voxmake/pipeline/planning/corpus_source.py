"""The interface through which planning locates the audio and the transcripts of any corpus."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from voxmake.config.data import CorpusSettings
from voxmake.config.recipe import Recipe
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.reader import Subset
from voxmake.pipeline.planning.stage import Source, Stage, Store
from voxmake.utils.errors import UserError


class IndexedSource(NamedTuple):
    source: Source
    indexes: list[Stage]  # the `index` stage if the source is an archive, and otherwise empty


class CorpusSource(ABC):
    """A corpus at a location. A split's audio and transcripts have separate fingerprints, so that an edit to
    the text converts no audio.
    """

    test_sets: tuple[str, ...]
    credit: str  # the licence and citation, for the model card
    has_train_split: bool
    # Increment it when this kind of corpus would be converted differently, and the other kinds would not.
    decoding_version: int

    def __init__(self, corpus: CorpusSettings, location: str | None, store: Store) -> None:
        """`location` is the corpus's entry under `sources`."""
        self.corpus = corpus
        self.location = location
        self.store = store

    @abstractmethod
    def list_subsets(self, language: str, split: str) -> list[Subset]:
        """Return the subsets that a recipe's `split` is read from."""

    @abstractmethod
    def locate_audio(self, subset: Subset, options: ManifestOptions | None) -> IndexedSource:
        """Return the source of the `convert` stage. `options` comes from `get_manifest_options`."""

    @abstractmethod
    def locate_transcripts(self, subset: Subset, options: ManifestOptions | None) -> IndexedSource:
        """Return the source of the `manifest` stage. `options` comes from `get_manifest_options`."""

    @abstractmethod
    def has_tags(self, subset: Subset, options: ManifestOptions | None) -> bool:
        """Return whether the subset's transcripts may contain non-speech tags, such as `[noise]`."""

    def locate_file(self, language: str, path: str, key: str) -> IndexedSource:
        """Locate the corpus's file `path`, which the setting `key` names: as an archive, or as one file."""
        raise UserError(
            f"{key} names {path} within the corpus, which is not built in. Give the file's own path."
        )

    def get_manifest_options(self, recipe: Recipe, subset: Subset) -> ManifestOptions | None:
        """Return how the subset's input manifest is parsed, or None if it has no input manifest."""
        return None

    def is_partitioned(self, subset: Subset) -> bool:
        """Return whether the `manifest` stage divides `subset` into the training and validation splits."""
        return False

    def needs_leakage_check(self, split: str) -> bool:
        """Return whether the test set `split` is checked against the training set. A published one is not."""
        return False

    def get_published_hours(self, language: str) -> float | None:
        """Return the hours of audio in the complete corpus, or None if that is unknown."""
        return None

    def count_utterances(self, recipe: Recipe, language: str, split: str) -> int:
        """Return the number of utterances that the split lists, or 0 if planning cannot read them."""
        return 0

    def estimate_hours(self, recipe: Recipe, language: str, split: str) -> float:
        """Return roughly the hours of audio that `split` is read from, or 0 if that is unknown."""
        return self.get_published_hours(language) or 0.0

    def _plan_synthesis(self) -> Stage | None:
        """Return the stage that generates the corpus, if it is synthetic and has no location."""
        if self.location or not self.corpus.synthesis:
            return None
        arguments = {"reader": self.corpus.reader, "synthesis": self.corpus.synthesis}
        return self.store.add("synthesize", self.corpus.name, arguments, {})
