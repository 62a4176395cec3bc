"""Lines for `align` that have annotations, tokens that cannot be spelled, misread ids, or no spaces."""

from pathlib import Path

import pytest
from support.alignment import FRAME_S, LETTER_TOKENIZER, StubRecording
from voxmake.inference.alignment.lines import read_lines
from voxmake.text.tokenizer import WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

LINES = ["THE SALE OF THE HOTELS", "IS PART OF A STRATEGY", "TO SELL OFF ASSETS"]
TAG_TOKENIZER = LETTER_TOKENIZER.with_tags(["[noise]", "<laugh>"])


def describe_segments(alignment):
    return [pytest.approx((segment.start, segment.end, segment.score), abs=0.001) for segment in alignment]


def list_segments(alignment):
    return [(segment.start, segment.end, segment.score) for segment in alignment]


@pytest.mark.parametrize(
    "token",
    [
        *("[laughter]", "[NOISE],", "<unk>", "[door slams]", "(laughs)", "{breath}", "++UM++", "[12]"),
        *("42", "5km", "😀", "👩🏽‍🚀", "♪", "北京", "Ελλάδα", "Łódź"),
    ],
)
def test_a_token_that_cannot_be_spelled_changes_no_time_or_score(token):
    recording = StubRecording.from_events(1, LINES[0], 0.2, LINES[1], 0.2, LINES[2], 1)
    expected = describe_segments(recording.align(LINES))
    texts = [f"{LINES[0]} {token}", LINES[1].replace(" OF", f" {token} OF"), f"{token} {LINES[2]}"]
    alignment = recording.align(texts)
    assert list_segments(alignment) == expected
    assert [[word.text for word in segment.words] for segment in alignment] == list(map(str.split, texts))


def test_an_annotation_or_invisible_character_within_a_word_leaves_the_word():
    recording = StubRecording.from_events(1, LINES[0], 1)
    (segment,) = recording.align(["[noise]THE SALE😀 OF THE<unk> HO\u00adTELS"])
    assert [word.confidence for word in segment.words] == pytest.approx([1.0] * 5, abs=0.01)


def test_an_annotation_does_not_take_in_adjacent_speech_but_unknown_words_do():
    recording = StubRecording.from_events(1, "WELL", 0.2, LINES[0], 1)
    starts = [recording.align([f"{tag} {LINES[0]}"])[0].start for tag in ("<unk>", "[laughter]")]
    assert starts == pytest.approx([start for start, _ in recording.speech_times], abs=FRAME_S)


@pytest.mark.parametrize("tag", ["[noise]", "<laugh>"])
def test_a_models_tag_is_used_only_where_the_model_emits_it(tag):
    events = (1, tag, 0.2, LINES[0], 1, LINES[1], 1, "TO SELL", tag, "OFF ASSETS", 1)
    recording = StubRecording.from_events(*events, tokenizer=TAG_TOKENIZER)
    times = recording.speech_times
    emitted, absent = recording.align([f"{tag.upper()} {LINES[0]}", f"{tag} {LINES[1]} {tag}"])
    assert emitted.start == pytest.approx(times[0][0], abs=FRAME_S)
    assert list_segments([absent]) == describe_segments(recording.align(LINES[:2])[1:])
    assert (emitted.words[0].confidence, absent.words[0].confidence) == (1, 0)
    assert min(segment.score for segment in (emitted, absent, *recording.align(LINES))) > -0.01


def test_the_words_of_a_line_without_spaces_are_timed_separately():
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK, *"我们今天去北京"], "char")
    recording = StubRecording.from_events(1, "我们", 0.2, "今天", 0.2, "去北京", 1, tokenizer=tokenizer)
    (segment,) = recording.align(["“我们，今天[noise]去囧北京。”"])
    assert "".join(word.text for word in segment.words) == segment.text
    starts = {word.text: word.start for word in segment.words}
    assert {"“我", "们，", "北", "京。”"} <= starts.keys()
    expected = [start for start, _ in recording.speech_times]
    assert [starts["“我"], starts["今"], starts["去"]] == pytest.approx(expected, abs=FRAME_S)


def write_text_file(directory, lines):
    path = Path(directory, "text")
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "lines",
    [LINES, LINES[:1], ["YOU SALE OF THE HOTELS"], ["“The sale of the hotels", "1984 part of a strategy"]],
)
def test_sentences_without_ids_are_rejected_unless_plain(tmp_path, lines):
    recording = StubRecording.from_events(1, LINES[0], 1, LINES[1], 1, LINES[2], 1)
    with pytest.raises(UserError, match=r"text:1: the first word .* are spoken .* add --plain"):
        recording.align(write_text_file(tmp_path, lines))


@pytest.mark.parametrize(
    ("ids", "separator"), [(["intro", "a", "last"], " "), (["1", "2", "3"], " "), (["THE", "IS", "TO"], "\t")]
)
def test_ids_that_are_unspoken_or_precede_a_tab_are_accepted(tmp_path, ids, separator):
    recording = StubRecording.from_events(1, LINES[0], 1, LINES[1], 1, LINES[2], 1)
    alignment = recording.align(write_text_file(tmp_path, map(separator.join, zip(ids, LINES, strict=True))))
    assert [segment.id for segment in alignment] == ids
    assert list_segments(alignment) == describe_segments(recording.align(LINES))


@pytest.mark.parametrize(
    "lines",
    [["utt1 a", "utt2 b"], ["001 a", "002 b"], ["an416-fjlp-b a"], ["19-198-0001\ta"], ["a_b c", "a_c d"]],
)
def test_lines_with_ids_are_rejected_if_plain(tmp_path, lines):
    with pytest.raises(UserError, match=r"text:1: each line starts with an id.* Omit --plain"):
        read_lines(write_text_file(tmp_path, lines), "talk", is_plain=True)


@pytest.mark.parametrize(
    "lines", [["1. a", "2. b"], ["1st a", "2nd b"], ["1:1 a", "1:2 b"], ["COVID-19 is"], ["MP3 is", "It is"]]
)
def test_plain_lines_may_start_with_numbers(tmp_path, lines):
    assert [line.text for line in read_lines(write_text_file(tmp_path, lines), "talk", True)] == lines
