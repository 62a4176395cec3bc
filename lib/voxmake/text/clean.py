"""Text normalization, shared by training and scoring."""

import unicodedata
from functools import cache

import regex

from voxmake.config.data import TextSettings
from voxmake.text.languages import get_base_language
from voxmake.text.scripts import (
    DOTLESS_I_LANGUAGES,
    UNSPACED_CHARACTERS,
    UNSPACED_LANGUAGES,
    has_unspaced_script,
)
from voxmake.text.tags import split_at_tags

JOINERS = "\u200c\u200d"
# These are in Unicode's format category (Cf) but are visible, such as the Urdu year sign.
VISIBLE_FORMAT_CHARACTERS = (
    "\u0600\u0601\u0602\u0603\u0604\u0605\u06dd\u070f\u0890\u0891\u08e2\U000110bd\U000110cd"
)
APOSTROPHES = "'\u2019"
# A left quotation mark, a reversed one, a prime, Hebrew's geresh, and the full-width form.
APOSTROPHE_SUBSTITUTES = "\u2018\u201b\u2032\u05f3\uff07"
# The tsheg ends each Tibetan syllable. It is part of the spelling, although Unicode calls it punctuation.
TSHEGS = "\u0f0b\u0f0c"
ZERO_WIDTH_SPACE = "\u200b"
DOT_ABOVE = "\u0307"

# Arabic and the scripts from Devanagari to Sinhala, in which U+200B is typed within words to affect shaping.
SHAPED_CHARACTERS = r"\u0600-\u06ff\u0900-\u0dff"
WORD_BOUNDARY_PATTERN = regex.compile(
    rf"(?<![{SHAPED_CHARACTERS}\u200b])\u200b++(?![{SHAPED_CHARACTERS}\p{{M}}])"
)
# Unicode's case mappings add this dot to İ, and in Lithuanian to an i or j with an accent.
REDUNDANT_DOT_PATTERN = regex.compile(rf"(?<=[ij\u012f]\u0328?){DOT_ABOVE}+")
INNER_APOSTROPHE_PATTERN = regex.compile(rf"(?<=[\p{{L}}\p{{M}}])[{APOSTROPHE_SUBSTITUTES}](?=\p{{L}})")
# Armenian's intonation marks follow the stressed vowel, and Hebrew's gershayim marks an acronym.
INNER_MARK_PATTERN = regex.compile(r"[\u055b\u055c\u055e\u055f]|(?<=\p{Hebrew})[\u05f4\"](?=\p{Hebrew})")
SINGLE_QUOTATION_PATTERN = regex.compile(r"\u2018((?:[^\u2018\u2019]|\b\u2019\b)*+)\u2019")
PUNCTUATION = rf"(?:(?![{APOSTROPHES}{TSHEGS}])\p{{P}})++"
UNSPACED_PUNCTUATION_PATTERN = regex.compile(
    rf"(?=\p{{P}})(?:(?<=[{UNSPACED_CHARACTERS}]){PUNCTUATION}|{PUNCTUATION}(?=[{UNSPACED_CHARACTERS}]))"
)


class _TranslationTable(dict[int, str]):
    """A table for `str.translate` that computes and caches each character's entry on first use."""

    def __init__(self, strip_punctuation: bool) -> None:
        self.strip_punctuation = strip_punctuation

    def __missing__(self, code_point: int) -> str:
        character = replacement = chr(code_point)
        category = unicodedata.category(character)
        if character.isspace():
            replacement = " "
        elif category in ("Cc", "Cf") and character not in JOINERS + VISIBLE_FORMAT_CHARACTERS:
            replacement = ""
        elif self.strip_punctuation and category.startswith("P") and character not in APOSTROPHES + TSHEGS:
            replacement = " "
        self[code_point] = replacement
        return replacement


_get_translation_table = cache(_TranslationTable)


def clean_text(text: str, settings: TextSettings, language: str = "", has_tags: bool = True) -> str:
    """Drop invisible characters, apply `settings`, normalize to NFC and collapse whitespace.

    `language` is a code or a name, and affects only lower-casing. With `has_tags`, a non-speech tag such as
    `[noise]` keeps its punctuation.
    """
    # Printable text has no control or formatting character, and no whitespace except U+0020.
    if not text.isprintable():
        if ZERO_WIDTH_SPACE in text:
            text = WORD_BOUNDARY_PATTERN.sub(" ", text)
        text = text.translate(_get_translation_table(False))
    if settings.strip_punctuation:
        parts = split_at_tags(text) if has_tags else [text]
        parts[::2] = map(_strip_punctuation, parts[::2])
        text = "".join(parts)
    if settings.lowercase:
        text = _convert_to_lowercase(text, language)
    # NFC comes last, because a dropped character may have separated a letter from its combining mark.
    return " ".join(unicodedata.normalize("NFC", text).split())


def uses_script_rules(settings: TextSettings, language: str) -> bool:
    """Whether the rules for particular scripts and marks can affect a published corpus in `language`.

    Those are the rules for U+200B, for the dotless i, and for punctuation.
    """
    affected_languages = UNSPACED_LANGUAGES | DOTLESS_I_LANGUAGES
    return settings.strip_punctuation or get_base_language(language) in affected_languages


def describe_cleaning(settings: TextSettings) -> str:
    """Describe the normalization, for the notes beside the scores."""
    case = "case-folded" if settings.lowercase else "case kept"
    punctuation = "removed but for apostrophes" if settings.strip_punctuation else "kept"
    return (
        "Unicode NFC, white space collapsed, invisible characters other than joiners dropped, "
        f"typographic variants unified, {case}, punctuation {punctuation}"
    )


def _strip_punctuation(text: str) -> str:
    """Replace punctuation with a space, or with nothing within a word or beside an unspaced script."""
    if not text.isascii():
        text = INNER_MARK_PATTERN.sub("", text)
    if any(mark in text for mark in APOSTROPHE_SUBSTITUTES):
        text = INNER_APOSTROPHE_PATTERN.sub("'", text)
        text = SINGLE_QUOTATION_PATTERN.sub(r'"\1"', text)
    if has_unspaced_script(text):
        text = UNSPACED_PUNCTUATION_PATTERN.sub("", text)
    return text.translate(_get_translation_table(True))


def _convert_to_lowercase(text: str, language: str) -> str:
    if language and get_base_language(language) in DOTLESS_I_LANGUAGES:
        text = unicodedata.normalize("NFC", text).replace("I", "ı")
    text = text.lower()
    return REDUNDANT_DOT_PATTERN.sub("", text) if DOT_ABOVE in text else text
