"""Word times and subtitle cues, in scripts with and without spaces."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from voxmake.config.data import TokenSettings
from voxmake.inference.formats import format_srt
from voxmake.inference.search.hypothesis import TokenSpan
from voxmake.inference.transcript import Transcript, Word, make_timed_words
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

# Each entry must stay whole.
UNITS = {
    "chinese": ["我", "们", "今", "天，", "「北", "京」", "𠮷"],
    "japanese": ["きょ", "う", "は", "か\u3099", "コー", "人々", "葛\U000e0100"],
    "thai": ["ที่", "น้ำ", "เกี่", "ย", "มา", "ได้", "จะ"],
    "khmer": ["ខ្ញុំ", "ច", "ង់", "ទៅ", "ផ្សា", "ស្ត្រី"],
    "myanmar": ["မြ", "န်", "မာ", "သ္မီး"],
}
FRAME_S = 0.04


def make_transcript(text, frames_per_token=2, tokenizer=None):
    tokenizer = tokenizer or Tokenizer.from_vocabulary([WORD_MARK, *sorted(set(text) - {" "})], "char")
    (tokens,) = tokenizer.encode([text])
    frames = [index * frames_per_token for index in range(len(tokens))]
    spans = [TokenSpan(frame, frame, 1.0) for frame in frames]
    return Transcript("a", text, words=make_timed_words(tokenizer, tokens, spans, 0, FRAME_S, 1e4))


def parse_cues(transcript):
    """Return each cue's start and end in milliseconds, and its text."""
    cues = []
    for timing, text in re.findall(r"(.* --> .*)\n(.*)\n", format_srt(transcript)):
        times = re.findall(r"(\d+):(\d+),(\d+)", timing)
        start, end = (
            60_000 * int(minutes) + int(seconds + milliseconds) for minutes, seconds, milliseconds in times
        )
        cues.append((start, end, text))
    return cues


def assert_within_limits(cues):
    assert all(0 < end - start <= 7000 and len(text) <= 80 for start, end, text in cues)
    assert all(previous[1] <= following[0] for previous, following in itertools.pairwise(cues))


@pytest.mark.parametrize("script", UNITS)
@given(indices=st.lists(st.integers(0, 6), min_size=15, max_size=150), frames_per_token=st.integers(1, 8))
def test_words_and_cues_without_spaces_hold_the_limits_and_whole_graphemes(script, indices, frames_per_token):
    units = [UNITS[script][index % len(UNITS[script])] for index in indices]
    transcript = make_transcript("".join(units), frames_per_token)
    assert [word.text for word in transcript.words] == units
    offsets = itertools.accumulate(map(len, units[:-1]), initial=0)
    expected_starts = [offset * frames_per_token * FRAME_S for offset in offsets]
    assert [word.start for word in transcript.words] == pytest.approx(expected_starts)
    cues = parse_cues(transcript)
    assert_within_limits(cues)
    assert "".join(text for *_, text in cues) == transcript.text


def test_spaces_and_words_that_they_delimit_are_kept():
    transcript = make_transcript("我们 今天 use the iPhone去北京看看")
    assert [word.text for word in transcript.words] == ["我们", "今天", "use", "the", "iPhone", *"去北京看看"]
    assert [text for *_, text in parse_cues(transcript)] == [transcript.text]


def test_a_token_of_several_characters_is_one_word():
    text = "我们今天去北京"
    tokenizer = Tokenizer.train(["我们", "去北京", "今天北京", text] * 5, TokenSettings(type="bpe", size=15))
    expected = [piece.strip(WORD_MARK) for piece in tokenizer.encode_as_pieces(text) if piece != WORD_MARK]
    assert 1 < len(expected) < len(text)
    assert [word.text for word in make_transcript(text, tokenizer=tokenizer).words] == expected


def test_a_cue_ends_at_punctuation_where_it_can():
    cues = parse_cues(make_transcript("我们今天去北京看看。" * 8, frames_per_token=5))
    assert len(cues) > 1 and all(text.endswith("。") for *_, text in cues)


@pytest.mark.parametrize(("text", "end_s"), [("e\u0301" * 133, 11.9), ("ab", 30.0)])
def test_a_single_word_over_the_limits_is_divided(text, end_s):
    cues = parse_cues(Transcript("a", text, words=[Word(text, 0.0, end_s, 1.0)]))
    assert_within_limits(cues)
    assert "".join(text for *_, text in cues) == text
    assert not any(text.startswith("\u0301") for *_, text in cues)
