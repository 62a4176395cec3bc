"""The aligner's search, on stub posteriors."""

import random
import string

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import require_dependency
from support.alignment import (
    FRAME_S,
    LETTER_TOKENIZER,
    StubRecording,
    make_frame_tokens,
    make_peaked_log_probs,
    search_exhaustively,
)
from voxmake.inference.alignment import search_band
from voxmake.inference.alignment.posteriors import ChunkLogProbs, Posteriors
from voxmake.inference.alignment.targets import AlignmentTargets
from voxmake.inference.alignment.token_spans import INCOMPLETE_SCORE
from voxmake.inference.alignment.tokenization import tokenize_lines
from voxmake.inference.alignment.viterbi import find_best_path
from voxmake.text.tokenizer import UNKNOWN_ID, WORD_MARK, Tokenizer
from voxmake.utils.programs import describe_missing_programs

LINE_A, LINE_B, LINE_C = "THE SALE OF THE HOTELS", "IS PART OF A STRATEGY", "TO SELL OFF ASSETS"


def make_sentences(count, seed):
    sentence_rng, vocabulary_rng = random.Random(seed), random.Random(0)
    words = ["".join(vocabulary_rng.choices(string.ascii_uppercase, k=2 + index % 5)) for index in range(300)]
    return [" ".join(sentence_rng.choices(words, k=6)) for _ in range(count)]


def insert_pauses(texts, pause_s=0.4):
    return [event for text in texts for event in (text, pause_s)]


def assert_times(segments, expected_times):
    np.testing.assert_allclose(
        [(segment.start, segment.end) for segment in segments], expected_times, atol=FRAME_S
    )


def tokenize_and_join(text, tokenizer, phonemizer_name=None):
    """Each word's token texts, joined, with `?` for the unknown token."""
    (words,) = tokenize_lines([text], tokenizer, phonemizer_name)
    return [
        "".join("?" if token == UNKNOWN_ID else tokenizer.get_piece(token) for token in word)
        for word in words
    ]


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**16),
    lines=st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=2), min_size=1, max_size=3),
    frame_count=st.integers(1, 7),
    logit_scale=st.sampled_from([1, 8, 30]),
    block_frames=st.sampled_from([2, 256]),
)
def test_the_viterbi_path_equals_an_exhaustive_search(seed, lines, frame_count, logit_scale, block_frames):
    # Three tokens only, so repeats, which need a blank between them, are common.
    logits = torch.full((frame_count, len(LETTER_TOKENIZER)), -1000.0)
    likely_tokens = [0, 6, *{token for line in lines for token in line}]
    logits[:, likely_tokens] = logit_scale * torch.rand(
        frame_count, len(likely_tokens), generator=torch.manual_seed(seed)
    )
    log_probs = logits.log_softmax(-1)
    targets = AlignmentTargets.from_lines([[line] for line in lines], LETTER_TOKENIZER)
    posteriors = Posteriors.from_chunks([ChunkLogProbs(0.0, log_probs)], targets.label_by_token, FRAME_S)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search_band, "BLOCK_FRAMES", block_frames)
        path = find_best_path(targets, posteriors).tolist()
    token_states = range(1, 2 * len(targets.tokens), 2)
    start_frames = [path.index(state) if state in path else None for state in token_states]
    assert start_frames in search_exhaustively(log_probs.numpy(), lines)


@pytest.mark.parametrize("pause_s", [0.04, 0.6])
def test_lines_include_neither_untranscribed_speech_nor_silence(pause_s):
    recording = StubRecording.from_events(2, LINE_A, pause_s, LINE_B, pause_s, LINE_C, 3)
    alignment = recording.align({"a": LINE_A, "c": LINE_C})
    assert_times(alignment, recording.speech_times[::2])
    assert all(segment.score > -0.01 for segment in alignment)


def test_minutes_of_untranscribed_speech_and_of_unspoken_text_move_no_line():
    shared, unspoken, untranscribed = (
        make_sentences(24, seed=1),
        make_sentences(300, seed=2),
        make_sentences(120, seed=3),
    )
    spoken = [*untranscribed[:60], *shared[:8], *untranscribed[60:110], *shared[8:], *untranscribed[110:]]
    recording = StubRecording.from_events(*insert_pauses(spoken))
    alignment = recording.align(
        [*unspoken[:100], *shared[:12], *unspoken[100:200], *shared[12:], *unspoken[200:]]
    )
    assert_times(
        [segment for segment in alignment if segment.text in shared],
        [recording.speech_times[spoken.index(text)] for text in shared],
    )
    assert all(
        segment.score > -0.01 if segment.text in shared else segment.score < -5 for segment in alignment
    )


def test_lines_between_unspoken_text_and_untranscribed_speech_are_aligned():
    shared, unspoken, untranscribed = (
        make_sentences(30, seed=1),
        make_sentences(150, seed=2),
        make_sentences(100, seed=3),
    )
    recording = StubRecording.from_events(*insert_pauses([*shared[:20], *untranscribed, *shared[20:]]))
    alignment = recording.align([*shared[:10], *unspoken, *shared[10:]])
    assert_times(
        [segment for segment in alignment if segment.text in shared],
        recording.speech_times[:20] + recording.speech_times[-10:],
    )


def test_many_short_unspoken_lines_displace_no_spoken_line():
    recording = StubRecording.from_events(LINE_A, 0.2, LINE_B, 0.2, LINE_C)
    assert_times(recording.align([LINE_A, *"QZ" * 100, LINE_B, LINE_C]), recording.speech_times)


@pytest.mark.parametrize("speech_seed", [1, 2], ids=["matching text", "unrelated text"])
def test_the_search_band_does_not_grow_with_the_recording(speech_seed):
    def measure_max_band(line_count):
        line_tokens = tokenize_lines(make_sentences(line_count, seed=1), LETTER_TOKENIZER)
        targets = AlignmentTargets.from_lines(line_tokens, LETTER_TOKENIZER)
        log_probs = make_peaked_log_probs(
            make_frame_tokens(*insert_pauses(make_sentences(line_count, speech_seed)))
        )
        posteriors = Posteriors.from_chunks([ChunkLogProbs(0.0, log_probs)], targets.label_by_token, FRAME_S)
        return max(len(parts) for _, parts in search_band.iter_search_band(targets, posteriors))

    assert measure_max_band(1600) < 1.2 * measure_max_band(400) < 400


def test_an_unspoken_line_fails_or_scores_low_and_moves_no_neighbour():
    recording = StubRecording.from_events(1, LINE_A, 1, LINE_C, 1)
    alignment = recording.align(
        {"a": LINE_A, "b": LINE_B, "letter": "O", "digits": "1984", "empty": "", "c": LINE_C}
    )
    assert_times([alignment[0], alignment[-1]], recording.speech_times)
    assert all(segment.score < -5 for segment in alignment[1:-1])
    reasons = {failure.id: failure.reason for failure in alignment.failures}
    assert "not found" in reasons["b"]
    assert "can encode" in reasons["digits"]
    assert "no text" in reasons["empty"]


def test_a_wholly_misrecognized_line_is_aligned_with_a_low_score():
    recording = StubRecording.from_events(1, LINE_A, 1, "ZQ XJ" * 6, 1, LINE_C, 1)
    first, misrecognized, last = recording.align([LINE_A, LINE_B, LINE_C])
    assert_times([first, last], recording.speech_times[::2])
    start, end = recording.speech_times[1]
    assert start - FRAME_S <= misrecognized.start < misrecognized.end <= end + FRAME_S
    assert misrecognized.score < -5


def test_a_wrong_word_lowers_its_confidence_and_its_line_score():
    recording = StubRecording.from_events(1, LINE_A, 1, LINE_B, 1)
    correct, wrong = recording.align([LINE_A, LINE_B.replace("PART", "MUCH")])
    assert wrong.score < -1 < correct.score
    assert [word.text for word in wrong.words if word.confidence < 0.5] == ["MUCH"]


def test_unnormalized_text_keeps_its_words_and_numbers_get_the_time_of_their_speech():
    spoken = ["NINETEEN TEN", "IT'S A CAFE", "FORTY TWO", "WELL KNOWN", "NUMBER", "SIX"]
    recording = StubRecording.from_events(1, *insert_pauses(spoken, 0.04), 1, LINE_A, 1)
    times, text = recording.speech_times, "1910: “It’s a café — 42 well-known… number 6.”"
    (segment,) = recording.align([text])
    assert [word.text for word in segment.words] == text.split()
    assert_times([segment], [(times[0][0], times[5][1])])
    starts = {word.text: word.start for word in segment.words}
    assert starts["“It’s"] == pytest.approx(times[1][0], abs=0.001)
    assert starts["42"] == pytest.approx(times[2][0], abs=0.2)
    assert starts["well-known…"] == pytest.approx(times[3][0], abs=0.001)
    boundaries = [time for word in segment.words for time in (word.start, word.end)]
    assert boundaries == sorted(boundaries)
    assert segment.score > -0.01


def test_a_whole_text_on_one_line_gets_word_times():
    sentences = make_sentences(60, seed=1)
    recording = StubRecording.from_events(*insert_pauses(sentences))
    (segment,) = recording.align([" ".join(sentences)])
    sentence_starts = [start for start, _ in recording.speech_times]
    np.testing.assert_allclose([word.start for word in segment.words[::6]], sentence_starts, atol=FRAME_S)
    assert segment.score > -0.01
    (half_spoken,) = recording.align([" ".join(sentences + make_sentences(60, seed=2))])
    assert half_spoken.score <= INCOMPLETE_SCORE


def test_case_punctuation_and_special_tokens_in_the_output_cost_nothing_in_a_large_vocabulary():
    words = ["The", "the", "sale", ",", *(f"w{number}" for number in range(5000))]
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK + word for word in words], "word").with_symbols(
        ["<eng>"]
    )
    second_line = " ".join(words[100:200])
    recording = StubRecording.from_events(1, "The , sale", 1, second_line, 1, tokenizer=tokenizer)
    recording.log_probs[26] = make_peaked_log_probs([tokenizer.symbols["<eng>"]], tokenizer)
    alignment = recording.align(["THE SALE", second_line])
    assert_times(alignment, recording.speech_times)
    assert all(segment.score > -0.1 for segment in alignment)


def test_words_are_tokenized_as_closely_as_the_vocabulary_allows():
    actual = tokenize_and_join("Don’t ﬁnd naïve Straße … 3rd x&y", LETTER_TOKENIZER)
    assert actual == ["DONT", "FIND", "NAIVE", "STRASSE", "", "?RD", "X?Y"]
    accented_tokenizer = Tokenizer.from_vocabulary([WORD_MARK, *"estaáकिताब"], "char")
    assert tokenize_and_join("¿ESTÁ? किताब।", accented_tokenizer) == ["está", "किताब"]


def test_the_text_is_phonemized_for_a_phoneme_model():
    require_dependency(not describe_missing_programs(["espeak-ng"]), "espeak-ng")
    tokenizer = Tokenizer.from_vocabulary([WORD_MARK, *"ðəkˈætsuː"], "char")
    for text in ("The cat sat, 2", "ðə kˈæt sˈæt, tˈuː"):
        assert tokenize_and_join(text, tokenizer, "eSpeak NG 1.51, en-us") == ["ðə", "kˈæt", "sˈæt", "tˈuː"]
