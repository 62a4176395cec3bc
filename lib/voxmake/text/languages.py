"""Compares the names of languages, which may be codes, tags with a region or script, or English names."""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from typing import TYPE_CHECKING

# The functions import langcodes, because most jobs that clean text never need it.
if TYPE_CHECKING:
    from langcodes import Language

# Tags for a language that is undetermined or mixed.
NON_SPECIFIC_CODES = ("und", "mul", "mis", "zxx")
# Common English names that the IANA registry lacks.
CODES_BY_ALIAS = {"azeri": "az", "farsi": "fa", "greek": "el", "mandarin": "zh", "sorani": "ckb"}


@cache
def parse_language(name: str) -> "Language | None":
    """Return the language that `name` denotes, such as `en`, `eng`, `en_US` or `English`, or None."""
    from langcodes import Language
    from langcodes.tag_parser import LanguageTagError

    name = _normalize_name(name)
    try:
        language = Language.get(name)
    except LanguageTagError:
        language = Language.make()
    if not Language.make(language.language).is_valid() or language.language is None:
        language = Language.get(_load_codes_by_name().get(name.replace("_", " "), "und"))
    return None if (language.language or "und") in NON_SPECIFIC_CODES else language.prefer_macrolanguage()


@cache
def get_base_language(name: str) -> str:
    """Return the three-letter code of a name such as `tr`, `zh-TW` or `turkish_news`, or an empty string."""
    language = parse_language(name) or parse_language(re.split("[-_]", name)[0])
    return language.to_alpha3() if language else ""


def is_same_language(first_name: str, second_name: str) -> bool:
    """`en` is the same as `eng` and `en-GB`, but `en-US` is not the same as `en-GB`."""
    first, second = parse_language(first_name), parse_language(second_name)
    if not (first and second):
        return _normalize_name(first_name) == _normalize_name(second_name)
    first_subtags, second_subtags = first.to_dict(), second.to_dict()
    return all(first_subtags[key] == second_subtags[key] for key in first_subtags.keys() & second_subtags)


def is_different_language(first_name: str, second_name: str) -> bool:
    """Return whether both names are known, and are not varieties of one language as `no` and `nb` are."""
    from langcodes.data_dicts import MACROLANGUAGES

    languages = parse_language(first_name), parse_language(second_name)
    codes = [language.language or "" for language in languages if language]
    return len({MACROLANGUAGES.get(code, code) for code in codes}) == 2


@cache
def _load_codes_by_name() -> dict[str, str]:
    """Return the code for each name in the IANA registry. Of several with one name, the shortest is used."""
    from langcodes.registry_parser import parse_registry

    codes = defaultdict(list)
    for entry in parse_registry():
        if entry.get("Type") == "language":
            for description in entry["Description"]:
                codes[_normalize_name(description)].append(entry["Subtag"])
    return {name: min(candidates, key=len) for name, candidates in codes.items()} | CODES_BY_ALIAS


def _normalize_name(name: str) -> str:
    """Remove case, enclosing punctuation, and a qualifier as in `Swahili (macrolanguage)`."""
    return re.sub(r"\s+\(.*", "", unicodedata.normalize("NFKC", name)).strip("<>. ").casefold()
