"""Parses the value of a `channel` column, or of NeMo's `channel_selector`."""

import re
from collections.abc import Hashable
from pathlib import Path

from voxmake.corpora.formats.notices import warn_once
from voxmake.corpora.formats.row import RowError, quote_value
from voxmake.corpora.formats.times import MISSING_VALUES
from voxmake.utils.errors import UserError

# A and B are the sides of a telephone call.
CHANNELS_BY_NAME = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1}
ALL_CHANNELS_VALUES = MISSING_VALUES | {"average", "mean", "mix", "all", "both", "mono", "stereo"}
# pandas writes 1.0 for an integer in a column that has empty cells.
INDEX_PATTERN = re.compile(r"(?P<index>\d{1,2})(?:[.,]0+)?")
MAX_CHANNEL_INDEX = 63
# A value that refers to an audio channel, such as `ch2` or `agent`, and so cannot be a broadcaster's name.
AUDIO_CHANNEL_PATTERN = re.compile(
    r"0|(ch|chan|track|mic|spk|speaker)[\W_]*\w?\d?|channel[\W_]*[0-2ab]"
    r"|(left|right|first|second|agent|operator|customer|client|caller|callee)([\W_].*)?"
)
CHANNEL_HINT = 'Give 0 for the first channel. To ignore the column, set corpus.columns: {channel: ""}.'


class ChannelColumn:
    """Parses a table's `channel` cells. If the first is a name such as `BBC`, the column is metadata."""

    def __init__(self, path: Path, is_configured: bool) -> None:
        self._path = path
        self._is_metadata: bool | None = False if is_configured else None
        self._name_by_recording: dict[Hashable, str] = {}

    def parse_cell(self, cell: str, recording: Hashable, line_number: int) -> list[int]:
        """As `parse_channels`. Raises `UserError` if metadata turns out to distinguish audio channels."""
        value = cell.lower()
        if value in ALL_CHANNELS_VALUES:
            return []
        is_audio_channel = bool(AUDIO_CHANNEL_PATTERN.fullmatch(value))
        if self._is_metadata is None:
            is_name = any(map(str.isalpha, value)) and value not in CHANNELS_BY_NAME
            self._is_metadata = is_name and not is_audio_channel
            if self._is_metadata:
                warn_once(
                    f"{self._path}: the channel column has names such as {quote_value(cell)}, so it selects "
                    "no audio channel. To select one, give its number from 0."
                )
        if not self._is_metadata:
            return parse_channels(cell)
        if is_audio_channel or self._name_by_recording.setdefault(recording, value) != value:
            raise UserError(
                f"{self._path}:{line_number}: the channel {quote_value(cell)} seems to select an audio "
                f"channel, but an earlier row's channel is a name and not a number. {CHANNEL_HINT}"
            )
        return []


def parse_channels(cell: str) -> list[int]:
    """Return the channels to average, counted from 0. An empty list stands for all of them."""
    value = cell.lower()
    if value in ALL_CHANNELS_VALUES:
        return []
    if value in CHANNELS_BY_NAME:
        return [CHANNELS_BY_NAME[value]]
    items = value[1:-1].split(",") if value[0] + value[-1] == "[]" else [value]
    indices = [int(match["index"]) for item in items if (match := INDEX_PATTERN.fullmatch(item.strip()))]
    if len(indices) < len(items) or max(indices) > MAX_CHANNEL_INDEX:
        raise RowError(
            f"the channel {quote_value(cell)} is not a number from 0 to {MAX_CHANNEL_INDEX}",
            CHANNEL_HINT,
        )
    return sorted(set(indices))
