"""Maps equivalent spellings to one form, so that texts can be compared. Training text is never folded."""

import re
import unicodedata

import regex

from voxmake.config.data import TextSettings
from voxmake.text.clean import clean_text

VARIANTS_BY_MARK = {
    "'": "\u2018\u2019\u201a\u201b\u2032\u2039\u203a\u02bc\u00b4\u05f3",
    '"': "\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb\u301d\u301e\u301f\u05f4",
    "-": "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\u05be\ufe58",
    "\u0f0b": "\u0f0c",  # Tibetan's tsheg, and its non-breaking form
    "ş": "ș",  # Romanian is typed with a cedilla or with a comma below.
    "Ş": "Ș",
    "ţ": "ț",
    "Ţ": "Ț",
    "": "\u0640",  # Arabic's tatweel, which only lengthens a joining stroke
}
MARK_BY_VARIANT = {variant: mark for mark, variants in VARIANTS_BY_MARK.items() for variant in variants}
# The ellipsis, Latin and Armenian ligatures, Arabic presentation forms, and vertical, small, full-width and
# half-width forms. NFKC of all text would also change superscripts, which are distinct in IPA.
PRESENTATION_FORM_PATTERN = re.compile("[\u2026\ufb00-\ufdef\ufe10-\uffee]")
# The default-ignorable characters that cleaning keeps, such as variation selectors and fillers. Joiners and
# Mongolian's selectors are not among them, because they distinguish spellings.
IGNORABLE_CHARACTERS = "\u034f\u115f\u1160\u17b4\u17b5\u3164\ufe00-\ufe0f\U000e0100-\U000e01ef"
VARIANT_PATTERN = re.compile(f"[{''.join(MARK_BY_VARIANT)}{IGNORABLE_CHARACTERS}]")
# The Thai and Lao vowel AM, typed as its two parts. NFC does not compose it.
VOWELS_BY_PARTS = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}
ENCLOSING_MARK_PATTERN = re.compile(r"['\u2019\[<]")
QUOTATION_PATTERN = regex.compile(r"(?<!\S)['\u2019](?=\w)((?:[^'\u2019]|\b['\u2019]\b)++)['\u2019](?!\w)")
FINAL_SIGMA_PATTERN = regex.compile(r"(?<=\w)σ\b")


def fold_text(text: str, settings: TextSettings) -> str:
    """Unify the typographic variants in a result of `clean_text`, and with `lowercase` also ß and ss.

    With `strip_punctuation`, apostrophes that enclose words are removed, as is the punctuation of tags.
    """
    if settings.strip_punctuation and ENCLOSING_MARK_PATTERN.search(text):
        text = clean_text(QUOTATION_PATTERN.sub(r"\1", text), settings, has_tags=False)
    if text.isascii():
        return text
    folded = PRESENTATION_FORM_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    folded = VARIANT_PATTERN.sub(lambda match: MARK_BY_VARIANT.get(match[0], ""), folded)
    for parts, vowel in VOWELS_BY_PARTS.items():
        folded = folded.replace(parts, vowel)
    if settings.lowercase:
        folded = folded.casefold()
        if "σ" in folded:
            folded = FINAL_SIGMA_PATTERN.sub("ς", folded)
    if folded == text:
        return text
    return clean_text(folded, settings, has_tags=False)
