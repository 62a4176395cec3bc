"""The language and task symbols of a multitask model, and parsing of OWSM's text format."""

import re
from collections.abc import Iterable
from functools import cache

ASR = "asr"
TRANSLATE = "st_"  # a prefix, followed by the target language
NO_TEXT, NO_LANGUAGE = "na", "nolang"
# The language of an experiment whose utterances have several.
MULTILINGUAL = "multi"
# The last five occur in ESPnet's vocabularies.
RESERVED = frozenset({ASR, NO_TEXT, NO_LANGUAGE, "nospeech", "notimestamps", "sos", "eos", "sop"})
LANGUAGE_CODE_PATTERN = re.compile(r"[a-z][a-z0-9_-]*")

# <eng><st_deu><0.00> guten Morgen<4.20>
PREFIX_PATTERN = re.compile(r"<(?P<language>[^<>\s]+)>\s*<(?P<task>asr|st_[^<>\s]+)>")
TIMESTAMP_PATTERN = re.compile(r"<(\d+\.\d\d|notimestamps)>")


def format_symbol(name: str) -> str:
    return f"<{name}>"


def list_symbols(languages: Iterable[str], tasks: Iterable[str]) -> list[str]:
    """List the symbols of a multitask vocabulary, in the order of their token ids."""
    return list(map(format_symbol, (NO_TEXT, NO_LANGUAGE, *sorted(set(languages)), *sorted({ASR, *tasks}))))


def is_task(name: str) -> bool:
    return name == ASR or name.startswith(TRANSLATE)


def is_language(name: str) -> bool:
    return bool(LANGUAGE_CODE_PATTERN.fullmatch(name)) and name not in RESERVED and not is_task(name)


@cache
def get_language_code(name: str) -> str:
    """Return OWSM's three-letter code for a tag such as `en` or `pt-BR`. Other names are only lower-cased."""
    name = name.strip().strip("<>").lower()
    if not re.fullmatch(r"[a-z]{2}([-_].*)?", name):
        return name
    from langcodes import Language

    try:
        return Language.make(name[:2]).to_alpha3()
    except LookupError:
        return name


def get_output_language(language: str, task: str) -> str:
    return task.removeprefix(TRANSLATE) if task != ASR else language


def split_prefix(text: str) -> tuple[str, str, str]:
    """Return the language, the task and the remaining text. Without a prefix, the first two are empty."""
    if not (match := PREFIX_PATTERN.match(text)):
        return "", "", text
    return match["language"], match["task"], strip_timestamps(text[match.end() :])


def strip_timestamps(text: str) -> str:
    """Remove timestamp symbols. The placeholder `<na>` becomes an empty string."""
    text = TIMESTAMP_PATTERN.sub("", text).strip()
    return "" if text == format_symbol(NO_TEXT) else text
