"""Voice activity detection and segmentation: speech under noise, gaps, and audio without speech."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
import voxmake
from hypothesis import given, settings
from hypothesis import strategies as st
from support.an4 import compute_wer, get_espnet_model_path, read_an4_test_set
from support.inference import CPU, make_joint_bundle
from support.models import SAMPLE_RATE
from support.multitask import make_multitask_bundle
from torchaudio.functional import resample
from voxmake.audio import vad
from voxmake.inference.chunking import InputRecording
from voxmake.inference.decode import DecodeOptions
from voxmake.inference.recognizer import Recognizer
from voxmake.inference.segmentation import Segment, segment_recording
from voxmake.inference.transcription import iter_transcripts

pytestmark = pytest.mark.xdist_group("long_form")


@pytest.fixture(scope="module")
def recognizer():
    return voxmake.load(get_espnet_model_path("conformer"), "cpu")


def read_utterances(count):
    waveforms, texts = read_an4_test_set()
    return list(waveforms.values())[:count], list(texts.values())[:count]


def make_sound(kind, sample_count):
    """A sound of unit variance. The music is synthetic: two decaying triads a second."""
    rng, times = np.random.default_rng(0), np.arange(sample_count) / SAMPLE_RATE
    pitches_hz = 220 * 2 ** (rng.integers(0, 18, 1 + int(2 * times[-1])) / 12)[(2 * times).astype(int)]
    frequencies_hz = {
        "tone": [7000],
        "hum": [50, 100, 150, 250],
        "music": [pitches_hz * ratio * order for ratio in (1, 1.26, 1.5) for order in (1, 2)],
    }
    if kind == "hiss":
        return rng.standard_normal(sample_count, np.float32)
    sound = sum(np.sin(2 * np.pi * frequency_hz * times) for frequency_hz in frequencies_hz[kind])
    if kind == "music":
        sound *= np.exp(-4 * (times % 0.5))
    return (sound / sound.std()).astype(np.float32)


def add_sound(waveform, kind, snr_db):
    return waveform + make_sound(kind, len(waveform)) * waveform.std() * 10 ** (-snr_db / 20)


def join_utterances(waveforms, gap_s=0.0, gap_rms=0.0):
    """One recording, and the range of samples of each utterance in it."""
    gap = gap_rms * np.random.default_rng(0).standard_normal(int(gap_s * SAMPLE_RATE), np.float32)
    starts = np.cumsum([0, *(len(waveform) + len(gap) for waveform in waveforms)])
    ranges = [slice(start, start + len(waveform)) for start, waveform in zip(starts, waveforms, strict=False)]
    return np.concatenate([part for waveform in waveforms for part in (waveform, gap)]), ranges


def get_speech_mask(waveform, sample_rate=SAMPLE_RATE):
    mask = np.zeros(len(waveform), bool)
    for start, end, has_speech in segment_recording(waveform, sample_rate):
        mask[start:end] = has_speech
    return mask


def test_the_detector_matches_silero_vad_in_onnxruntime():
    path = Path(importlib.util.find_spec("silero_vad").origin).with_name("data") / "silero_vad.onnx"
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), np.float32)
    frames = torch.from_numpy(read_utterances(1)[0][0]).unfold(0, 576, 512)
    expected = []
    for frame in frames.numpy():
        probability, state = session.run(None, {"input": frame[None], "state": state, "sr": np.array(16000)})
        expected.append(probability.item())

    with torch.inference_mode():
        first, lstm_state = vad.load_speech_detector()(frames[:50], None)
        rest, _ = vad.load_speech_detector()(frames[50:], lstm_state)

    assert min(expected) < 0.1 and max(expected) > 0.9
    np.testing.assert_allclose(torch.cat([first, rest]), expected, atol=1e-4)


def test_loading_the_detector_changes_no_global_state():
    rng_state = torch.get_rng_state()
    vad.load_speech_detector.__wrapped__()
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert "silero_vad" not in sys.modules


@pytest.mark.parametrize(("gain", "sample_rate"), [(1e-3, 16000), (30, 16000), (1, 8000), (1, 22050)])
def test_speech_is_found_at_any_level_and_sample_rate(gain, sample_rate):
    waveform, _ = join_utterances(read_utterances(7)[0], gap_s=1, gap_rms=1e-4)
    expected = get_speech_mask(waveform)
    converted = resample(torch.from_numpy(gain * waveform), SAMPLE_RATE, sample_rate).numpy()
    actual = get_speech_mask(converted, sample_rate)[np.arange(len(expected)) * sample_rate // SAMPLE_RATE]
    assert 0.5 < expected.mean() < 0.8
    assert (actual == expected).mean() > 0.93


@pytest.mark.parametrize(
    ("kind", "snr_db"), [("hiss", 10), ("hiss", 5), ("tone", -10), ("hum", 0), ("music", 5)]
)
def test_no_speech_is_lost_under_noise(kind, snr_db):
    clean, _ = join_utterances(read_utterances(12)[0])
    is_loud = np.abs(clean) > clean.std()
    assert get_speech_mask(add_sound(clean, kind, snr_db))[is_loud].mean() > 0.99


@pytest.mark.parametrize("voice", ["en+m3", "ur+f2", "en+whisper"])
def test_synthetic_and_whispered_speech_is_speech(tmp_path, voice):
    subprocess.run(
        ["espeak-ng", "-v", voice, "-w", tmp_path / "a.wav", "the farmer sells 3 apples"], check=True
    )
    waveform, sample_rate = soundfile.read(tmp_path / "a.wav", dtype="float32")
    assert get_speech_mask(waveform, sample_rate)[np.abs(waveform) > waveform.std()].mean() > 0.99


@settings(max_examples=15)
@given(seed=st.integers(0, 99), duration_s=st.floats(0.001, 40), max_segment_s=st.sampled_from([2, 30]))
def test_segments_are_short_and_disjoint_and_cover_every_sound(seed, duration_s, max_segment_s):
    levels = np.random.default_rng(seed).choice([0, 1e-4, 0.1, 1], 100, p=[0.1, 0.3, 0.2, 0.4])
    envelope = np.repeat(levels, SAMPLE_RATE // 2)[: int(duration_s * SAMPLE_RATE)]
    waveform = (envelope * np.sin(np.arange(len(envelope)))).astype(np.float32)

    ranges = np.array([segment[:2] for segment in segment_recording(waveform, SAMPLE_RATE, max_segment_s)])

    assert (np.diff([0, *ranges.ravel(), len(waveform)]) >= 0).all()
    assert all(0 < end - start <= min(max_segment_s, 12) * SAMPLE_RATE for start, end in ranges)
    assert sum((envelope[start:end] > 0).sum() for start, end in ranges) >= 0.95 * (envelope > 0).sum()


def test_every_an4_test_utterance_is_one_whole_segment():
    for waveform in read_utterances(None)[0]:
        assert segment_recording(waveform, SAMPLE_RATE) == [Segment(0, len(waveform))]


def test_a_tone_gives_the_same_words_below_and_above_whole_s(recognizer):
    waveform = add_sound(join_utterances(read_utterances(14)[0])[0], "tone", 5)
    shorter, longer = recognizer.transcribe([waveform[: s * SAMPLE_RATE] for s in (29, 31)], search="greedy")
    assert len(shorter.words) > 35
    # Times and confidences differ slightly, because later speech contributes to the normalization.
    assert [word.text for word in longer.words if word.end < 24] == [
        word.text for word in shorter.words if word.end < 24
    ]


@pytest.mark.parametrize("condition", ["hiss", "tone", "silent gaps", "quiet gaps"])
def test_a_whole_recording_has_about_the_wer_of_its_true_segments(recognizer, condition):
    waveforms, texts = read_utterances(40)
    waveform, ranges = join_utterances(waveforms, 1.5 * ("gaps" in condition), 1e-4 * ("quiet" in condition))
    if "gaps" not in condition:
        waveform = add_sound(waveform, condition, {"hiss": 20, "tone": 5}[condition])

    segments = recognizer.transcribe([waveform[samples] for samples in ranges], search="greedy", vad=False)
    whole = recognizer.transcribe(waveform, search="greedy")

    baseline_wer, whole_wer = (
        compute_wer({"": " ".join(texts)}, {"": text}) for text in (" ".join(map(str, segments)), whole.text)
    )
    assert whole_wer <= baseline_wer + max(1, 0.05 * baseline_wer)


@pytest.mark.parametrize("padding_s", [0.4, 5])
def test_digital_silence_around_an_utterance_changes_its_times_and_not_its_words(recognizer, padding_s):
    waveform = read_utterances(2)[0][1]
    expected, actual = recognizer.transcribe(
        [waveform, np.pad(waveform, int(padding_s * SAMPLE_RATE))], search="greedy"
    )
    assert actual.text == expected.text == "ERASE C Q Q F SEVEN"
    assert actual.words[1].start == pytest.approx(padding_s + expected.words[1].start, abs=0.06)


def test_align_places_every_line_under_a_tone(recognizer):
    waveforms, texts = read_utterances(20)
    waveform, ranges = join_utterances(waveforms)
    alignment = recognizer.align(add_sound(waveform, "tone", 5), texts)
    assert not alignment.failures
    for line, samples in zip(alignment, ranges, strict=True):
        assert samples.start / SAMPLE_RATE - 0.3 <= line.start < line.end <= samples.stop / SAMPLE_RATE + 0.3


@pytest.mark.parametrize("amplitude", [0, 0.03])
def test_align_reports_a_line_that_audio_without_speech_lacks(recognizer, amplitude):
    alignment = recognizer.align(amplitude * make_sound("hiss", 5 * SAMPLE_RATE), ["ERASE C Q Q F SEVEN"])
    assert [failure.text for failure in alignment.failures] == ["ERASE C Q Q F SEVEN"]


@pytest.mark.parametrize("search", ["greedy", "joint"])
def test_audio_without_speech_gives_no_words(recognizer, search, caplog):
    sounds = [0.03 * make_sound(kind, 5 * SAMPLE_RATE) for kind in ("hiss", "hum", "music")]
    inputs = [*sounds, np.zeros(5 * SAMPLE_RATE), read_utterances(2)[0][1]]

    *transcripts, speech = recognizer.transcribe(inputs, search=search, beam=2 if search == "joint" else None)

    assert [(transcript.text, transcript.words) for transcript in transcripts] == [("", [])] * 4
    assert speech.text.startswith("ERASE")
    assert caplog.text.count("No speech was detected") == 3


def test_no_vad_decodes_audio_without_speech(workdir, recognizer, voxmake_command, monkeypatch):
    monkeypatch.setattr(voxmake, "load", lambda *_: recognizer)
    soundfile.write("music.wav", 0.03 * make_sound("music", 5 * SAMPLE_RATE), SAMPLE_RATE)
    command = "transcribe", "model", "music.wav", "--search", "greedy"
    assert voxmake_command(*command).split() == ["music"]
    assert len(voxmake_command(*command, "--no-vad").split()) > 1


@pytest.mark.parametrize("search", ["greedy", "prefix"])
def test_a_multitask_model_gives_no_words_for_windows_without_speech(search):
    bundle = make_multitask_bundle()
    # The model emits only the four words, and never with confidence.
    bundle.model.ctc.weight.data /= 6
    bundle.model.ctc.bias.data.fill_(-20)[2:6] = 0
    recognizer, speech = Recognizer(bundle, CPU), read_utterances(1)[0][0]
    hiss = 0.001 * make_sound("hiss", 12 * SAMPLE_RATE)
    inputs = [hiss[:SAMPLE_RATE], np.concatenate([hiss, speech])]

    short, long = recognizer.transcribe(inputs, search=search, vad=True)

    assert short.text == "" and long.words[0].start > 8
    assert all(transcript.words[0].start < 1 for transcript in recognizer.transcribe(inputs, search=search))


def test_a_confident_model_overrules_the_detector():
    music = 0.03 * make_sound("music", 10 * SAMPLE_RATE)
    assert not get_speech_mask(music).any()
    recognizer = Recognizer(make_joint_bundle(), CPU)
    ctc = recognizer.model.ctc
    ctc.bias.data.zero_()
    ctc.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    ctc.weight.data *= 100
    assert recognizer.transcribe(music, search="greedy", vad=True).text
    ctc.weight.data *= 1e-4
    assert recognizer.transcribe(music, search="greedy", vad=False).text
    assert not recognizer.transcribe(music, search="greedy", vad=True).text


def test_an_utterance_of_a_test_set_is_decoded_whole(recognizer):
    waveform, _ = join_utterances(read_utterances(3)[0])
    decode_settings = recognizer.bundle.decode_settings.model_copy(update={"search": "greedy"})
    recordings = [InputRecording("a", waveform, is_utterance=True), InputRecording("b", waveform)]

    utterance, recording = iter_transcripts(
        recognizer.loaded, recordings, decode_settings, DecodeOptions(), None
    )

    with torch.inference_mode():
        encoded, _ = recognizer.model.encode(torch.from_numpy(waveform)[None], torch.tensor([len(waveform)]))
        expected = recognizer.model.compute_ctc_log_probs(encoded).amax(-1).sum().item()
    assert utterance.alternatives[0].score == pytest.approx(expected, abs=1e-3)
    assert recording.alternatives[0].score != pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("has_clicks", [False, True], ids=["beside a loud speaker", "between clicks"])
def test_a_quiet_speaker_is_transcribed(recognizer, has_clicks):
    waveforms, texts = read_utterances(24)
    gains = [0.02 if has_clicks or index % 2 else 1.0 for index in range(len(waveforms))]
    clips = [waveform * gain for waveform, gain in zip(waveforms, gains, strict=True)]
    if has_clicks:
        for clip in clips:
            clip[-40:-20] = 1.0
    options = {"search": "greedy", "words": False}
    clean_texts = [transcript.text for transcript in recognizer.transcribe(waveforms, vad=False, **options)]

    actual = recognizer.transcribe(np.concatenate(clips), **options).text

    reference = {"all": " ".join(texts)}
    assert (
        compute_wer(reference, {"all": actual}) <= compute_wer(reference, {"all": " ".join(clean_texts)}) + 6
    )
