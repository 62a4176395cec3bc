"""Chooses the token type and vocabulary size from a corpus's transcripts."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from voxmake.config.data import TokenSettings
from voxmake.text.tags import TAG_PATTERN
from voxmake.text.tokenizer import SPECIAL_TOKEN_COUNT, UNKNOWN_ID, WORD_MARK, Tokenizer

# Word tokens suit a closed vocabulary. The fraction of words that occur once estimates the OOV rate.
MAX_WORD_VOCABULARY_SIZE = 1000
MAX_OOV_RATE = 0.01
# A corpus whose distinct transcripts are within these limits is a list of commands.
MAX_COMMAND_COUNT = 200
MAX_COMMAND_WORDS = 2
MAX_COMMAND_CHARACTERS = 20
# The encoder outputs 25 frames a second, or 19 when augmentation speeds audio up. Each token needs a frame.
MAX_CHARACTERS_PER_SECOND = 17
# About ten hours of speech. With less, subwords are too rare to learn.
MIN_CHARACTERS_FOR_SUBWORDS = 500_000
CORPUS_CHARACTERS_PER_SUBWORD = 2000
MIN_SUBWORD_COUNT, MAX_SUBWORD_COUNT = 60, 2000
# With `max_token_rate`, these are tried in order, on a sample of the transcripts.
BPE_MERGE_COUNTS = (20, 40, 80, 160, 320, 640)
MAX_TRIAL_TEXTS = 20_000
# A pretrained tokenizer is kept if it encodes this fraction of the words without the unknown token.
MIN_WORD_COVERAGE = 0.8


def choose_tokens(
    texts: Sequence[str],
    durations_s: NDArray[np.float64],
    tags: Sequence[str] = (),
    max_token_rate: float | None = None,
) -> tuple[TokenSettings, str]:
    """Return token settings for transcripts of these durations, and the reason for the choice."""
    # Repetitions of a sentence add no information about the vocabulary, but those of a command do.
    unique_texts = set(texts)
    counted_texts = texts if _is_command_list(unique_texts) else unique_texts
    word_counts = Counter(word for text in counted_texts for word in text.split())
    singleton_count = sum(count == 1 for count in word_counts.values())
    if len(word_counts) <= MAX_WORD_VOCABULARY_SIZE and singleton_count < MAX_OOV_RATE * word_counts.total():
        reason = f"the text has a closed vocabulary of {len(word_counts)} words, and no other can be output"
        return TokenSettings.from_baselines(type="word"), reason

    # A tag is one token, so it counts as one character.
    lengths = np.array([len(TAG_PATTERN.sub(" ", text) if tags else text) for text in texts])
    characters_fit_frames = np.percentile(lengths / durations_s, 95) <= MAX_CHARACTERS_PER_SECOND
    if max_token_rate:
        if characters_fit_frames and lengths.sum() <= max_token_rate * durations_s.sum():
            return TokenSettings.from_baselines(type="char"), "the speech is slow enough for characters"
        reason = f"they are the fewest that keep the speech below {max_token_rate:g} tokens a second"
        return _find_smallest_bpe(texts, durations_s, tags, max_token_rate), reason
    if characters_fit_frames and lengths.sum() < MIN_CHARACTERS_FOR_SUBWORDS:
        return TokenSettings.from_baselines(type="char"), "there is too little text to learn subwords"

    subword_count = int(
        np.clip(lengths.sum() // CORPUS_CHARACTERS_PER_SUBWORD, MIN_SUBWORD_COUNT, MAX_SUBWORD_COUNT)
    )
    alphabet = set().union(*word_counts)
    if characters_fit_frames:
        reason = "there is enough text to learn subwords"
    else:
        reason = "the speech is too fast for characters"
    return TokenSettings.from_baselines(size=len(alphabet) + len(tags) + subword_count), reason


def adapt_tokenizer(
    tokenizer: Tokenizer, texts: Sequence[str], tags: Sequence[str] = ()
) -> tuple[Tokenizer, str] | None:
    """Adapt a pretrained model's tokenizer to `texts` and their `tags`, and return it with the reason.

    Returns None if the tokenizer is unsuitable for the texts.
    """
    if tokenizer.type == "char":
        character_tokenizer = Tokenizer.train(texts, TokenSettings.from_baselines(type="char"), tags=tags)
        return character_tokenizer, "the pretrained model outputs characters"
    tokenizer = tokenizer.with_tags(tags)
    word_counts = Counter(word for text in texts for word in text.split())
    oov_words = _find_oov_strings(tokenizer, list(word_counts))
    if not oov_words:
        return tokenizer, "they are the pretrained model's tokens"
    oov_count = sum(word_counts[word] for word in oov_words)
    has_enough_coverage = oov_count <= (1 - MIN_WORD_COVERAGE) * word_counts.total()
    if tokenizer.type == "word" or not (has_enough_coverage or tokenizer.symbols):
        return None
    new_characters = _find_oov_strings(tokenizer, sorted(set().union(*oov_words) - {WORD_MARK}))
    reason = f"they are the pretrained model's tokens, and {len(new_characters)} more characters"
    return tokenizer.with_symbols(new_characters), reason


def _find_smallest_bpe(
    texts: Sequence[str], durations_s: NDArray[np.float64], tags: Sequence[str], max_token_rate: float
) -> TokenSettings:
    """A small vocabulary is learned in the fewest steps, provided that the frames suffice for its tokens."""
    stride = math.ceil(len(texts) / MAX_TRIAL_TEXTS)
    sample, sample_s = texts[::stride], durations_s[::stride].sum()
    for merge_count in BPE_MERGE_COUNTS:
        tokenizer = Tokenizer.train(sample, _create_bpe_settings(sample, tags, merge_count), tags=tags)
        if sum(map(len, tokenizer.encode(sample))) <= max_token_rate * sample_s:
            break
    return _create_bpe_settings(texts, tags, merge_count)


def _create_bpe_settings(texts: Sequence[str], tags: Sequence[str], merge_count: int) -> TokenSettings:
    size = SPECIAL_TOKEN_COUNT + len(set().union(*texts)) + len(tags) + merge_count
    return TokenSettings.from_baselines(type="bpe", size=size)


def _is_command_list(unique_texts: set[str]) -> bool:
    return len(unique_texts) <= MAX_COMMAND_COUNT and all(
        len(text.split()) <= MAX_COMMAND_WORDS and len(text) <= MAX_COMMAND_CHARACTERS
        for text in unique_texts
    )


def _find_oov_strings(tokenizer: Tokenizer, strings: list[str]) -> list[str]:
    encoded = tokenizer.encode(strings)
    return [string for string, token_ids in zip(strings, encoded, strict=True) if UNKNOWN_ID in token_ids]
