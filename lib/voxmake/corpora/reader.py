"""The interface of a built-in corpus. Planning imports every reader, so readers import no heavy library."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from voxmake.audio.extensions import AUDIO_SUFFIXES

TRAINING_SPLITS = ("train", "valid")


class Place(NamedTuple):
    """The location of a file or directory within a corpus."""

    archive: str  # the archive that contains it, relative to the corpus's URL
    path: str  # its path, without any top-level directories
    alternative_paths: tuple[str, ...] = ()  # its paths in other distributions of the corpus

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path, *self.alternative_paths


class Subset(NamedTuple):
    """One published part of a corpus. A recipe's split consists of one or more subsets."""

    language: str
    split: str


class Reader(ABC):
    """Describes a corpus's layout.

    Audio and transcripts are located separately and joined by id, so a corrected transcript needs no new
    conversion.
    """

    hours: Mapping[str, float]  # the hours of audio in each language of the corpus
    test_sets: tuple[str, ...]
    is_one_archive: bool
    credit: str  # the licence and citation, for the model card
    url = ""  # of the single archive, or of the directory of archives
    how_to_get = ""  # instructions for the user, if there is no `url`
    # Whether brackets in a transcript, as in `[noise]`, mark non-speech tags.
    has_tags = True
    # Whether the audio is checked for silence, truncation, further tracks and channels that cancel. Without
    # that, a corpus is used exactly as in its published recipes. A change converts the corpus again.
    inspects_audio = True
    # If set, each utterance's text is in a separate file with this suffix.
    text_suffix = ""
    # Directory names that `holds_file` needs in a path, even if the source is set to such a directory.
    top_folders: tuple[str, ...] = ()

    def subsets(self, language: str, split: str) -> list[Subset]:
        """Return the subsets of `split`. The other methods receive a subset's language and split."""
        return [Subset(language, split)]

    @abstractmethod
    def audio(self, language: str, split: str) -> Place:
        """Return the directory that has the split's audio files at any depth. A file's stem is its id."""

    @abstractmethod
    def transcripts(self, language: str, split: str) -> Place:
        """Return the split's transcript file, or with `text_suffix` the directory of text files."""

    def parse(self, line: str) -> tuple[str, str] | None:
        """Return the id and the text on a transcript line, or None if `line` has another format."""
        utterance, *text = line.split(maxsplit=1)
        return utterance, "".join(text)

    def speaker(self, utterance: str) -> str:
        """Return the speaker of the id `utterance`, or "" if the id does not encode one."""
        return ""

    def code(self, language: str) -> str:
        """Return the language code for `language`, which is the corpus's name for it."""
        return language

    def passage(self, utterance: str) -> str:
        """Return a key that consecutive utterances of one passage share, or "" if the id encodes none."""
        return ""

    def holds_file(self, name: str, split: str) -> bool:
        """Return whether the file with the path `name`, found at the split's location, belongs to `split`."""
        return True

    def holds_utterance(self, utterance: str, split: str) -> bool:
        """Return whether the id `utterance` belongs to `split`, where two splits share a location."""
        return True


def parse_audio_id(name: str) -> str | None:
    """Return the utterance id of the audio file with the path `name`, or None for any other file."""
    stem, _, suffix = name.rpartition("/")[2].rpartition(".")
    # macOS writes a hidden `._name.m4a` beside each file that it copies.
    return stem if f".{suffix.lower()}" in AUDIO_SUFFIXES and stem and not stem.startswith(".") else None
