"""Text cleaning and tokenizers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from voxmake.config.data import TextSettings, TokenSettings
from voxmake.text.clean import clean_text
from voxmake.text.tokenizer import Tokenizer

DEFAULT_CLEANING = TextSettings()
UNKNOWN_ID = 1
TOKEN_TYPES = ["unigram", "bpe", "char", "word"]
HINDI_TEXTS = [
    f"{subject} {noun} {verb}"
    for subject in ("मेरा भाई", "वह", "राम", "शिक्षक")
    for noun, verb in zip(
        ("किताब", "पानी", "खाना", "गाड़ी", "चिट्ठी"),
        ("पढ़ता है", "पीता है", "खाता है", "चलाता है", "लिखता है"),
        strict=True,
    )
]


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (" Two\u00a0\t words,\u2028kept. ", "Two words, kept."),
        ("\ufeffso\u00adft \u200f\u200b\x00marks", "soft marks"),
        ("क्\u200dष ఫోన్\u200cలో", "क्\u200dष ఫోన్\u200cలో"),
        ("e\u200e\u0301", "é"),
        ("\u0601۲۰۲۴ tʰ …", "\u0601۲۰۲۴ tʰ …"),
    ],
)
def test_cleaning_drops_only_invisible_characters(raw, expected):
    assert clean_text(raw, DEFAULT_CLEANING) == expected


def test_cleaning_can_lowercase_and_strip_punctuation():
    settings = TextSettings(lowercase=True, strip_punctuation=True)
    assert clean_text("It's WELL-known: किताब।", settings) == "it's well known किताब"


@given(st.text(), st.booleans(), st.booleans())
def test_cleaning_is_idempotent(text, lowercase, strip_punctuation):
    settings = TextSettings(lowercase=lowercase, strip_punctuation=strip_punctuation)
    assert clean_text(clean_text(text, settings), settings) == clean_text(text, settings)


@pytest.mark.parametrize("token_type", TOKEN_TYPES)
def test_tokenizer_preserves_the_zero_width_non_joiner(token_type):
    word = "ఫోన్\u200cలో"
    tokenizer = Tokenizer.train(
        [clean_text(f"నా {word} ఉంది", DEFAULT_CLEANING)], TokenSettings(type=token_type, size=30)
    )
    (tokens,) = tokenizer.encode([word])
    assert UNKNOWN_ID not in tokens
    assert tokenizer.decode(tokens) == word


@pytest.mark.parametrize("token_type", TOKEN_TYPES)
@pytest.mark.parametrize("size", [10, 5000])
def test_any_vocabulary_size_covers_the_text(token_type, size):
    tokenizer = Tokenizer.train(HINDI_TEXTS, TokenSettings(type=token_type, size=size))
    encoded = tokenizer.encode(HINDI_TEXTS)
    assert 10 < len(tokenizer) < 5000
    assert all(1 < token < len(tokenizer) - 1 for tokens in encoded for token in tokens)
    assert [tokenizer.decode(tokens) for tokens in encoded] == HINDI_TEXTS


@pytest.mark.parametrize("token_type", ["unigram", "bpe"])
def test_vocabulary_size_includes_the_special_tokens(token_type):
    assert len(Tokenizer.train(HINDI_TEXTS, TokenSettings(type=token_type, size=33))) == 33


@given(
    texts=st.lists(st.text("abcé कि्\u200c\u200dʰ…<>.9", min_size=1, max_size=30), min_size=1, max_size=8),
    token_type=st.sampled_from(TOKEN_TYPES),
    size=st.integers(1, 100),
)
def test_cleaned_text_round_trips_through_the_tokenizer(texts, token_type, size):
    lines = [clean_text(f"{text} a", DEFAULT_CLEANING) for text in texts]
    tokenizer = Tokenizer.train(lines, TokenSettings(type=token_type, size=size))
    assert [tokenizer.decode(tokens) for tokens in tokenizer.encode(lines)] == lines


@pytest.mark.parametrize("token_type", TOKEN_TYPES)
@pytest.mark.parametrize("line", ["an <unk> word", "<blank> <s> said </s>", "a" * 5000])
def test_markup_and_long_words_round_trip_through_the_tokenizer(token_type, line):
    tokenizer = Tokenizer.train(["other words", line], TokenSettings(type=token_type, size=40))
    (tokens,) = tokenizer.encode([line])
    assert tokenizer.decode(tokens) == line
