"""From a built-in corpus to manifests, labels and statistics."""

import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from support import get_data_path
from support.corpus import (
    encode_wav,
    make_kathbath_archives,
    make_kathbath_files,
    make_m4a,
    make_split_files,
    make_tar,
    make_tone,
    make_valid_utterances,
    write_tree,
)
from support.stages import build_stage, plan_experiment, read_tsv_rows
from voxmake.config.data import SynthesisSettings
from voxmake.corpora.synthetic.archives import sample_utterances
from voxmake.utils.errors import UserError

TRAIN_DIRECTORY = "kb_data_clean_m4a/hindi/train"
TRAIN_TRANSCRIPTS = f"{TRAIN_DIRECTORY}/transcription_n2w.txt"


def read_manifest(experiment, split):
    return pd.read_parquet(
        build_stage(experiment, experiment.data.plan_split(split).manifest) / "manifest.parquet"
    )


def prepare_manifest(source, split="train"):
    return read_manifest(plan_experiment(source), split)


def write_corpus(directory, train_utterances):
    return write_tree(directory, make_kathbath_files() | make_split_files(TRAIN_DIRECTORY, train_utterances))


def summarize(experiment):
    """Return the rows of data.tsv by split, and the rows of rejected.tsv."""
    directory = build_stage(experiment, experiment.evaluation.summary)
    counts = {row["split"]: row for row in read_tsv_rows(directory / "data.tsv")}
    return counts, read_tsv_rows(directory / "rejected.tsv")


def assert_training_is_finite(experiment):
    epochs = pd.read_table(build_stage(experiment, experiment.model.train) / "epochs.tsv")
    assert np.isfinite(epochs.to_numpy()).all()


def test_a_builtin_corpus_is_sharded_without_importing_pandas(workdir):
    source = write_tree(workdir / "corpus", make_kathbath_archives(make_kathbath_files()))
    code = (
        "import sys; from support.stages import build_stage, plan_experiment;"
        "experiment = plan_experiment(sys.argv[1]);"
        "build_stage(experiment, experiment.data.plan_split('valid').shards[0]);"
        "print('pandas' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code, source], env=environment) == b"False\n"


def test_nested_and_flat_layouts_are_read_and_not_modified(workdir):
    files = {
        "hindi/valid/audio/7/100-7-f.m4a": make_m4a(1.0),
        "hindi/valid/101-7-f.m4a": make_m4a(0.7),
        "hindi/valid/._101-7-f.m4a": b"macOS",
        "hindi/valid/transcription_n2w.txt": "100-7-f.m4a\tघर\n101-7-f.m4a पानी\u00a0है\n".encode(),
    }
    root = write_tree(workdir / "corpus", files)
    modification_times = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    manifest = prepare_manifest(root, "valid")
    assert manifest[["id", "speaker", "text"]].to_numpy().tolist() == [
        ["100-7-f", "7", "घर"],
        ["101-7-f", "7", "पानी है"],
    ]
    assert (manifest["samples"] / 16000).tolist() == pytest.approx([1.0, 0.7], abs=0.03)
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == modification_times


@pytest.mark.parametrize("packaging", ["unpacked", "archives", "one archive"])
def test_clean_and_noisy_sets_are_separate(workdir, packaging):
    files = make_kathbath_files(["hindi", "urdu"])
    files_by_packaging = {
        "unpacked": files,
        "archives": make_kathbath_archives(files),
        "one archive": {"all.tgz": make_tar(files, "w:gz")},
    }
    root = write_tree(workdir / "noisy/corpus", files_by_packaging[packaging])
    source = root / "all.tgz" if packaging == "one archive" else root
    for split, seconds in (("test", 1.0), ("test_noisy", 0.7)):
        durations = prepare_manifest(source, split)["samples"] / 16000
        assert durations.tolist() == pytest.approx([seconds] * 2, abs=0.03)


def test_the_noisy_directory_is_never_read_as_the_clean_one(workdir):
    with pytest.raises(UserError, match="lacks hindi/test"):
        prepare_manifest(write_tree(workdir, make_kathbath_files()) / "kb_data_noisy_m4a", "test")


def test_one_run_reports_every_invalid_utterance(workdir, caplog):
    invalid = {
        "zero.wav": (b"", "घर"),
        "text.wav": (b"not audio", "घर"),
        "missing.wav": (None, "घर"),
        "100-0-f.wav": (None, "again"),
        "untranscribed.wav": (encode_wav(make_tone(1)), ""),
    }
    counts, rejected = summarize(
        plan_experiment(write_corpus(workdir / "corpus", make_valid_utterances(10) | invalid))
    )
    assert [counts["train"][column] for column in ("read", "utterances", "rejected")] == ["15", "10", "5"]
    expected_reasons = {
        "zero": "empty",
        "text": "cannot read",
        "missing": "no audio",
        "100-0-f": "repeats",
        "untranscribed": "empty",
    }
    assert {row["id"] for row in rejected} == set(expected_reasons)
    for row in rejected:
        assert expected_reasons[row["id"]] in row["reason"] and str(workdir) not in row["reason"]
        assert re.search(r"transcription_n2w\.txt:1[1-5]", row["where"] + row["fix"])
        assert f"{row['id']} is left out" in caplog.text


def test_untranscribed_and_duplicate_audio_files_are_reported(workdir):
    extra = {"unknown.wav": (encode_wav(make_tone(1)), None), "100-0-f.wav": (encode_wav(make_tone(2)), None)}
    counts, rejected = summarize(
        plan_experiment(write_corpus(workdir / "corpus", make_valid_utterances(8) | extra))
    )
    assert counts["train"]["utterances"] == "8"
    assert [row["where"].split("/")[-1] for row in rejected] == ["100-0-f.wav", "unknown.wav"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n").rstrip(),
        lambda content: content.replace(b"\n", b"\r"),
        lambda content: content.replace(b"\t", b"  ") + b"\n \t\n",
        lambda content: content.replace(b".m4a", b""),
    ],
    ids=["BOM, CRLF, no final newline", "CR", "spaces and empty rows", "no suffix"],
)
def test_variations_of_a_transcript_file_give_the_same_manifest(workdir, transform):
    files = make_kathbath_files()
    expected = prepare_manifest(write_tree(workdir / "original", files))
    files[TRAIN_TRANSCRIPTS] = transform(files[TRAIN_TRANSCRIPTS])
    pd.testing.assert_frame_equal(prepare_manifest(write_tree(workdir / "transformed", files)), expected)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda content: content.decode().encode("utf-16"), "line 1, is not UTF-8"),
        (lambda content: content.replace(b"\t", b","), "white space between its id and its text"),
        (lambda content: content.replace(b"\n", b"\tchecked\n"), "more than two columns"),
        (lambda content: content.splitlines()[0], "1 usable utterances, 7 invalid"),
    ],
)
def test_an_unusable_transcript_file_stops_the_run(workdir, transform, message):
    files = make_kathbath_files()
    files[TRAIN_TRANSCRIPTS] = transform(files[TRAIN_TRANSCRIPTS])
    with pytest.raises(UserError, match=message):
        prepare_manifest(write_tree(workdir / "corpus", files))


def test_a_title_above_a_test_set_is_reported_and_not_scored(workdir):
    files, name = make_kathbath_files(), "kb_data_clean_m4a/hindi/test/transcription_n2w.txt"
    source = write_tree(workdir / "corpus", files | {name: b"My test set\nfile\ttext\n" + files[name]})
    counts, rejected = summarize(plan_experiment(source))
    assert counts["test"]["utterances"] == "2"
    assert [row["where"] for row in rejected] == [f"{name}:1", f"{name}:2"]


def test_silence_is_trained_on_and_nan_audio_is_rejected(workdir):
    nan_waveform = make_tone(1)
    nan_waveform[800] = np.nan
    valid = make_valid_utterances(8) | {"silence.wav": (encode_wav(np.zeros(48000)), "घर")}
    invalid = {"nan.wav": (encode_wav(nan_waveform, subtype="FLOAT"), "घर")}
    with_nan = plan_experiment(write_corpus(workdir / "corpus", valid | invalid))
    without_nan = plan_experiment(write_corpus(workdir / "without", valid))

    counts, rejected = summarize(with_nan)
    actual, expected = (
        load_file(build_stage(experiment, experiment.model.statistics[0]) / "statistics.safetensors")
        for experiment in (with_nan, without_nan)
    )

    assert [(row["id"], "NaN" in row["reason"]) for row in rejected] == [("nan", True)]
    assert counts["train"]["utterances"] == "9"
    assert all(
        actual[name].isfinite().all() and actual[name].equal(expected[name]) for name in ("mean", "std")
    )
    assert_training_is_finite(with_nan)


@pytest.mark.parametrize("size", [10, 5000])
def test_an_unreachable_vocabulary_size_logs_the_size_used(workdir, caplog, size):
    source = write_tree(workdir / "corpus", make_kathbath_files())
    experiment = plan_experiment(source, tokens={"type": "unigram", "size": size})
    build_stage(experiment, experiment.model.tokenizer)
    assert re.search(rf"Using \d\d tokens, the nearest size to {size}", caplog.text)


def test_audio_too_short_for_its_labels_is_rejected_before_training(workdir, caplog):
    phonemes = "".join(map(chr, range(0x250, 0x250 + 40)))
    utterances = make_valid_utterances(8) | {"short.wav": (encode_wav(make_tone(0.5)), phonemes)}
    experiment = plan_experiment(write_corpus(workdir / "corpus", utterances))
    _, rejected = summarize(experiment)
    assert [(row["id"], row["reason"]) for row in rejected] == [
        ("short", "its 40 labels need 40 frames, and its audio gives 12")
    ]
    assert "short is left out" in caplog.text
    assert_training_is_finite(experiment)
    assert "skipped" not in caplog.text


def test_labels_must_fit_at_the_highest_speed(workdir):
    utterances = make_valid_utterances(8) | {"short.wav": (encode_wav(make_tone(0.5)), "abcdefghijj")}
    source = write_corpus(workdir / "corpus", utterances)
    _, rejected = summarize(plan_experiment(source))
    assert not rejected
    _, rejected = summarize(plan_experiment(source, train={"augment": {"speeds": [1, 1.1]}}))
    assert [row["id"] for row in rejected] == ["short"]


def test_durations_filter_training_and_a_test_set_keeps_everything(workdir):
    utterances = make_valid_utterances(8) | {
        "long.wav": (encode_wav(make_tone(3)), "घर"),
        "short.wav": (encode_wav(make_tone(0.04)), "घर"),
        "bad.wav": (b"bad", "नया घर है"),
        "missing.wav": (None, "घर"),
    }
    source = write_corpus(workdir / "corpus", utterances)
    write_tree(source, make_split_files("kb_data_clean_m4a/hindi/test", utterances))
    experiment = plan_experiment(source, durations={"max_s": 3})

    counts, rejected = summarize(experiment)
    scores = build_stage(experiment, experiment.evaluation.plan_score("test"))

    assert (counts["train"]["utterances"], counts["test"]["utterances"]) == ("8", "12")
    test_actions = {row["id"]: row["action"] for row in rejected if row["split"] == "test"}
    assert test_actions == {"missing": "scored as deleted", "bad": "scored as deleted"}
    assert [(row["sentences"], row["units"]) for row in read_tsv_rows(scores / "wer.tsv")] == [("12", "22")]
    assert "id: bad  C=0 S=0 D=3 I=0  missing" in (scores / "errors.txt").read_text()


@pytest.mark.slow
def test_an4_has_the_published_splits(workdir):
    experiment = plan_experiment(get_data_path("an4.tar.gz"), "an4", "en")
    counts = {}
    for split in ("train", "valid", "test"):
        manifest = read_manifest(experiment, split)
        counts[split] = (
            len(manifest),
            len(" ".join(manifest["text"]).split()),
            manifest["speaker"].nunique(),
        )
    assert counts == {"train": (848, 4851, 66), "valid": (100, 591, 8), "test": (130, 773, 10)}


def test_the_demo_tests_on_new_sentences_and_speakers():
    utterances = sample_utterances("kathbath", SynthesisSettings())
    voices = {
        split: {utterance.voice for utterance in utterances if utterance.split == split}
        for split in ("train", "test", "test_known")
    }
    assert len({utterance.text for utterance in utterances}) == len(utterances)
    assert voices["test_known"] <= voices["train"]
    assert not voices["test"] & voices["train"]
