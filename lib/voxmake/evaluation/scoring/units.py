"""Decides which utterances are scored in characters, because their script has no spaces between words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import regex

from voxmake.text.languages import get_base_language
from voxmake.text.scripts import (
    CJK_PATTERN,
    UNSPACED_LANGUAGES,
    UNSPACED_PATTERN,
    has_unspaced_script,
)

WORD_PATTERN = regex.compile(r"[\p{L}\p{M}]+")
LETTER_PATTERN = regex.compile(r"\p{L}")
# In code points. Words of Thai, Lao, Khmer and Burmese are shorter on average, and their phrases are longer.
MAX_MEAN_WORD_LENGTH = 8
# A hypothesis marks no word boundaries if its mean word length is this multiple of the references'.
UNSEGMENTED_LENGTH_RATIO = 1.5
UNSPACED_NOTE = "Text in a script without spaces is scored in characters, which exclude any spaces."


def find_unspaced_ids(references: Mapping[str, str], languages: Mapping[str, str]) -> set[str]:
    """Return the ids of the references whose unit is the character. Hypotheses have no influence.

    `languages` has a code or a name for each id, which is empty if the language is unknown.
    """
    references_by_language: dict[str, dict[str, str]] = defaultdict(dict)
    for utterance_id, reference in references.items():
        references_by_language[languages[utterance_id]][utterance_id] = reference
    return set().union(
        *(_select_unspaced(texts, language) for language, texts in references_by_language.items())
    )


def find_unsegmented_ids(references: Mapping[str, str], hypotheses: Mapping[str, str]) -> set[str]:
    """Return the ids of the references in unspaced scripts, if only they mark the boundaries of words.

    Counted in words, even the correct `hypotheses` of such a system would be all errors.
    """
    ids = {
        key
        for key, text in references.items()
        if has_unspaced_script(text) and _has_more_unspaced(text, LETTER_PATTERN)
    }
    reference_length, hypothesis_length = (
        _compute_mean_word_length(texts.get(key, "") for key in ids) for texts in (references, hypotheses)
    )
    return ids if hypothesis_length > UNSEGMENTED_LENGTH_RATIO * reference_length else set()


def remove_spaces(text: str) -> str:
    return text.replace(" ", "")


def _select_unspaced(texts: Mapping[str, str], language: str) -> set[str]:
    candidates = {key: text for key, text in texts.items() if has_unspaced_script(text)}
    # A language's text may also be romanized, or be phonemes.
    if candidates and get_base_language(language) in UNSPACED_LANGUAGES:
        return set(texts)
    # Chinese and Japanese have no standard segmentation, so their spaces never define words.
    if _is_segmented([text for text in candidates.values() if not CJK_PATTERN.search(text)]):
        candidates = {key: text for key, text in candidates.items() if CJK_PATTERN.search(text)}
    unspaced_count = sum(_has_more_unspaced(text, WORD_PATTERN) for text in candidates.values())
    if 2 * unspaced_count > sum(map(bool, texts.values())):
        # Code-switched references, numbers and empty references follow the majority.
        return {key for key, text in texts.items() if key in candidates or not any(map(str.isalpha, text))}
    # A name in another script does not change a sentence's unit.
    return {key for key, text in candidates.items() if _has_more_unspaced(text, LETTER_PATTERN)}


def _has_more_unspaced(text: str, other_unit_pattern: regex.Pattern[str]) -> bool:
    """Whether `text` has more characters of unspaced scripts than the rest has matches of the pattern."""
    other_text = UNSPACED_PATTERN.sub("", text)
    return len(text) - len(other_text) > len(other_unit_pattern.findall(other_text))


def _is_segmented(texts: list[str]) -> bool:
    """Whether the transcriber has marked the boundaries of words, with spaces or with U+200B."""
    word_count = sum(len(text.split()) for text in texts)
    return word_count >= 2 * len(texts) and _compute_mean_word_length(texts) <= MAX_MEAN_WORD_LENGTH


def _compute_mean_word_length(texts: Iterable[str]) -> float:
    words = [word for text in texts for word in text.split()]
    return sum(map(len, words)) / max(1, len(words))
