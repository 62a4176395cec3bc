"""`voxmake align`, `Recognizer.align` and `CTCSegmentation` on real speech."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import voxmake
from support.an4 import EXPERIMENT_DIRECTORY, get_espnet_model_path, read_an4_test_set
from support.bundles import save_random_bundle
from support.models import SAMPLE_RATE, make_noise
from voxmake.corpora.formats.splits import read_split
from voxmake.espnet.segmentation import NO_SCORE, CTCSegmentation
from voxmake.inference.alignment import lines
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("align")


def concatenate_an4(count=None):
    """The first `count` test utterances as one waveform, and each one's text and time range, by id."""
    waveforms, texts = read_an4_test_set()
    ids = list(waveforms)[:count]
    ends = np.cumsum([len(waveforms[utterance_id]) for utterance_id in ids]) / SAMPLE_RATE
    time_ranges = dict(zip(ids, zip([0, *ends], ends, strict=False), strict=True))
    waveform = np.concatenate([waveforms[utterance_id] for utterance_id in ids])
    return waveform, {utterance_id: texts[utterance_id] for utterance_id in ids}, time_ranges


def make_keyed_lines():
    _, texts, _ = concatenate_an4(4)
    return [f"{utterance_id} {text}" for utterance_id, text in texts.items()]


def is_within(start, end, time_range):
    return time_range[0] - 0.3 <= float(start) < float(end) <= time_range[1] + 0.3


@pytest.fixture(scope="module")
def recognizer():
    return voxmake.load(get_espnet_model_path("conformer"), device="cpu")


@pytest.fixture
def run_align(workdir, voxmake_command, recognizer, monkeypatch):
    """Runs the command on the first four utterances."""
    monkeypatch.setattr(voxmake, "load", lambda *_, **__: recognizer)
    soundfile.write("my book.wav", concatenate_an4(4)[0], SAMPLE_RATE)

    def run_command(text_lines, *flags, fails=False):
        Path("text").write_text("".join(f"{line}\n" for line in text_lines), encoding="utf-8")
        return voxmake_command("align", "model", "my book.wav", "text", *flags, fails=fails)

    return run_command


def test_concatenated_utterances_align_within_their_time_ranges(recognizer):
    waveform, texts, time_ranges = concatenate_an4()
    alignment = recognizer.align(waveform, texts)
    correct_count = sum(
        is_within(segment.start, segment.end, time_ranges[segment.id]) for segment in alignment
    )
    assert correct_count >= 0.97 * len(texts)
    boundaries = [time for segment in alignment for word in segment.words for time in (word.start, word.end)]
    assert boundaries == sorted(boundaries)


def test_the_command_prints_each_line_and_reports_those_that_fail(run_align):
    _, texts, time_ranges = concatenate_an4(4)
    first, *others = make_keyed_lines()
    stdout, stderr = run_align(
        [first, "digits 1984", "unspoken " + "JANUARY SEVENTEENTH " * 4, *others], fails=True
    )
    rows = [line.split("\t") for line in stdout.splitlines()]
    assert [(row[0], row[4]) for row in rows] == list(texts.items())
    assert all(
        is_within(start, end, time_ranges[line_id]) and float(score) <= 0
        for line_id, start, end, score, _ in rows
    )
    assert "text:2: digits has nothing that the model's tokenizer can encode" in stderr
    assert "text:3: unspoken was not found" in stderr
    assert "2 of 6 lines" in stderr


def test_the_output_formats_agree(run_align):
    text_lines = make_keyed_lines()
    text_lines[0] += ' "—"'
    text_lines[1] = text_lines[1].replace(" ", ' "', 1)
    alignment = json.loads(run_align(text_lines, "--format", "json"))
    segments = alignment["segments"]
    words = [word for segment in segments for word in segment["words"]]
    assert run_align(text_lines, "--format", "segments", "--margin", 0).splitlines() == [
        f"{segment['id']} my_book {segment['start']:.3f} {segment['end']:.3f}" for segment in segments
    ]
    word_rows = [line.split("\t") for line in run_align(text_lines, "--format", "words").splitlines()]
    assert [(float(row[1]), row[4]) for row in word_rows] == [(word["start"], word["text"]) for word in words]
    tiers = run_align(text_lines, "--format", "TextGrid").split('class = "IntervalTier"')[1:]
    for tier, items in zip(tiers, (segments, words), strict=True):
        intervals = re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "((?:[^"]|"")*)"\n', tier)
        starts, ends, texts = zip(*intervals, strict=True)
        assert f"size = {len(intervals)}\n" in tier
        assert [*map(float, starts), alignment["duration"]] == [0, *map(float, ends)]
        assert [text.replace('""', '"') for text in texts if text] == [
            item["text"] for item in items if item["end"] > item["start"]
        ]


@pytest.mark.parametrize(("file_name", "delimiter"), [("book.csv", ","), ("book.tsv", "\t")])
def test_a_table_is_a_valid_split_with_no_spreadsheet_formula(run_align, file_name, delimiter):
    _, texts, time_ranges = concatenate_an4(4)
    templates = ['"{}', "={}", '-- {}, "', "{};"]
    text_lines = [
        template.format(text.capitalize()) for template, text in zip(templates, texts.values(), strict=True)
    ]
    table_path = Path("corpus", file_name)
    run_align(text_lines, "--plain", "--format", "table", "--out", table_path)
    segments = read_split(table_path)
    assert [segment.id for segment in segments] == [f"my_book-000{number}" for number in range(1, 5)]
    assert {segment.path for segment in segments} == {Path("corpus/../my book.wav")}
    assert all(
        is_within(segment.start, segment.end, time_range)
        for segment, time_range in zip(segments, time_ranges.values(), strict=True)
    )
    cells = [row["text"] for row in csv.DictReader(table_path.read_text().splitlines(), delimiter=delimiter)]
    assert [cell.strip() for cell in cells] == text_lines
    assert not any(cell.startswith(("=", "-")) for cell in cells)
    assert "exists" in run_align(text_lines, "--plain", "--out", table_path, fails=True)[1]


def test_min_score_omits_a_line_with_wrong_words(run_align):
    # The model recognizes these two utterances without an error.
    text_lines = make_keyed_lines()[1::2]
    text_lines[0] += " TWO"
    wrong_score, correct_score = (float(line.split("\t")[3]) for line in run_align(text_lines).splitlines())
    assert wrong_score < correct_score - 0.5
    output_lines = run_align(text_lines, "--min-score", wrong_score + 0.01).splitlines()
    assert [line.split()[0] for line in output_lines] == [text_lines[1].split()[0]]


@pytest.mark.parametrize(
    ("text_lines", "message"),
    [
        ([], "text has no words"),
        (["a", "b"], "or add --plain"),
        (["The end", "The start"], "text:2: the id The is also at text:1"),
        (["a 你好"], "can encode nothing in the text, from text:1"),
        (["a " + "ONE " * 300], "over 1,000 characters"),
    ],
)
def test_an_invalid_text_is_rejected(run_align, monkeypatch, text_lines, message):
    monkeypatch.setattr(lines, "MAX_CHARACTERS", 1000)
    stdout, stderr = run_align(text_lines, fails=True)
    assert not stdout
    assert message in stderr


def test_align_accepts_paths_arrays_mappings_and_lists(recognizer, tmp_path):
    waveform, texts, _ = concatenate_an4(4)
    soundfile.write(tmp_path / "a.wav", waveform, SAMPLE_RATE)
    (tmp_path / "text").write_text("\r\n".join(make_keyed_lines()), encoding="utf-8-sig")
    expected = recognizer.align(waveform, texts)
    assert recognizer.align(tmp_path / "a.wav", tmp_path / "text").segments == expected.segments
    resampled = recognizer.align(np.repeat(waveform, 2), [*texts.values()], rate=2 * SAMPLE_RATE)
    assert [segment.id for segment in resampled] == [f"audio-000{number}" for number in range(1, 5)]
    assert [segment.start for segment in resampled] == pytest.approx(
        [segment.start for segment in expected], abs=0.3
    )


@pytest.mark.parametrize(
    ("audio", "text", "options", "message"),
    [
        (make_noise(1)[0], "a whole text " * 100, {}, "give the lines as a list"),
        (make_noise(1)[0], {"a": None}, {}, "Give each line as a string"),
        (make_noise(1, 1), ["a"], {}, "one recording"),
        ("missing.wav", ["a"], {}, "does not exist"),
        (make_noise(1)[0], ["a"], {"rate": 0}, "sample rate"),
        (make_noise(1)[0], ["a"], {"lang": "eng"}, "not a multitask"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, audio, text, options, message):
    with pytest.raises(UserError, match=message):
        voxmake.load(save_random_bundle(tmp_path / "model")).align(audio, text, **options)


@pytest.mark.parametrize("duration_s", [0.01, 40])
def test_every_line_fails_for_audio_with_no_frames(recognizer, duration_s):
    alignment = recognizer.align(np.zeros(round(duration_s * SAMPLE_RATE)), ["ONE", "TWO"])
    assert not alignment
    assert ["only 0 encoder frames" in failure.reason for failure in alignment.failures] == [True, True]


def test_ctc_segmentation_has_espnets_arguments_and_result():
    waveform, texts, time_ranges = concatenate_an4(4)
    model_path = get_espnet_model_path("conformer")
    directory = model_path / EXPERIMENT_DIRECTORY
    aligner = CTCSegmentation(
        directory / "config.yaml", directory / "valid.acc.ave_5best.pth", gratis_blank=True
    )
    result = aligner(waveform, "\n".join([*make_keyed_lines(), "", "only-an-id", "digits 1984"]), name="book")
    *aligned, failed = result.segments
    assert all(
        is_within(start, end, time_range)
        for (start, end, _), time_range in zip(aligned, time_ranges.values(), strict=True)
    )
    assert failed == (aligned[-1][1], aligned[-1][1], NO_SCORE)
    first_id, (start, end, score) = next(iter(texts)), aligned[0]
    assert (
        str(result).splitlines()[0] == f"{first_id} book {start:.2f} {end:.2f} {score:.4f} {texts[first_id]}"
    )
    assert result.timings[result.utt_begin_indices[:4]].tolist() == [segment[0] for segment in aligned]
    assert len(result.char_probs) == len(result.state_list)
    characters = "".join(result.state_list).replace("ε", "").replace("▁", "")
    assert characters == "".join(texts.values()).replace(" ", "")

    unkeyed_aligner = CTCSegmentation.from_pretrained(model_path, kaldi_style_text=False)
    assert str(unkeyed_aligner(waveform, [*texts.values()])).startswith(
        f"utt_0000 utt {start:.2f} {end:.2f} "
    )
    with pytest.raises(UserError, match="does not implement set_blank=3"):
        unkeyed_aligner.set_config(set_blank=3)
