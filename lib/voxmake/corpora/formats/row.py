"""One row of an input manifest, in any format."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Self

from voxmake.audio.segment import AudioSegment, ChannelSource, EmbeddedAudio
from voxmake.text.symbols import get_language_code

# A column or a file with such a name contains a translation of the text.
TRANSLATION_NAME_PATTERN = re.compile(r"(translation|st)[_.-](?P<language>[a-z][a-z0-9_-]*)")
MAX_QUOTED_LENGTH = 80


class RowError(Exception):
    """Invalidates one row. The other rows are still read.

    The `reason` that a parser gives a row is part of the manifest stage's hash (see `AudioIndex`), so
    rewording one invalidates the stored results of each split with that error. `hint` is not hashed.
    """

    def __init__(self, reason: str, hint: str) -> None:
        super().__init__(reason, hint)
        self.reason = reason
        self.hint = hint


class InputRow(NamedTuple):
    """What a parser reads for one utterance: the fields of an `AudioSegment` and of a `Supervision`."""

    id: str  # empty until `assign_missing_ids` sets it, if the input has none
    location: str  # file:line
    audio: Path | None  # None if there is no audio to read; with `command`, its working directory
    start: float = 0.0
    end: float | None = None
    ark_offset: int | None = None
    channel: int | None = None  # None for the mean of all channels
    command: str = ""
    other_channels: tuple[ChannelSource, ...] = ()
    embedded: EmbeddedAudio | None = None
    nominal_duration_s: float | None = None
    embedded_name: str = ""  # the file name that the table gives its embedded audio
    recording_location: str = ""  # file:line, if another line than `location` names the recording
    segment_location: str = ""  # file:line, if a third line gives the times
    text: str | None = None  # None if there is no reference to score against
    speaker: str = ""
    lang: str = ""
    source_lang: str = ""  # from a column such as `source_lang`, which only selects rows
    split: str = ""
    translations: Mapping[str, str] = MappingProxyType({})  # by language
    prompt: str = ""
    previous: str = ""  # the id of the preceding window
    # These two are set if `text` is already the target of one task, as in OWSM's data.
    task: str = ""
    transcript: str = ""
    text_file: Path | None = None  # set if a table names a file that contains the text
    error: RowError | None = None
    test_error: RowError | None = None  # set if the audio can be trained on, but not scored
    is_excluded: bool = False  # whether `error` is due to the recipe's settings, and the row is valid

    @property
    def language(self) -> str:
        """The value by which an experiment selects its rows."""
        return self.lang or self.source_lang

    @property
    def is_whole_recording(self) -> bool:
        return not self.start and self.end is None

    def to_segment(self) -> AudioSegment:
        assert self.audio
        return AudioSegment(
            self.id,
            self.audio,
            self.start,
            self.end,
            self.ark_offset,
            self.channel,
            self.command,
            other_channels=self.other_channels,
            embedded=self.embedded,
            nominal_duration_s=self.nominal_duration_s,
        )

    def with_channels(self, sources: Sequence[ChannelSource]) -> Self:
        """Set the audio to the mean of `sources`."""
        first, *others = sources
        return self._replace(
            audio=first.path, channel=first.channel, command=first.command, other_channels=tuple(others)
        )

    def with_text_error(self, error: RowError) -> Self:
        """Record an error that leaves the audio transcribable, unless the row has an earlier one."""
        return self._replace(error=self.error or error.with_traceback(None))

    def with_audio_error(self, error: RowError) -> Self:
        return self._replace(audio=None, error=error.with_traceback(None))


def parse_translation_language(name: str) -> str | None:
    """Return the language code in a column or file name such as `translation_de`, or None."""
    match = TRANSLATION_NAME_PATTERN.fullmatch(name)
    return get_language_code(match["language"]) if match else None


def quote_value(value: object) -> str:
    """Quote, escape and truncate a user's value for a message."""
    text = str(value)
    return repr(text if len(text) <= MAX_QUOTED_LENGTH else f"{text[:MAX_QUOTED_LENGTH]}…")


def normalize_unicode(name: str) -> str:
    """Apply NFC, so that an id matches across files even if one has decomposed accents."""
    return unicodedata.normalize("NFC", name)
