"""What a chunk takes from the rest of its recording: pause lengths, statistics and neighbouring speech."""

import numpy as np
import pytest
import torch
import voxmake
from hypothesis import given
from hypothesis import strategies as st
from support.an4 import get_espnet_model_path, read_an4_test_set
from support.inference import CPU
from support.models import SAMPLE_RATE
from voxmake.audio import vad
from voxmake.inference.non_speech import attenuate_invented_tokens
from voxmake.inference.normalization import estimate_priors, stack_priors
from voxmake.inference.segmentation import Segment, merge_segments, segment_recording
from voxmake.models.nn.frontend import NormalizationPrior, UtteranceNorm

pytestmark = pytest.mark.xdist_group("long_form")


@pytest.fixture(scope="module")
def recognizer():
    return voxmake.load(get_espnet_model_path("conformer"), "cpu")


def make_noise(duration_s, rms=0.1):
    return rms * np.random.default_rng(0).standard_normal(round(duration_s * SAMPLE_RATE), np.float32)


@pytest.mark.parametrize(("enclosing_pause_s", "expected_count"), [(0.6, 8), (1.5, 4)])
def test_a_pause_is_cut_only_if_it_is_comparable_to_the_enclosing_ones(
    monkeypatch, enclosing_pause_s, expected_count
):
    durations_s = np.tile([1.5, 0.5, 1.5, enclosing_pause_s], 4)
    probabilities = np.repeat(np.tile(np.float32([1, 0]), 8), np.rint(durations_s / vad.FRAME_S).astype(int))
    monkeypatch.setattr(vad, "compute_speech_probabilities", lambda *_: probabilities)
    segments = segment_recording(make_noise(len(probabilities) * vad.FRAME_S), SAMPLE_RATE)
    assert sum(segment.has_speech for segment in segments) == expected_count


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 80), st.booleans())))
def test_merged_segments_are_short_and_disjoint_and_omit_nothing(gaps_and_lengths):
    sample_rate, segments, end = 10, [], 0
    for gap, length, has_speech in gaps_and_lengths:
        segments.append(Segment(end + gap, end + gap + length, has_speech))
        end += gap + length

    merged = merge_segments(segments, sample_rate, max_segment_s=8)

    assert (np.diff([edge for segment in merged for edge in segment[:2]]) >= 0).all()
    assert all(segment.end - segment.start <= 8 * sample_rate for segment in merged)
    for start, end, has_speech in segments:
        assert any(
            outer.start <= start and end <= outer.end and outer.has_speech >= has_speech for outer in merged
        )


def test_segments_are_merged_across_short_pauses_only():
    segments = [
        Segment(0, 20),
        Segment(20, 30, False),
        Segment(30, 40),
        Segment(40, 70, False),
        Segment(70, 80),
    ]
    assert merge_segments(segments, 10, max_segment_s=30) == [Segment(0, 40), *segments[3:]]


@pytest.mark.parametrize("normalizes_variance", [False, True])
def test_a_prior_replaces_the_statistics_of_its_own_row_only(normalizes_variance):
    features, lengths = (
        torch.randn(2, 50, 3, generator=torch.Generator().manual_seed(0)),
        torch.tensor([50, 50]),
    )
    prior = NormalizationPrior(torch.full((3,), 5.0), torch.full((3,), 4.0), torch.ones(1))
    normalize = UtteranceNorm(normalizes_variance)

    actual, _ = normalize(features, lengths, stack_priors([None, prior], CPU))

    assert torch.equal(actual[0], normalize(features, lengths)[0][0])
    torch.testing.assert_close(actual[1], (features[1] - 5) / (2 if normalizes_variance else 1))


def test_a_prior_has_the_statistics_of_similar_speech_only(recognizer):
    loud, click = make_noise(3), make_noise(0.01)
    parts = [loud, loud / 100, loud[::-1], loud, click]
    ends = np.cumsum([len(part) for part in parts]).tolist()
    segments = list(map(Segment, [0, *ends], ends, [True, True, True, False, True]))

    priors = estimate_priors(recognizer.model, np.concatenate(parts), segments)

    log_mels = recognizer.model.frontend(torch.from_numpy(loud)[None], torch.tensor([len(loud)]))[0][0]
    assert list(priors) == segments[:3]
    mean, variance, weight = priors[segments[0]]
    torch.testing.assert_close(mean, log_mels.mean(0), atol=0.4, rtol=0)
    assert variance.mean() == pytest.approx(log_mels.var(0).mean().item(), rel=0.1)
    assert weight.item() == pytest.approx(0.3 / 1.3, abs=0.01)
    assert priors[segments[1]].weight.item() < 1e-6


def test_a_long_recordings_transcript_does_not_depend_on_the_batch(recognizer):
    *waveforms, other = list(read_an4_test_set()[0].values())[:7]
    recording = np.concatenate(waveforms)
    expected = [recognizer.transcribe(audio, search="greedy", batch_s=1) for audio in (recording, other)]
    for actual, alone in zip(
        recognizer.transcribe([recording, other], search="greedy"), expected, strict=True
    ):
        assert actual.text == alone.text
        assert actual.alternatives[0].score == pytest.approx(alone.alternatives[0].score, abs=1e-3)


@pytest.mark.parametrize(("token_count", "expected_best_token"), [(2, 0), (10, 1)])
def test_only_a_long_run_of_confident_tokens_stays_likeliest_without_speech(token_count, expected_best_token):
    log_probs = (20 * torch.eye(3)[torch.tensor([1, 0] * token_count)]).log_softmax(1)
    attenuated = attenuate_invented_tokens(log_probs)
    assert attenuated[0].argmax() == expected_best_token
    assert attenuated[0, 1] > -5
    torch.testing.assert_close(attenuated.exp().sum(1), torch.ones(2 * token_count))


def test_align_extends_no_line_into_the_noise_between_utterances(recognizer):
    waveforms, texts = (list(values.values())[:10] for values in read_an4_test_set())
    gap = make_noise(1.5, rms=np.concatenate(waveforms).std() / 20)
    parts = [part for waveform in waveforms for part in (waveform, gap)]
    edges_s = np.cumsum([0, *map(len, parts)]) / SAMPLE_RATE

    alignment = recognizer.align(np.concatenate(parts), texts)

    for line, start_s, end_s in zip(alignment, edges_s[:-1:2], edges_s[1::2], strict=True):
        assert start_s - 0.3 <= line.start < line.end <= end_s + 0.3
