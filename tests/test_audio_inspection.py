"""Channels that cancel, tracks, truncation, corruption and silence in users' recordings."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import encode_wav, make_tone, write_tree
from support.input_manifests import plan_custom_experiment, prepare_split
from voxmake.audio import recordings
from voxmake.audio.file_range import FileRange
from voxmake.audio.headers import read_header
from voxmake.audio.mp3 import ends_within_frame
from voxmake.audio.recordings import AudioError, DecodePolicy, convert_array, open_segments
from voxmake.audio.segment import AudioSegment, ChannelSource
from voxmake.pipeline.planning.custom_source import CustomSource

pytestmark = pytest.mark.usefixtures("workdir")

RATE = 16000
STRICT = DecodePolicy(is_strict=True)


def make_noise(seconds, seed=0):
    return np.random.default_rng(seed).uniform(-0.2, 0.2, round(seconds * RATE))


def run_ffmpeg(arguments):
    subprocess.run(["ffmpeg", "-v", "error", *arguments.split()], check=True)


def read_segments(segments, policy=STRICT):
    return [
        audio if isinstance(audio, AudioError) else audio[:]
        for _, audio in open_segments(segments, RATE, policy)
    ]


def read_files(paths, policy=STRICT):
    return read_segments([AudioSegment(str(path), Path(path)) for path in paths], policy)


def find_peak_hertz(samples):
    return round(np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples))


def test_channels_that_cancel_give_the_signal_in_files_and_arrays(caplog):
    signal, zeros = make_noise(2.5), np.zeros(40000)
    layouts = {
        "opposite": [signal, -signal],
        "partial": [-0.6 * signal, signal],
        "offset": [signal, 0.1 - signal],
        "surround": [signal, -signal, zeros, zeros, zeros, zeros],
        "pairs": [signal, -signal, signal, -signal],
    }
    arrays = {name: np.stack(channels, 1) for name, channels in layouts.items()}
    write_tree(Path(), {name: encode_wav(array, subtype="FLOAT") for name, array in arrays.items()})
    for (name, array), from_file in zip(arrays.items(), read_files(arrays), strict=True):
        for actual in (from_file, convert_array(array, RATE, RATE), convert_array(array.T, RATE, RATE)):
            # Which of two equally loud channels is used depends on rounding.
            assert abs(np.corrcoef(actual, signal)[0, 1]) > 0.999, name
            assert actual.std() == pytest.approx(signal.std(), rel=0.01), name
        assert f"{name} has channels that cancel" in caplog.text


def test_an_inverted_passage_is_recovered_and_a_speaker_on_either_channel_is_kept():
    left, right = make_noise(16), make_noise(16)
    right[int(6.4 * RATE) : int(9.7 * RATE)] *= -1
    left[: 2 * RATE] = right[-2 * RATE :] = 0
    Path("a.wav").write_bytes(encode_wav(np.stack([left, right], 1)))
    (actual,) = read_files(["a.wav"])
    assert actual.reshape(-1, RATE // 10).std(1).min() > 0.4 * make_noise(1).std()


def test_ordinary_channels_give_the_samples_of_a_plain_ffmpeg_downmix():
    first, second = make_noise(3), make_noise(3, seed=1)
    layouts = {
        "mono.wav": [first],
        "same.flac": [first, first],
        "independent.wav": [first, second],
        "dead.wav": [first, 0 * first],
        "crosstalk.mp3": [first, second - 0.4 * first],
    }
    for name, channels in layouts.items():
        soundfile.write(name, np.stack(channels, 1), 44100)
    filters = "aresample=async=1:first_pts=0,aformat=sample_fmts=flt|fltp,pan=mono|c0<c0+c1"
    inputs = " ".join(f"-i {name}" for name in layouts)
    outputs = (f"-map {index} -af {filters} -ar {RATE} -f f32le {index}.raw" for index in range(len(layouts)))
    run_ffmpeg(f"{inputs} {' '.join(outputs)}")
    for index, actual in enumerate(read_files(layouts)):
        np.testing.assert_array_equal(actual, np.fromfile(f"{index}.raw", "<f4"))


@given(
    st.sampled_from([b"RIFF", b"ID3", b"OggS\0", b"fLaC", b"NIST", b"\xff\xfb\x90", b"\0\0\0\x08ftyp"]),
    st.binary(max_size=80),
)
def test_a_corrupt_header_raises_no_exception(tmp_path_factory, signature, content):
    path = tmp_path_factory.getbasetemp() / "corrupt-header"
    size = path.write_bytes(signature + content)
    assert read_header(FileRange(path, 0, size)).channel_count >= 0


def test_a_requested_channel_is_used_even_if_silent_and_a_missing_one_is_an_error():
    signal = make_noise(0.5)
    Path("a.wav").write_bytes(encode_wav(np.stack([signal, 0 * signal, -signal], 1)))
    silent, inverted, missing = read_segments(
        [AudioSegment("a", Path("a.wav"), channel=channel) for channel in (1, 2, 100)]
    )
    assert not silent.any()
    np.testing.assert_allclose(inverted, -signal, atol=1e-4)
    assert "a.wav has no signal on channel 100, counted from 0: its channel count is 3" in missing.message


def test_the_default_track_is_decoded_with_its_start_offset(caplog):
    write_tree(Path(), {f"{hertz}.wav": encode_wav(make_tone(1, hertz)) for hertz in (0, 300, 500)})
    second_is_default = "-disposition:a:0 0 -disposition:a:1 default"
    run_ffmpeg(
        "-i 0.wav -i 300.wav -itsoffset 2 -i 500.wav -f lavfi -i color=s=16x16:d=3:r=1 "
        f"-map 3 -map 1 -map 2 {second_is_default} -c:a flac -c:v mpeg4 second.mkv "
        f"-map 1 -map 2 {second_is_default} second.mp4 "
        "-map 1 -map 2 -disposition:a default -c:a flac both.mkv "
        "-map 0 -map 2 -disposition:a:0 default -c:a flac silent.mkv"
    )
    *delayed, both = read_files(["second.mkv", "second.mp4", "silent.mkv", "both.mkv"])
    for samples in delayed:
        assert find_peak_hertz(samples[-RATE:]) == 500
        assert np.flatnonzero(abs(samples) > 0.1)[0] / RATE == pytest.approx(2, abs=0.01)
    assert find_peak_hertz(both) == 300
    assert "second.mkv has 2 audio tracks, of which only track 2 is used" in caplog.text


def test_a_truncated_file_is_named_and_a_complete_one_is_not(caplog):
    Path("source.wav").write_bytes(encode_wav(make_noise(4)))
    flags = {"no-header.mp3": "-write_xing 0", "rf64.wav": "-rf64 always", "a.m4a": "-movflags +faststart"}
    flags |= {
        f"a.{suffix}": "" for suffix in ("mp3", "opus", "ogg", "flac", "wav", "w64", "aiff", "au", "caf")
    }
    run_ffmpeg("-i source.wav " + " ".join(f"{value} {name}" for name, value in flags.items()))
    assert all(len(samples) >= 4 * RATE for samples in read_files(flags))
    for name in ("a.m4a", "a.mp3", "a.opus", "a.ogg", "a.flac", "a.wav"):
        assert read_header(FileRange(Path(name), 0, Path(name).stat().st_size)).channel_count == 1
    assert not caplog.text

    contents = {f"cut-{name}": Path(name).read_bytes() for name in flags}
    write_tree(Path(), {name: content[: len(content) * 7 // 20 * 2] for name, content in contents.items()})
    # FFmpeg reports an error for these two, and a batch with an error is bisected.
    for names in (contents.keys() - {"cut-a.flac", "cut-a.m4a"}, ["cut-a.flac"], ["cut-a.m4a"]):
        for name, error in zip(names, read_files(names), strict=True):
            assert name in error.message
            assert "is truncated" in error.message or name == "cut-a.m4a"

    caplog.clear()
    (samples,) = read_files(["cut-a.wav"], recordings.DEFAULT_POLICY)
    assert len(samples) / RATE == pytest.approx(2.8, abs=0.01)
    assert "cut-a.wav is shorter than its header states, so it is truncated" in caplog.text
    inside, across = read_segments([AudioSegment("a", Path("cut-a.wav"), 1, end) for end in (2.5, 3)])
    assert len(inside) == 1.5 * RATE and "is truncated" in across.message


def test_an_ogg_file_without_its_last_page_is_truncated_if_its_muxer_marks_that_page(caplog):
    Path("source.wav").write_bytes(encode_wav(make_noise(3)))
    run_ffmpeg("-i source.wav a.opus a.ogg -fflags +bitexact unknown-muxer.opus")
    names = ["a.opus", "a.ogg", "unknown-muxer.opus"]
    for path in map(Path, names):
        path.write_bytes(path.read_bytes().rpartition(b"OggS\0")[0])
    *errors, samples = read_files(names)
    assert all("is truncated" in error.message for error in errors)
    assert len(samples) >= RATE and len(caplog.records) == 1
    assert "unknown-muxer.opus has no end-of-stream mark" in caplog.text


def test_a_streamed_file_with_a_placeholder_length_is_not_truncated(caplog):
    files = {}
    for size in (0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF):
        content = bytearray(encode_wav(make_tone(1.01)))
        content[4:8] = content[40:44] = size.to_bytes(4, "little")
        files[f"{size}.wav"] = bytes(content)
    write_tree(Path(), files)
    formats = ("flac", "mp3", "au", "caf")
    run_ffmpeg("-i 0.wav " + " ".join(f"-seekable 0 streamed.{suffix}" for suffix in formats))
    results = read_files([*files, *(f"streamed.{suffix}" for suffix in formats)])
    assert all(len(samples) >= 16160 for samples in results) and not caplog.text


@given(st.lists(st.booleans(), min_size=6, max_size=12), st.integers(0, 416))
def test_an_mp3_ends_within_a_frame_unless_its_last_frame_is_whole(paddings, cut_size):
    # A frame of MPEG-1 layer 3 has 417 bytes at 128 kb/s and 44.1 kHz, and one more with the padding bit.
    frames = b"".join(
        bytes([0xFF, 0xFB, 0x90 | 2 * padding, 0]) + bytes(413 + padding) for padding in paddings
    )
    assert ends_within_frame(frames[100 : len(frames) - cut_size]) == bool(cut_size)
    assert not ends_within_frame(frames + b"TAG" + bytes(125))


@pytest.mark.parametrize(
    "second_flags", [pytest.param("-ar 44100", marks=pytest.mark.slow), "-ar 22050 -ac 2"]
)
def test_concatenated_mp3_files_are_trained_on_at_the_times_that_inference_uses(second_flags):
    write_tree(Path(), {f"{index}.wav": encode_wav(make_tone(1, 300 + 100 * index)) for index in range(3)})
    run_ffmpeg(
        "-i 0.wav -i 1.wav -i 2.wav -map 0 -ar 44100 -write_id3v1 1 -metadata title=a 0.mp3 "
        f"-map 1 {second_flags} 1.mp3 -map 2 -ar 44100 2.mp3"
    )
    Path("book.mp3").write_bytes(b"".join(Path(f"{index}.mp3").read_bytes() for index in range(3)))
    (recording,) = read_files(["book.mp3"], recordings.DEFAULT_POLICY)
    assert len(recording) / RATE == pytest.approx(3.1, abs=0.1)
    segments = [AudioSegment("a", Path("book.mp3"), index, index + 1) for index in range(3)]
    for index, samples in enumerate(read_segments(segments)):
        np.testing.assert_array_equal(samples, recording[index * RATE : (index + 1) * RATE])
        assert find_peak_hertz(samples) == 300 + 100 * index


@pytest.mark.parametrize(
    ("suffix", "corrupt_fraction", "expected"),
    [
        ("flac", 0.01, [True, False, True]),
        pytest.param("mp3", 0.01, [True, False, True], marks=pytest.mark.slow),
        ("mp3", 0.1, [True, False, False]),
    ],
)
def test_only_the_segments_that_corruption_damages_or_shifts_are_rejected(suffix, corrupt_fraction, expected):
    file = io.BytesIO()
    soundfile.write(file, make_noise(12), RATE, format=suffix)
    content = bytearray(file.getvalue())
    start, size = len(content) // 2, round(corrupt_fraction * len(content))
    content[start : start + size] = bytes(size)
    path = Path(f"a.{suffix}")
    path.write_bytes(content)
    results = read_segments([AudioSegment("a", path, *times) for times in ((0, 3), (4, 8), (8.5, 10))])
    assert [not isinstance(result, AudioError) for result in results] == expected


def write_silent_corpus():
    dither = np.random.default_rng(0).integers(-1, 2, RATE).astype(np.int16)
    waveforms = {"zeros": np.zeros(RATE), "dither": dither, "offset": np.full(RATE, 0.1)}
    waveforms |= {f"quiet{index}": make_tone(1, 300 + index) / 1000 for index in range(5)}
    write_tree(Path(), {f"{name}.wav": encode_wav(samples) for name, samples in waveforms.items()})
    rows = [f"{name},{name}.wav,a word" for name in waveforms] + ["empty,zeros.wav,", "tag,zeros.wav,[noise]"]
    Path("a.csv").write_text("\n".join(["id,audio,text", *rows]))
    return plan_custom_experiment(dict.fromkeys(("train", "valid", "test"), "a.csv"))


@pytest.mark.parametrize(("split", "action"), [("train", "left out"), ("test", "scored as deleted")])
def test_a_silent_utterance_with_words_is_rejected_by_name(split, action):
    manifest, rejected = prepare_split(write_silent_corpus(), split)
    silent = rejected[rejected["reason"].str.contains("is silent")]
    assert list(silent["id"]) == ["dither", "offset", "zeros"] and set(silent["action"]) == {action}
    assert silent["reason"].iloc[0] == "dither.wav is silent, but has a transcript"
    expected_ids = {f"quiet{index}" for index in range(5)} | (
        {"tag", "empty"} if split == "test" else {"tag"}
    )
    assert set(manifest["id"][manifest["samples"] > 0]) == expected_ids


def test_audio_of_an_earlier_decoding_version_is_not_reused(monkeypatch):
    signal = make_noise(0.5)
    Path("a.wav").write_bytes(encode_wav(np.stack([signal, -0.8 * signal], 1)))
    Path("a.csv").write_text("id,audio,text\na,a.wav,word")
    with monkeypatch.context() as patch:
        patch.setattr(CustomSource, "decoding_version", 1)
        patch.setattr("voxmake.audio.inspection.may_cancel", lambda windows: False)
        earlier, _ = prepare_split(plan_custom_experiment({"test": "a.csv"}))
    current, _ = prepare_split(plan_custom_experiment({"test": "a.csv"}))
    assert current["sample_digest"].item() != earlier["sample_digest"].item()


def test_separate_files_of_a_microphone_array_do_not_cancel():
    signal = make_noise(0.5)
    write_tree(Path(), {"a.wav": encode_wav(signal), "b.wav": encode_wav(-0.9 * signal)})
    other_channels = (ChannelSource(Path("b.wav"), None, ""),)
    (actual,) = read_segments([AudioSegment("a", Path("a.wav"), other_channels=other_channels)])
    np.testing.assert_allclose(actual, signal, atol=1e-4)
