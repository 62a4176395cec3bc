"""`voxmake transcribe` and `Recognizer.transcribe`: inputs, long recordings and output formats."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
import voxmake
from hypothesis import given
from hypothesis import strategies as st
from support.an4 import ESPNET_MODEL_NAMES, compute_wer, get_espnet_model_path, read_an4_test_set
from support.bundles import get_tone_words, make_background_noise, save_tone_bundle
from support.models import SAMPLE_RATE, make_noise, make_tone_dataset
from torchaudio.functional import resample
from voxmake.audio.recordings import open_segments
from voxmake.corpora.formats.inputs import find_segments
from voxmake.evaluation.scoring.errors import align_sequences
from voxmake.inference.transcript import Alternative, join_nbest_lists
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("melodies")

UTTERANCES = make_tone_dataset(60, seed=5)
WAVEFORMS = UTTERANCES.read_waveforms(range(60))
TEXTS = [" ".join(get_tone_words(labels)) for labels in UTTERANCES.labels]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return save_tone_bundle(tmp_path_factory.mktemp("tones") / "model")


def concatenate_with_pauses(waveforms):
    """One recording, and the start time of each tone in it."""
    parts = [
        np.concatenate([waveform, make_noise(0.5, seed=index)[0] / 10])
        for index, waveform in enumerate(waveforms)
    ]
    start_samples = np.cumsum([0, *map(len, parts)])
    tone_times = [
        start_sample / SAMPLE_RATE + 0.2 * tone_index
        for start_sample, waveform in zip(start_samples, waveforms, strict=False)
        for tone_index in range(len(waveform) * 5 // SAMPLE_RATE)
    ]
    return np.concatenate(parts), tone_times


def test_any_format_sample_rate_and_channel_count_gives_the_same_words(tmp_path, model_path, voxmake_command):
    source_path, directory = tmp_path / "source.wav", tmp_path / "in" / "nested"
    # WMA loses its first frame, which must not hold a tone.
    waveform = np.concatenate([make_background_noise(0.3), WAVEFORMS[0], make_background_noise(0.2)])
    soundfile.write(source_path, waveform, SAMPLE_RATE)
    directory.mkdir(parents=True)
    ffmpeg_flags = {
        "a b.M4A": "-ar 44100 -ac 2",
        "ü.mp3": "-ar 48000",
        "c.wma": "-b:a 96k",
        "d.mkv": "-ac 6",
        "e.au": "-ar 22050",
    }
    for name, flags in ffmpeg_flags.items():
        subprocess.run(
            ["ffmpeg", "-v", "error", "-i", source_path, *flags.split(), directory / name], check=True
        )
    (directory / "notes.txt").write_text("no audio")
    lines = voxmake_command("transcribe", model_path, tmp_path / "in", source_path).splitlines()
    assert lines == [f"{name}\t{TEXTS[0]}" for name in ("a b", "c", "d", "e", "ü", "source")]


def test_an_unreadable_file_is_reported_and_the_others_are_transcribed(tmp_path, model_path, voxmake_command):
    names = ["first.wav", "text.wav", "missing.wav", "nan.wav", "list.m3u8", "last.wav"]
    for name, samples in {"first": WAVEFORMS[0], "last": WAVEFORMS[1], "nan": WAVEFORMS[0] * np.nan}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, SAMPLE_RATE, "FLOAT")
    (tmp_path / "text.wav").write_text("no audio")
    (tmp_path / "list.m3u8").write_text("ffconcat version 1.0\nfile first.wav\n")
    stdout, stderr = voxmake_command(
        "transcribe", model_path, *(tmp_path / name for name in names), fails=True
    )
    assert stdout.splitlines() == [f"first\t{TEXTS[0]}", f"last\t{TEXTS[1]}"]
    assert all(name in stderr for name in names[1:-1])
    assert "4 of 6 recordings" in stderr


@pytest.mark.parametrize("channel_count", [6, 12])
def test_all_channels_are_averaged(tmp_path, channel_count):
    samples = np.zeros((len(WAVEFORMS[0]), channel_count))
    samples[:, 3] = WAVEFORMS[0]
    soundfile.write(tmp_path / "a.wav", samples, SAMPLE_RATE)
    (actual,) = (audio[:] for _, audio in open_segments(find_segments([tmp_path / "a.wav"]), SAMPLE_RATE))
    np.testing.assert_allclose(actual, WAVEFORMS[0] / channel_count, atol=1e-4)


def test_times_include_the_start_offset_of_an_audio_stream(workdir, model_path):
    soundfile.write("a.wav", WAVEFORMS[0], SAMPLE_RATE)
    flags = "-f lavfi -i color=s=16x16:d=7 -itsoffset 5 -i a.wav -c:a flac delayed.mkv"
    subprocess.run(["ffmpeg", "-v", "error", *flags.split()], check=True)
    transcript = voxmake.load(model_path, "cpu").transcribe("delayed.mkv")
    assert transcript.duration == pytest.approx(5 + len(WAVEFORMS[0]) / SAMPLE_RATE, abs=0.01)


def test_a_file_with_a_corrupt_frame_is_transcribed_with_a_warning(workdir, model_path, voxmake_command):
    soundfile.write("a.wav", WAVEFORMS[0], SAMPLE_RATE)
    subprocess.run(["ffmpeg", "-v", "error", "-i", "a.wav", "a.mp3"], check=True)
    (workdir / "twice.mp3").write_bytes(2 * (workdir / "a.mp3").read_bytes())
    assert voxmake_command("transcribe", model_path, "twice.mp3") == f"twice\t{TEXTS[0]} {TEXTS[0]}\n"
    assert "twice.mp3 is partly corrupt" in voxmake_command.errors


def test_segments_with_duplicate_ids_are_rejected(workdir):
    (workdir / "a.csv").write_text("id,audio,start,end\nx,a.wav,0,1\nx,a.wav,1,2\n")
    with pytest.raises(UserError, match="Give each a unique id"):
        find_segments(["a.csv"])


def test_arrays_of_any_common_dtype_and_shape_give_the_same_words(model_path):
    recognizer, waveform = voxmake.load(model_path, "cpu"), WAVEFORMS[0]
    stereo = np.stack([waveform, waveform])
    arrays = [
        waveform.astype(np.float64),
        torch.tensor(waveform),
        (waveform * 32767).astype(np.int16),
        stereo,
        stereo.T,
    ]
    assert [transcript.text for transcript in recognizer.transcribe(arrays)] == [TEXTS[0]] * 5
    assert (
        recognizer.transcribe(resample(torch.tensor(waveform), SAMPLE_RATE, 44100), rate=44100).text
        == TEXTS[0]
    )
    for invalid_array, message in (
        (waveform * 32767, "Scale the samples"),
        (np.zeros((80, 900)), "as a list"),
        (waveform[:0], "no samples"),
    ):
        with pytest.raises(UserError, match=message):
            recognizer.transcribe(invalid_array)


@pytest.mark.parametrize("search", ["greedy", "prefix", "joint"])
def test_a_long_recording_has_each_word_once_at_its_time(model_path, search):
    recording, tone_times = concatenate_with_pauses(WAVEFORMS)
    transcript = voxmake.load(model_path, "cpu").transcribe(recording, search=search, batch_s=3)
    steps = align_sequences(" ".join(TEXTS).split(), transcript.text.split()).steps
    assert transcript.duration > 60
    assert steps.count("C") >= 0.9 * len(steps)
    assert [word.text for word in transcript.words] == transcript.text.split()
    times = [time for word in transcript.words for time in (word.start, word.end)]
    assert times == sorted(times)
    time_errors = [min(abs(word.start - 0.1 - time) for time in tone_times) for word in transcript.words]
    assert np.mean(np.array(time_errors) < 0.13) > 0.95


def test_an_hour_of_silence_gives_an_empty_transcript(model_path):
    assert voxmake.load(model_path, "cpu").transcribe(np.zeros(3600 * SAMPLE_RATE, np.float32)).text == ""


@pytest.mark.parametrize("model_name", ESPNET_MODEL_NAMES)
def test_concatenated_an4_has_about_the_wer_of_its_utterances(model_name):
    waveforms, texts = read_an4_test_set()
    recognizer = voxmake.load(get_espnet_model_path(model_name), "cpu")
    separate = recognizer.transcribe(list(waveforms.values()), search="greedy")
    concatenated = recognizer.transcribe(np.concatenate(list(waveforms.values())), search="greedy")
    separate_wer = compute_wer(texts, dict(zip(texts, map(str, separate), strict=True)))
    # These models have memorised AN4's sentence patterns, so each misplaced cut costs them words.
    assert compute_wer({"": " ".join(texts.values())}, {"": concatenated.text}) <= separate_wer + 4

    steps = align_sequences(" ".join(texts.values()).split(), concatenated.text.split()).steps.replace(
        "D", ""
    )
    is_correct = [step == "C" for step in steps]
    mean_confidence = pd.Series([word.confidence for word in concatenated.words]).groupby(is_correct).mean()
    assert 0 < mean_confidence[False] < mean_confidence[True] - 0.1 < 0.9


def read_subtitle_cues(path):
    """The fields of each cue, as FFmpeg converts them to ASS."""
    converted = subprocess.check_output(["ffmpeg", "-v", "error", "-i", path, "-f", "ass", "-"], text=True)
    return [line.split(",", 9) for line in converted.splitlines() if line.startswith("Dialogue")]


def test_every_output_format_holds_the_same_words(tmp_path, model_path, voxmake_command):
    audio_path, output_directory = tmp_path / "a talk.wav", tmp_path / "out"
    soundfile.write(audio_path, concatenate_with_pauses(WAVEFORMS[:6])[0], SAMPLE_RATE)
    command = "transcribe", model_path, audio_path
    transcript = json.loads(voxmake_command(*command, "--format", "json", "--nbest", "3"))
    words = [word["text"] for word in transcript["words"]]
    assert "<fa&>" in words
    assert transcript["text"] == transcript["alternatives"][0]["text"] == " ".join(words)
    nbest_rows = [line.split("\t") for line in voxmake_command(*command, "--nbest", "3").splitlines()]
    assert [row[:3] for row in nbest_rows] == [
        ["a talk", alternative["text"], str(rank)]
        for rank, alternative in enumerate(transcript["alternatives"], start=1)
    ]
    assert len({row[1] for row in nbest_rows}) == 3
    ctm_rows = [line.split() for line in voxmake_command(*command, "--format", "ctm").splitlines()]
    assert [(row[0], float(row[2]), row[4]) for row in ctm_rows] == [
        ("a_talk", word["start"], word["text"]) for word in transcript["words"]
    ]
    for output_format in ("srt", "vtt"):
        voxmake_command(*command, "--format", output_format, "--out", output_directory)
        cues = read_subtitle_cues(output_directory / f"a talk.{output_format}")
        assert " ".join(cue[9] for cue in cues).replace("‹", "<").replace("›", ">") == transcript["text"]
        assert float(cues[0][1].split(":")[2]) == pytest.approx(transcript["words"][0]["start"], abs=0.01)
    assert "exists" in voxmake_command(*command, "--format", "srt", "--out", output_directory, fails=True)[1]


@given(st.lists(st.lists(st.integers(-99, 0), min_size=1, max_size=3), max_size=4))
def test_the_nbest_list_of_a_long_recording_has_the_best_sums_of_chunk_scores(score_lists):
    nbest_lists = [
        [Alternative(str(rank), score) for rank, score in enumerate(scores)] for scores in score_lists
    ]
    sums = [0]
    for scores in score_lists:
        sums = [total + score for total in sums for score in scores]
    actual = [alternative.score for alternative in join_nbest_lists(nbest_lists, 4, " ".join)]
    assert actual == sorted(sums, reverse=True)[:4]


@pytest.mark.parametrize(
    ("file_name", "template"),
    [
        ("a.csv", "id,audio,start,end\nx,long.wav,0,{0}\n007,long.wav,{1},{2}\n"),
        (
            "b.CSV",
            "\ufeffMy recordings\r\n\r\nID;Path;Text;Start;End\r\n"
            'x;long.wav;"a\r\nb";0;{0}\r\n;;;;\r\n007;long.wav;;{1};{2}',
        ),
        ("c.tsv", 'id\ttext\taudio\tstart\tend\nx\t"open\tlong.wav\t0\t{0}\n007\t\tlong.wav\t{1}\t-1\n'),
        (
            "d.jsonl",
            '{{"id": "x", "audio": "long.wav", "end": {0}}}\n'
            '{{"id": "007", "audio": "long.wav", "start": {1}}}\n',
        ),
        ("segments", "x rec 0 {0}\n007 rec {1} {2}\n"),
    ],
)
def test_the_segments_that_a_split_lists_are_transcribed(
    workdir, model_path, voxmake_command, file_name, template
):
    soundfile.write(
        "long.wav", np.concatenate([WAVEFORMS[0], np.zeros(SAMPLE_RATE), WAVEFORMS[1]]), SAMPLE_RATE
    )
    first_s, second_s = (len(waveform) / SAMPLE_RATE for waveform in WAVEFORMS[:2])
    (workdir / file_name).write_bytes(template.format(first_s, first_s + 1, first_s + 1 + second_s).encode())
    (workdir / "wav.scp").write_text("rec long.wav\n")
    stdout = voxmake_command("transcribe", model_path, "." if file_name == "segments" else file_name)
    assert stdout == f"x\t{TEXTS[0]}\n007\t{TEXTS[1]}\n"


def test_a_command_in_wav_scp_is_rejected(workdir):
    (workdir / "wav.scp").write_text("a touch marker |\n")
    with pytest.raises(UserError, match=r"wav\.scp:1: the audio is a command"):
        find_segments([workdir])


def test_files_with_the_same_name_get_different_ids(workdir):
    segments = find_segments(["a/x.wav", "b/x.wav", "b/y\tz.wav"])
    assert [segment.id for segment in segments] == ["a/x.wav", "b/x.wav", "y_z"]


def test_half_precision_gives_the_same_words(tmp_path, model_path, voxmake_command):
    soundfile.write(tmp_path / "a.wav", WAVEFORMS[0], SAMPLE_RATE)
    assert (
        voxmake_command("transcribe", model_path, tmp_path / "a.wav", "--precision", "bf16")
        == f"a\t{TEXTS[0]}\n"
    )


def test_invalid_command_arguments_are_rejected(tmp_path, model_path, voxmake_command):
    audio_path = tmp_path / "a.wav"
    soundfile.write(audio_path, WAVEFORMS[0], SAMPLE_RATE)
    for flags, message in {
        ("--device", "cuda:9"): "no device cuda:9",
        ("--search", "greedy", "--nbest", "2"): "needs prefix or joint",
        (audio_path, "--format", "srt"): "Add --out",
    }.items():
        assert message in voxmake_command("transcribe", model_path, audio_path, *flags, fails=True)[1]
    assert "does not exist" in voxmake_command("transcribe", tmp_path / "missing", audio_path, fails=True)[1]
