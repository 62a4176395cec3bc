"""Tokenizes the words of an unnormalised text, such as a book's, whatever their case and punctuation."""

import re
import unicodedata
from collections.abc import Sequence

from voxmake.config.data import PhonemeSettings, TextSettings
from voxmake.inference.alignment.annotations import is_unknown_speech, split_annotations
from voxmake.text.clean import APOSTROPHES, clean_text
from voxmake.text.phonemes import phonemize
from voxmake.text.tokenizer import SYMBOL_PATTERN, UNKNOWN_ID, WORD_MARK, Tokenizer, is_tag_piece

# One word's token ids. UNKNOWN_ID marks speech that no token encodes, such as a number.
WordTokens = list[int]
# It marks an annotation such as `[noise]`. Like UNKNOWN_ID it matches any sound, but it extends no line.
NON_SPEECH_ID = -1
WILDCARD_IDS = (UNKNOWN_ID, NON_SPEECH_ID)

SPOKEN_PUNCTUATION = "%&@"
STRESS_MARK = "ˈ"


def normalize_token(token_text: str) -> str:
    """Remove case and punctuation. The result is empty for a token that is not spoken."""
    if SYMBOL_PATTERN.fullmatch(token_text) or is_tag_piece(token_text):
        return ""
    normalized = "".join(character for character in token_text if not _is_silent(character)).casefold()
    return normalized if normalized.strip(WORD_MARK) else ""


def tokenize_lines(
    lines: Sequence[str], tokenizer: Tokenizer, phonemizer_name: str | None = None
) -> list[list[WordTokens]]:
    """Return the tokens of each word of each line.

    For a model that outputs phonemes, `phonemizer_name` is the bundle's record of what produced them.
    """
    minimal_cleaning = TextSettings.from_baselines()
    line_parts = [split_annotations(" ".join(line.split())) for line in lines]
    word_lists = [
        [clean_text(text, minimal_cleaning) for parts in words for text in parts[::2] if text]
        for words in line_parts
    ]
    # A text with stress marks is already IPA. The name ends with ", <eSpeak NG language>".
    if (
        phonemizer_name
        and phonemizer_name.startswith("eSpeak")
        and not any(STRESS_MARK in line for line in lines)
    ):
        word_lists = _phonemize_words(word_lists, PhonemeSettings(espeak=phonemizer_name.rpartition(", ")[2]))
    normalized_tokens = [normalize_token(tokenizer.get_piece(token)) for token in range(len(tokenizer))]
    distinct_words = {word for words in word_lists for word in words}
    tokens_by_word = {word: _tokenize_word(word, tokenizer, normalized_tokens) for word in distinct_words}
    text_tokens = (tokens_by_word[word] for words in word_lists for word in words)

    def tokenize_parts(parts: list[str]) -> WordTokens:
        tokens = []
        for index, part in enumerate(parts):
            if index % 2:
                wildcard = UNKNOWN_ID if is_unknown_speech(part) else NON_SPEECH_ID
                tokens.append(tokenizer.tags.get(part.casefold(), wildcard))
            elif part:
                tokens += next(text_tokens)
        return tokens

    return [list(map(tokenize_parts, words)) for words in line_parts]


def _phonemize_words(word_lists: list[list[str]], settings: PhonemeSettings) -> list[list[str]]:
    """Phonemize whole lines, as pronunciation depends on context.

    Where eSpeak NG joins or splits a line's words, each of its words is phonemized alone.
    """
    by_line = phonemize(map(" ".join, word_lists), settings)
    phoneme_lists = [by_line[" ".join(words)].phonemes.split() for words in word_lists]
    mismatched = [index for index, words in enumerate(word_lists) if len(words) != len(phoneme_lists[index])]
    by_word = phonemize((word for index in mismatched for word in word_lists[index]), settings)
    for index in mismatched:
        phoneme_lists[index] = [by_word[word].phonemes for word in word_lists[index]]
    return phoneme_lists


def _tokenize_word(word: str, tokenizer: Tokenizer, normalized_tokens: list[str]) -> WordTokens:
    """Encode the first variant of `word` with no unknown token, or else the one that tokens cover most."""
    if all(map(_is_silent, word)):
        return []
    incomplete = []
    for variant in _list_variants(word):
        casings = dict.fromkeys((variant, variant.lower(), variant.upper()))
        candidates = [
            [
                token
                for token in tokenizer.encode([casing])[0]
                if token == UNKNOWN_ID or normalized_tokens[token]
            ]
            for casing in casings
        ]
        # A cased model has few long tokens in capitals, so the shortest encoding is the one that it emits.
        if complete := [tokens for tokens in candidates if UNKNOWN_ID not in tokens]:
            return min(complete, key=len)
        incomplete += candidates
    return max(incomplete, key=lambda tokens: sum(len(normalized_tokens[token]) for token in tokens))


def _list_variants(word: str) -> list[str]:
    """Spellings of `word` with and without punctuation, apostrophes and accents, in order of preference."""
    spaced = "".join(
        " " if _is_silent(character) and character not in APOSTROPHES else character for character in word
    )
    unpunctuated = " ".join(part.strip(APOSTROPHES) for part in spaced.split()).strip()
    with_ascii_apostrophes = unpunctuated.replace("’", "'")
    without_apostrophes = re.sub(f"[{APOSTROPHES}]", "", unpunctuated)
    decomposed = unicodedata.normalize("NFKD", without_apostrophes)
    # The category Cf has invisible characters, such as the soft hyphen.
    unaccented = "".join(
        character
        for character in decomposed
        if not unicodedata.combining(character) and unicodedata.category(character) != "Cf"
    )
    return list(dict.fromkeys((with_ascii_apostrophes, unpunctuated, word, without_apostrophes, unaccented)))


def _is_silent(character: str) -> bool:
    return unicodedata.category(character).startswith("P") and character not in SPOKEN_PUNCTUATION
