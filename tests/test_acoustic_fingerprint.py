"""Acoustic fingerprints find copies of an utterance, and nothing else."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.speech import SAMPLE_RATE, encode_with_ffmpeg, join_sentences, synthesize_sentence
from voxmake.audio import fingerprint
from voxmake.audio.fingerprint import HOP_S, compute_fingerprint
from voxmake.audio.fingerprint_index import FingerprintIndex
from voxmake.data.leakage import find_overlapping_segments


def find_copies(waveforms, recording):
    """Map the index of each of `waveforms` that is found to its start and end in `recording`, in seconds."""
    fingerprints = [compute_fingerprint(waveform, SAMPLE_RATE) for waveform in waveforms]
    index = FingerprintIndex([item.codes for item in fingerprints], [item.anchors for item in fingerprints])
    matches = index.find_matches(compute_fingerprint(recording, SAMPLE_RATE))
    return {match.utterance_index: (match.start_hop * HOP_S, match.end_hop * HOP_S) for match in matches}


def list_waveforms(count):
    return [synthesize_sentence(seed)[1] for seed in range(count)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("copy.mp3", "-ar 44100 -b:a 32k"),
        ("copy.opus", "-b:a 16k -af volume=0.05"),
        ("copy.wav", "-ar 8000 -c:a pcm_mulaw -af highpass=300"),
    ],
)
def test_a_reencoded_utterance_is_located_within_a_longer_recording(tmp_path, name, options):
    recording, spans = join_sentences([20, 3, 21, 7, 22], pause_s=0.1)
    encode_with_ffmpeg(recording, tmp_path / name, *options.split())
    command = ["ffmpeg", "-v", "error", "-i", tmp_path / name, "-ar", "16000", "-f", "f32le", "-"]
    decoded = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.float32)

    actual = find_copies(list_waveforms(10), decoded)

    assert actual == {3: pytest.approx(spans[1], abs=0.06), 7: pytest.approx(spans[3], abs=0.06)}


def test_part_of_an_utterance_is_found_with_the_extent_of_the_whole():
    waveforms = list_waveforms(4)
    actual = find_copies(waveforms, waveforms[2][SAMPLE_RATE // 2 : 3 * SAMPLE_RATE // 2])
    assert actual == {2: pytest.approx((-0.5, len(waveforms[2]) / SAMPLE_RATE - 0.5), abs=0.06)}


@pytest.mark.parametrize("sample_count", [0, 100, 5 * SAMPLE_RATE])
def test_silence_and_audio_without_frames_match_nothing(sample_count):
    silence = np.zeros(sample_count, np.float32)
    first, second = (np.concatenate([waveform, silence]) for waveform in list_waveforms(2))
    assert find_copies([silence, first], second) == find_copies([silence, first], silence) == {}
    assert find_copies([], second) == {}


def test_a_fingerprint_does_not_depend_on_the_block_size(monkeypatch):
    waveform = synthesize_sentence(0)[1]
    expected = compute_fingerprint(waveform, SAMPLE_RATE)
    monkeypatch.setattr(fingerprint, "FRAMES_PER_BLOCK", 24)
    for actual_array, expected_array in zip(
        compute_fingerprint(waveform, SAMPLE_RATE), expected, strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array)


TIME_RANGES = st.lists(
    st.tuples(st.sampled_from("ab"), st.integers(0, 20), st.integers(1, 8)), min_size=1, max_size=6
)


@given(TIME_RANGES, TIME_RANGES)
def test_overlaps_are_those_of_an_exhaustive_comparison(segment_ranges, other_ranges):
    segments, others = (
        pd.DataFrame(
            {"id": str(index), "recording": recording, "start": float(start), "end": float(start + duration)}
            for index, (recording, start, duration) in enumerate(ranges)
        )
        for ranges in (segment_ranges, other_ranges)
    )
    expected = {
        segment.id
        for segment in segments.itertuples()
        for other in others.itertuples()
        if segment.recording == other.recording
        and min(segment.end, other.end) > max(segment.start, other.start)
    }
    assert set(find_overlapping_segments(segments, others, 0.1)["id"]) == expected
