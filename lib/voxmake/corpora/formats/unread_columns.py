"""Detects a column without a role that seems to give a time or a channel.

If such a column were ignored, each row would get the wrong audio and no error.
"""

import datetime
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from voxmake.corpora.formats.cells import SpreadsheetNumber
from voxmake.corpora.formats.channels import CHANNELS_BY_NAME, INDEX_PATTERN
from voxmake.corpora.formats.columns import MAX_NAME_LENGTH, TIME_ROLES, ColumnMapping
from voxmake.corpora.formats.notices import warn_once
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import quote_value
from voxmake.utils.errors import UserError

# These patterns are searched in a column's name, written as lower-case words with single spaces.
UNIT_WORDS = r"( (time|in|s|secs?|seconds|ms|msec|min|samples?|frames?))*"
NAME_PATTERNS_BY_ROLE = {
    "start": re.compile(
        r"\b(t|seg|utt|time|clip|audio)?(start|beginn?|onset|offset)(time\w*|zeit|ms|s|secs?|pos)?\b"
        rf"|\b(anfang|d[eé]but|départ|in[ií]cio|inizio)"
        rf"|^(from|von|in|t0|[tx] ?min){UNIT_WORDS}$"
    ),
    "end": re.compile(
        rf"\b((t|seg|utt|time|clip|audio)?end(time\w*|zeit|ms|secs?|pos|e)?|stop|finish|fin|fim|einde?)\b"
        rf"|^(to|until|bis|out|t1|[tx] ?max){UNIT_WORDS}$"
    ),
    "duration": re.compile(rf"duration|\b(dur|dauer|durée)\b|^(length|len){UNIT_WORDS}$"),
    "channel": re.compile(r"\b(channel|chan|ch|kanal|canal)\b"),
}
# A column with such a name is as likely to be metadata, so it gives a warning and no error.
UNCERTAIN_PATTERNS_BY_ROLE = {
    "start": re.compile(r"\b(time|times|timestamps?|timecode)\b"),
    "channel": re.compile(r"^(channels|mic|track)$|\bside$"),
}
METADATA_PATTERN = re.compile(
    r"\b(source|src|orig|original|parent|date|year|month|day|age|page|chapter|verse|line|char|word|token|text"
    r"|n|num|count|silence|tv|radio|youtube)s?\b"
)
# A longer integer is a Unix time or a telephone number.
TIME_VALUE_PATTERN = re.compile(r"\d{1,9}([:,]\d+){0,3}([.,;]\d+)?\s?[a-z]{0,7}")
# Such a value is a media time in any language, because a time of day has no fraction of a second.
MEDIA_TIME_PATTERN = re.compile(r"\d+(:\d\d){1,2}[.,]\d+")


class _ColumnMatch(NamedTuple):
    column_index: int
    role: str
    is_certain: bool


class UnreadColumnCheck:
    """A column is reported if both its name and one of its values fit a role that the table lacks."""

    def __init__(
        self, path: Path, header: Sequence[str], columns: ColumnMapping, options: ManifestOptions
    ) -> None:
        self._path = path
        self._header = header
        self._unassigned_roles = _list_unassigned_roles(columns, options)
        self._unread_indices = sorted(set(range(len(header))) - set(columns.indices))
        matches = (self._match_name(index) for index in self._unread_indices)
        self._matches = [match for match in matches if match]
        self._is_first_row = True

    @property
    def indices(self) -> list[int]:
        """The columns that `check_row` needs."""
        return [match.column_index for match in self._matches]

    def check_row(self, cells: Sequence[object]) -> None:
        """Raise `UserError` for a column that very likely has a role, and warn of one that may."""
        if self._is_first_row:
            self._is_first_row = False
            self._matches += self._match_media_times(cells)
        confirmed = [match for match in self._matches if _has_fitting_value(match, cells)]
        if certain := [match for match in confirmed if match.is_certain]:
            raise UserError(self._format_message(certain))
        for match in confirmed:
            warn_once(self._format_message([match]))
            self._matches.remove(match)

    def _match_name(self, index: int) -> _ColumnMatch | None:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self._header[index][:MAX_NAME_LENGTH])
        words = " ".join(re.findall(r"[^\W_]+", name.casefold()))
        for patterns, is_certain in ((NAME_PATTERNS_BY_ROLE, True), (UNCERTAIN_PATTERNS_BY_ROLE, False)):
            for role, pattern in patterns.items():
                if pattern.search(words):
                    is_certain = is_certain and not METADATA_PATTERN.search(words)
                    return _ColumnMatch(index, role, is_certain) if role in self._unassigned_roles else None
        return None

    def _match_media_times(self, cells: Sequence[object]) -> list[_ColumnMatch]:
        """Two times in a row are a start and an end. A single one may be the file's duration."""
        indices = [
            index
            for index in self._unread_indices
            if index < len(cells) and index not in self.indices and _is_media_time(cells[index])
        ]
        roles = [role for role in ("start", "end") if role in self._unassigned_roles]
        return [
            _ColumnMatch(index, role, len(indices) > 1) for index, role in zip(indices, roles, strict=False)
        ]

    def _format_message(self, matches: list[_ColumnMatch]) -> str:
        names = {match.role: quote_value(self._header[match.column_index]) for match in matches[::-1]}
        roles = [role for role in NAME_PATTERNS_BY_ROLE if role in names]
        descriptions = " and ".join(f"{names[role]} looks like the {role}" for role in roles)
        read_setting = ", ".join(f"{role}: {names[role]}" for role in roles)
        ignore_setting = ", ".join(f'{role}: ""' for role in roles)
        return (
            f"{self._path}: the column {descriptions} of each utterance, but is not read. Rename it to "
            f"`{'` and `'.join(roles)}`, or set corpus.columns: {{{read_setting}}}; times are then read as "
            f"seconds, and channels from 0. To ignore it, set corpus.columns: {{{ignore_setting}}}."
        )


def _list_unassigned_roles(columns: ColumnMapping, options: ManifestOptions) -> set[str]:
    """Return the roles that another column could still add information to."""
    assigned_roles = {*columns.roles, *dict(options.columns)}
    if "start" not in columns.roles:
        assigned_roles.add("duration")
    elif assigned_roles & {"end", "duration"}:
        assigned_roles.update(TIME_ROLES)
    return NAME_PATTERNS_BY_ROLE.keys() - assigned_roles


def _has_fitting_value(match: _ColumnMatch, cells: Sequence[object]) -> bool:
    if match.column_index >= len(cells):
        return False
    cell = cells[match.column_index]
    value = str(cell.value if isinstance(cell, SpreadsheetNumber) else cell).strip().lower()
    if match.role == "channel":
        return value in CHANNELS_BY_NAME or bool(INDEX_PATTERN.fullmatch(value.strip("[]")))
    return bool(TIME_VALUE_PATTERN.fullmatch(value))


def _is_media_time(cell: object) -> bool:
    is_time_type = isinstance(cell, str | datetime.time | datetime.timedelta)
    return is_time_type and bool(MEDIA_TIME_PATTERN.fullmatch(str(cell).strip()))
