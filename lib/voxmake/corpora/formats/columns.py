"""Finds a table's header, and maps its columns to roles such as `audio` and `text`."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import parse_translation_language, quote_value
from voxmake.corpora.formats.times import FRAME_DURATIONS_S
from voxmake.utils.errors import UserError

Candidate = TypeVar("Candidate")

# For each role, patterns of normalized column names, in order of preference. Two columns that match the
# same pattern are ambiguous.
NAMES_BY_ROLE = {
    "id": ("id", "(utt|utterance|segment|clip)id|utt|key"),
    "text": (
        "text",
        "(transcript|transcription|sentence)(s|text)?|texts",
        "rawtext|rawtranscription",
        "normali[sz]ed(text|transcript|transcription)|words|label|caption|reference",
    ),
    "speaker": ("speaker", "speakerid", "spk|spkid|speakername|clientid"),
    "lang": ("lang", "language", "locale"),
    "source_lang": ("lang(uage)?(code|tag)", "(source|src)lang(uage)?", "lang(uage)?name", "lang(uage)?id"),
    "split": ("split", "(data|dataset)split|splitname", "subset", "partition", "set"),
    "prompt": ("prompt",),
    "audio": (
        *("audio", "audiofilepath", "path", "filename", "file", "wav"),
        "(audio|wav|clip|recording|sound)(file)?(path|name)|(audio|wav|sound)file|filepath",
        r"\w+filename",
        "recording|clip",
    ),
    "text_file": ("textfilepath",),
    "start": ("(start|begin|offset)(time)?",),
    "end": ("(end|stop)(time)?",),
    "duration": ("duration",),
    "channel": ("channel", "channelselector", "audiochannel|channel(index|number)"),
}
TIME_ROLES = ("start", "end", "duration")
# These roles are ignored unless `options.needs_text` is set.
SUPERVISION_ROLES = ("text", "text_file", "speaker", "lang", "source_lang", "split", "prompt")
UNIT_SUFFIX = "(in)?(s|secs?|seconds|(?P<milliseconds>ms|msec|milliseconds))"
# ELAN can export each time in several formats at once, so the most precise one comes first.
TIME_SUFFIXES = (f"({UNIT_SUFFIX})?", "ssms(ec)?", "(hh?)?mmss(ms|msec|s{1,3})?", *FRAME_DURATIONS_S)
PATTERNS_BY_ROLE = {
    role: [
        re.compile(f"(?:{name}){suffix}")
        for name in names
        for suffix in (TIME_SUFFIXES if role in TIME_ROLES else [""])
    ]
    for role, names in NAMES_BY_ROLE.items()
}
HEADER_SEARCH_ROWS = 100
MAX_NAME_LENGTH = 100
MAX_NAMES_SHOWN = 30


class ColumnMapping(NamedTuple):
    roles: dict[str, int]  # the column index of each role
    translations: dict[str, int]  # the column index of each language
    time_units: tuple[float, ...]  # the unit of each of TIME_ROLES, in seconds

    @property
    def indices(self) -> list[int]:
        return [*self.roles.values(), *self.translations.values()]


def map_columns(header: Sequence[str], options: ManifestOptions, path: Path) -> ColumnMapping:
    """Raises `UserError` if a role is ambiguous, or if a required or configured column is missing."""
    configured_names = dict[str, str](options.columns)
    roles: dict[str, int] = {}
    for role in NAMES_BY_ROLE:
        if role in SUPERVISION_ROLES and not options.needs_text:
            continue
        indices = _match_columns(role, header, options)
        if role == "source_lang" and ("lang" in roles or "lang" in configured_names):
            continue
        # Columns such as `lang_code` and `language_tag` name the same language.
        if len(indices) > 1 and role != "source_lang":
            raise UserError(
                f"{path}: each of {_format_names(header[index] for index in indices)} could be the {role} "
                f"column. Rename one, or choose with corpus.columns: {{{role}: NAME}}."
            )
        if indices:
            roles[role] = indices[0]
        elif configured_names.get(role) or role == "audio":
            raise _create_missing_column_error(role, configured_names.get(role) or role, header, path)
    if options.needs_text and not roles.keys() & {"text", "text_file"}:
        raise _create_missing_column_error("text", "text", header, path)
    if "start" not in roles and "duration" not in configured_names:
        # Without a start, a duration is only the rounded length of the whole file.
        roles.pop("duration", None)
    languages = (parse_translation_language("_".join(name.lower().split())) for name in header)
    return ColumnMapping(
        roles,
        {language: index for index, language in enumerate(languages) if language and options.needs_text},
        tuple(_parse_time_unit(header[roles[role]]) if role in roles else 1 for role in TIME_ROLES),
    )


def find_header(
    candidates: Iterable[tuple[Candidate, Sequence[str]]], options: ManifestOptions
) -> Candidate | None:
    """From pairs of a candidate and its cells, return the first that names an audio column and another role.

    One that names only an audio column may be a title, so it is the fallback.
    """
    fallback = None
    for candidate, cells in candidates:
        if _match_columns("audio", cells, options):
            if any(_match_columns(role, cells, options) for role in NAMES_BY_ROLE if role != "audio"):
                return candidate
            if fallback is None:
                fallback = candidate
    return fallback


def create_missing_header_error(path: Path, options: ManifestOptions) -> UserError:
    name = dict(options.columns).get("audio") or "audio"
    return UserError(
        f"{path} has no header with a column named `{name}` in its first {HEADER_SEARCH_ROWS} rows. Add one, "
        "such as audio,text, or name the audio column with corpus.columns: {audio: NAME}."
    )


def normalize_column_name(name: str) -> str:
    """Remove case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name[:MAX_NAME_LENGTH].casefold())


def _match_columns(role: str, header: Sequence[str], options: ManifestOptions) -> list[int]:
    """Return the indices of the columns that match `role` best."""
    configured_names = dict[str, str](options.columns)
    names = list(map(normalize_column_name, header))
    if role in configured_names:
        configured_name = configured_names[role]
        # An empty name declares that the table has no such column.
        if not configured_name:
            return []
        normalized_name = normalize_column_name(configured_name)
        exact_matches = [index for index, name in enumerate(header) if name.strip() == configured_name]
        return exact_matches or [
            index for index, name in enumerate(names) if name and name == normalized_name
        ]
    reserved_names = set(map(normalize_column_name, configured_names.values()))
    names = _rename_onset_and_offset(["" if name in reserved_names else name for name in names])
    for pattern in PATTERNS_BY_ROLE[role]:
        if indices := [index for index, name in enumerate(names) if pattern.fullmatch(name)]:
            return indices
    return []


def _rename_onset_and_offset(names: list[str]) -> list[str]:
    """An offset is a start, except in a table whose start is named `onset`."""
    prefixes = {match[0] for name in names if (match := re.match("onset|start|begin", name))}
    if prefixes != {"onset"}:
        return names
    return [re.sub("^offset", "end", re.sub("^onset", "start", name)) for name in names]


def _parse_time_unit(column_name: str) -> float:
    name = column_name[:MAX_NAME_LENGTH]
    if re.search(r"(?<![a-z])ss[.,]ms(ec)?\W*$", name, re.IGNORECASE):
        return 1
    if standard := re.search(r"(?<![a-z])(ntsc|pal(\W?50\W?(fps)?)?)\W*$", name, re.IGNORECASE):
        return FRAME_DURATIONS_S[normalize_column_name(standard[0])]
    has_ms_suffix = re.search(r"(?<![a-z])(ms|msec|milliseconds)\W*$|Ms$", name)
    matches = (PATTERNS_BY_ROLE[role][0].fullmatch(normalize_column_name(column_name)) for role in TIME_ROLES)
    return 0.001 if has_ms_suffix or any(match and match["milliseconds"] for match in matches) else 1


def _create_missing_column_error(role: str, name: str, header: Sequence[str], path: Path) -> UserError:
    return UserError(
        f"{path} has no column named `{name}`, only {_format_names(header) or 'nothing'}. "
        f"Rename the one with the {role}, or name it with corpus.columns: {{{role}: NAME}}."
    )


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(map(quote_value, islice(filter(None, names), MAX_NAMES_SHOWN)))
