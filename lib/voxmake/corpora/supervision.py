"""The annotation of one utterance, as every corpus reader yields it."""

from typing import NamedTuple


class Supervision(NamedTuple):
    """It is joined by id to an `AudioSegment`. A manifest's columns are named after its fields."""

    id: str  # empty if the line names no utterance, as with a title
    text: str | None  # None if there is no reference, so that even a test set omits the utterance
    speaker: str
    where: str  # the file and line that it was read from
    error: str = ""  # why the utterance cannot be trained on
    hint: str = ""  # how to correct `error`
    lang: str = ""
    task: str = ""  # set if `text` is already the target of one task, as in OWSM's data
    transcript: str = ""  # the CTC target, if `task` is set
    prompt: str = ""
    previous: str = ""  # the id of the preceding window
    translations: str = ""  # a JSON object from language to text
    # If they differ from `where`, the lines that name the recording and give the times. Not stored.
    recording_where: str = ""
    segment_where: str = ""
    is_excluded: bool = False  # whether the data is valid, and `error` is due to a setting of the recipe


# The fields that every reader sets. A reader declares which of the others it provides.
REQUIRED_FIELDS = ("id", "text", "speaker", "where", "error", "hint")
LOCATION_FIELDS = ("recording_where", "segment_where")
TASK_FIELDS = ("task", "transcript", "prompt", "previous", "translations")
