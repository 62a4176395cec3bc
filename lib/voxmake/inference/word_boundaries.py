"""Divides text of a script without spaces, such as Chinese or Thai, into units that can be timed."""

import itertools

import regex

from voxmake.text.scripts import CJK_PATTERN, GRAPHEME_PATTERN, UNSPACED_PATTERN

# Opening punctuation, a vowel that is written before its consonant, or a sign that stacks the next consonant
NO_BREAK_AFTER_PATTERN = regex.compile(
    r"[\p{Ps}\p{Pi}\p{Logical_Order_Exception}\p{Indic_Syllabic_Category=Invisible_Stacker}]"
)
# Other punctuation, marks, repetition and length signs, small kana, and vowels that follow their consonant
NO_BREAK_BEFORE_PATTERN = regex.compile(
    r"(?![\p{Ps}\p{Pi}\p{Logical_Order_Exception}])"
    r"[\p{P}\p{M}\p{Lm}\p{Cf}\p{Line_Break=CJ}\p{Indic_Syllabic_Category=Vowel_Dependent}]"
)
WIDE_PUNCTUATION_PATTERN = regex.compile(r"(?=\p{P})[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
# Text up to this width between spaces is already a word, as in a corpus that is segmented into words.
MAX_WORD_WIDTH = 12
CJK_CHARACTER_WIDTH = 3


def find_inner_boundaries(text: str) -> list[int]:
    """Return the offsets at which `text`, which has no spaces, can be divided. None is within a grapheme."""
    if not UNSPACED_PATTERN.search(text):
        return []
    graphemes = list(GRAPHEME_PATTERN.finditer(text))
    if len(graphemes) + (CJK_CHARACTER_WIDTH - 1) * len(CJK_PATTERN.findall(text)) <= MAX_WORD_WIDTH:
        return []
    return [
        following.start()
        for previous, following in itertools.pairwise(graphemes)
        if _allows_boundary(previous[0], following[0])
    ]


def _allows_boundary(previous: str, following: str) -> bool:
    if NO_BREAK_AFTER_PATTERN.match(previous[-1]) or NO_BREAK_BEFORE_PATTERN.match(following):
        return False
    return any(
        pattern.search(previous + following) for pattern in (UNSPACED_PATTERN, WIDE_PUNCTUATION_PATTERN)
    )
