"""The location of an utterance's audio. Planning imports this module, so it must not import NumPy."""

from pathlib import Path
from typing import NamedTuple, Self

# The hint of an error that is in a segment's times, and not in its recording.
SEGMENT_TIMES_HINT = "Correct the segment's times"


class ChannelSource(NamedTuple):
    """One channel of a microphone array. The fields mean what they do in `AudioSegment`."""

    path: Path
    channel: int | None
    command: str = ""


class EmbeddedAudio(NamedTuple):
    """The cell of a Parquet table that contains an audio file."""

    column: str  # a dotted path, such as audio.bytes
    row_index: int


class RecordingKey(NamedTuple):
    """Identifies one decoded recording. Segments with equal keys share one decoding."""

    path: Path
    ark_offset: int | None
    channel: int | None
    command: str
    byte_range: tuple[int, int] | None
    other_channels: tuple[ChannelSource, ...] = ()
    embedded: EmbeddedAudio | None = None


class AudioSegment(NamedTuple):
    """A time range of a recording, by default all of it. Every corpus reader yields its audio as these."""

    id: str
    path: Path  # an audio file, an archive, or the working directory of `command`
    start: float = 0.0  # in seconds
    end: float | None = None  # in seconds; None for the end of the recording
    ark_offset: int | None = None  # the entry's offset, if `path` is a Kaldi archive
    channel: int | None = None  # counted from 0; None for the mean of all channels
    command: str = ""  # a shell command that writes the audio to stdout
    byte_range: tuple[int, int] | None = None  # the member's offset and size, if `path` is a tar file
    # The file's name in stored results, which must not depend on the corpus's location.
    display_name: str = ""
    other_channels: tuple[ChannelSource, ...] = ()  # The audio is the mean of these and of `channel`.
    embedded: EmbeddedAudio | None = None  # set if `path` is a Parquet table
    # A rounded length that the manifest states instead of `end`. A much longer recording is cut to it.
    nominal_duration_s: float | None = None

    @property
    def recording_key(self) -> RecordingKey:
        return RecordingKey(
            self.path,
            self.ark_offset,
            self.channel,
            self.command,
            self.byte_range,
            self.other_channels,
            self.embedded,
        )

    def split_channels(self) -> list[Self]:
        """Return the segments without `other_channels` whose mean is this segment."""
        if not self.other_channels:
            return [self]
        first = self._replace(other_channels=())
        return [first, *(first._replace(**source._asdict()) for source in self.other_channels)]
