"""Properties of languages and scripts that decide how their text is cleaned and scored."""

import re

import regex

CHINESE_LANGUAGES = ("zho", "chi", "cmn", "yue", "nan", "wuu", "hak", "gan", "hsn", "cdo", "lzh")
# Written without spaces between words.
UNSPACED_LANGUAGES = frozenset(
    {*CHINESE_LANGUAGES, "jpn", "tha", "lao", "khm", "mya", "bur", "shn", "bod", "tib", "dzo"}
)
# The lower case of I is a dotless i (U+0131).
DOTLESS_I_LANGUAGES = frozenset({"tur", "aze", "azj", "crh", "gag"})

# The contents of `regex` character classes. Kana's length and voicing marks belong to no single script.
CJK_CHARACTERS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\u30fc\uff70\u3099\u309a\uff9e\uff9f"
# The line-break class covers Thai, Lao, Khmer, Myanmar and the Tai scripts.
UNSPACED_CHARACTERS = CJK_CHARACTERS + r"\p{Line_Break=Complex_Context}\p{Tibetan}\p{Javanese}\p{Balinese}"
CJK_PATTERN = regex.compile(f"[{CJK_CHARACTERS}]")
UNSPACED_PATTERN = regex.compile(f"[{UNSPACED_CHARACTERS}]+")
# Thai has the lowest code points of these scripts. A range is faster to search for than their properties.
CANDIDATE_PATTERN = re.compile("[\u0e00-\U0010ffff]")
GRAPHEME_PATTERN = regex.compile(r"\X")


def has_unspaced_script(text: str) -> bool:
    candidate = None if text.isascii() else CANDIDATE_PATTERN.search(text)
    return bool(candidate and UNSPACED_PATTERN.search(text, candidate.start()))


def split_graphemes(text: str) -> list[str]:
    return GRAPHEME_PATTERN.findall(text)
