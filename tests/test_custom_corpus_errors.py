"""Errors in input manifests, the limits on their effects, and what an edit recomputes."""

import gzip
import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support.corpus import encode_wav, make_tone, write_tree
from support.input_manifests import (
    encode_json_lines,
    encode_keyed_lines,
    encode_parquet,
    make_lhotse_recording,
    make_lhotse_supervision,
    plan_custom_experiment,
    prepare_split,
)
from voxmake.audio import recordings
from voxmake.corpora.formats.kaldi import _KeyedFile
from voxmake.corpora.formats.splits import iter_split_rows
from voxmake.pipeline.planning.audio_index import AudioIndex
from voxmake.pipeline.stages._split_readers import CustomSplitReader
from voxmake.utils import limits
from voxmake.utils.archive import write_index
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")


def make_valid_rows(directory, count):
    """Write 0.wav, 1.wav and so on, and return a CSV row for each."""
    write_tree(
        directory, {f"{index}.wav": encode_wav(make_tone(0.2, 300 + 20 * index)) for index in range(count)}
    )
    return [f"good{index},{index}.wav,word {index}" for index in range(count)]


def write_csv(path, rows):
    Path(path).write_text("\n".join(["id,audio,text,start,end", *rows]))


def prepare_test_set(path, **corpus_settings):
    return prepare_split(plan_custom_experiment({"test": path}, **corpus_settings))


@pytest.fixture
def decoded_names(monkeypatch):
    """The names of the files that are passed to FFmpeg."""
    names, decode_to_files = [], recordings.decode_to_files

    def record_and_decode(urls, *arguments):
        names.extend(Path(url).name for url in urls)
        return decode_to_files(urls, *arguments)

    monkeypatch.setattr(recordings, "decode_to_files", record_and_decode)
    return names


def test_one_run_reports_every_error_and_a_test_set_keeps_their_words(workdir, caplog):
    write_tree(
        workdir, {"empty.wav": b"", "nan.wav": encode_wav(np.array([0, np.nan] * 2000), subtype="FLOAT")}
    )
    os.mkfifo("pipe.wav")
    Path("cut.wav").write_bytes(encode_wav(make_tone(1))[:20_000])
    expected_reasons = {
        "empty,empty.wav,a": "empty.wav is empty",
        "text,a.csv,a": "cannot read a.csv",
        "cut,cut.wav,a": "cut.wav is shorter than its header",
        "nan,nan.wav,a": "NaN",
        "missing,sub/missing.wav,a": "sub/missing.wav does not exist",
        "pipe,pipe.wav,a": "pipe.wav is not a regular file",
        f"long,{'x' * 300}/0.wav/a,a": "does not exist",
        "blank,,a": "names no audio",
        "url,http://corpus.invalid/a.wav,a": "never fetches",
        "drive,C:\\clips\\0.wav,a": "Windows drive",
        "backwards,0.wav,a,2,1": "no stretch of time",
        "late,0.wav,a,5,6": "ends at 0.20 s",
        'quote,0.wav,"a': "quote is open",
        "commas,0.wav,a,,,b": "6 cells",
        "good0,1.wav,a": "repeats that of a.csv:2",
        "silent,0.wav,": "transcript is empty",
    }
    write_csv("a.csv", [*make_valid_rows(workdir, 16), *expected_reasons])
    experiment = plan_custom_experiment(dict.fromkeys(("train", "valid", "test"), "a.csv"))

    manifest, rejected = prepare_split(experiment, "train")
    assert (len(manifest), len(rejected)) == (16, len(expected_reasons))
    rejections_by_location = rejected.set_index("where")
    for line_number, (row, reason) in enumerate(expected_reasons.items(), start=18):
        rejection = rejections_by_location.loc[f"a.csv:{line_number}"]
        assert rejection["id"] == row.split(",")[0] and reason in rejection["reason"] and rejection["fix"]
        assert f"a.csv:{line_number}: {rejection['id']} is left out: {rejection['reason']}" in caplog.text
    assert str(workdir) not in rejected.to_csv()

    manifest, rejected = prepare_split(experiment)
    assert rejected["action"].value_counts().to_dict() == {"scored as deleted": 14, "left out": 1}
    assert len(manifest) == 16 + len(expected_reasons) - 1 and (manifest["samples"] == 0).sum() == 14


def test_the_fingerprint_of_a_table_with_invalid_rows_is_stable():
    """It covers each `RowError.reason`, so rewording one would recompute users' stored results."""
    rows = ["a,0.wav,a", "b,,a", "c,http://corpus.invalid/a.wav,a", "d,C:\\0.wav,a", "e,0.wav,a,2,1"]
    write_csv("a.csv", [*rows, 'f,0.wav,"a', "g,0.wav,a,,,b", 'h,0.wav,a,0,"1,234"'])
    assert AudioIndex.from_manifest(Path("a.csv")).supervisions_digest[:16] == "f89fceeec62ca6fa"


def test_invalid_json_lines_and_kaldi_lines_are_rejections(workdir):
    make_valid_rows(workdir, 1)
    lines = b'{"audio": "0.wav", "text": "a"}\n{"audio": \n[1]\n{"audio": "0.wav", "text": "\\ud800"}\n'
    kaldi = {
        "k/wav.scp": b"rec 0.wav\n",
        "k/segments": b"a rec 0 0.1\nb rec 0\nc none 0 1\nd rec 0.1 0.2\n",
        "k/text": encode_keyed_lines(zip("abce", "wxyz", strict=True)),
    }
    write_tree(workdir, {"a.jsonl": lines, **kaldi})

    manifest, rejected = prepare_test_set("a.jsonl")
    assert len(manifest) == 1 and rejected["where"].tolist() == ["a.jsonl:2", "a.jsonl:3", "a.jsonl:4"]
    manifest, rejected = prepare_test_set("k")
    assert manifest["samples"].tolist() == [1600, 0, 0, 0]
    assert rejected["where"].tolist() == ["k/segments:2", "k/segments:3", "k/segments:4", "k/text:4"]


def test_a_missing_line_in_a_sorted_kaldi_file_does_not_load_the_rest(workdir):
    (workdir / "text").write_bytes(encode_keyed_lines((f"{index:03}", "a") for index in range(1, 500)))
    file = _KeyedFile(workdir / "text")
    assert file.pop("000") is None and len(file._skipped) == 1
    assert all(file.pop(f"{index:03}") for index in range(1, 500))


@pytest.mark.parametrize("split", ["k", "cuts.jsonl"])
def test_a_command_runs_only_if_allowed_and_again_if_its_file_changes(workdir, split):
    make_valid_rows(workdir, 2)
    command = "touch ran; cat 1.wav"
    sources = [("a", "0.wav", "file"), ("b", command, "command"), ("c", "false", "command")]
    cuts = [
        {
            "recording": make_lhotse_recording(name, source, 0.25, source_type),
            "supervisions": [make_lhotse_supervision(name, name, "w")],
        }
        for name, source, source_type in sources
    ]
    kaldi = {"k/wav.scp": f"a 0.wav\nb {command} |\nc false |\n".encode(), "k/text": b"a w\nb w\nc w\n"}
    write_tree(workdir, {"cuts.jsonl": encode_json_lines(cuts), **kaldi})

    manifest, rejected = prepare_test_set(split)
    assert manifest["samples"].tolist() == [3200, 0, 0] and "corpus.allow_commands" in rejected["fix"][0]
    experiment = plan_custom_experiment({"test": split}, allow_commands=True)
    assert experiment.data.plan_split("test") and not Path("ran").exists()
    manifest, rejected = prepare_split(experiment)
    assert manifest["samples"].tolist() == [3200, 3200, 0] and "writes no audio" in rejected["reason"][0]
    Path("1.wav").write_bytes(encode_wav(make_tone(0.1)))
    manifest, _ = prepare_test_set(split, allow_commands=True)
    assert manifest["samples"][1] == 1600


def test_no_id_or_path_reaches_a_shell_or_escapes_the_store(workdir):
    file_name = "-i $(touch ran); `touch ran` %d.wav"
    ids = ["../../../../out", f"{workdir}/out", "my id\twith\u2028gaps", "x" * 300, "\0"]
    write_tree(workdir, {file_name: encode_wav(make_tone(0.2))})
    records = [{"id": utterance_id, "audio": file_name, "text": "a"} for utterance_id in ids]
    Path("a.jsonl").write_bytes(encode_json_lines(records))
    manifest, rejected = prepare_test_set("a.jsonl")

    assert rejected.empty and len(manifest) == len(ids) and "my_id_with_gaps" in manifest["id"].tolist()
    assert {path.name for path in workdir.iterdir()} == {file_name, "a.jsonl", "results"}


def test_a_recording_over_the_duration_limit_is_rejected_and_a_segment_of_it_is_not(workdir, monkeypatch):
    policy = CustomSplitReader.decode_policy._replace(max_duration_s=1)
    monkeypatch.setattr(CustomSplitReader, "decode_policy", policy)
    write_tree(workdir, {"a.wav": encode_wav(make_tone(9))})
    write_csv("a.csv", ["all,a.wav,a", "part,a.wav,a,4,4.5"])
    manifest, rejected = prepare_test_set("a.csv")
    assert manifest["samples"].tolist() == [0, 8000] and "is longer than" in rejected["reason"][0]


def test_files_that_would_exhaust_memory_are_rejected(workdir, monkeypatch):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = "audio"
    workbook.save("corners.xlsx")
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 100_000)
    with zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2_000_000))
    oversized_files = {
        "line.csv": b"a" * (limits.MAX_LINE_LENGTH + 1),
        "bomb.jsonl.gz": gzip.compress(b"\n" * 2_000_000),
        "bomb.parquet": encode_parquet([{"audio": "a.wav", "text": "a" * 2000}] * 2000),
    }
    write_tree(workdir, oversized_files)
    for name in ("corners.xlsx", "bomb.xlsx", *oversized_files):
        with pytest.raises(UserError, match=r"200 times its size|over 16,000,000 characters|over 2 GB"):
            list(iter_split_rows(Path(name)))

    with tarfile.open("header.tgz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("x" * 2_000_000))
    with tarfile.open("bomb.tgz", "w:gz") as archive:
        member = tarfile.TarInfo("zeros")
        member.size = 2_000_000
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    for name in ("bomb.tgz", "bomb.xlsx", "header.tgz"):
        with pytest.raises(UserError, match=r"200 times its size|a header declares"):
            write_index(Path(name), name, workdir)


def test_a_long_recording_is_decoded_once_for_any_shard_count(workdir, decoded_names):
    write_tree(workdir, {"a.wav": encode_wav(make_tone(3, 301.7)), "b.wav": encode_wav(make_tone(3, 403.1))})
    rows = [
        f"{name}{index},{name}.wav,a,{index / 2},{index / 2 + 0.4}" for index in range(5) for name in "ab"
    ]
    write_csv("a.csv", rows)
    manifest, _ = prepare_test_set("a.csv", test_parts=3)
    assert manifest["samples"].tolist() == [6400] * 10 and decoded_names == ["a.wav", "b.wav"]


def test_an_edit_converts_only_the_new_audio(workdir, decoded_names):
    def list_converted_files(rows):
        decoded_names.clear()
        write_csv("a.csv", rows)
        experiment = plan_custom_experiment({"train": "a.csv", "valid": "a.csv"}, train_parts=2)
        manifest, rejected = prepare_split(experiment, "train")
        assert len(manifest) == len(rows) and rejected.empty
        return decoded_names

    def read_shards():
        return {path.read_bytes() for path in Path("results/store/shard").glob("*/audio.tar")}

    *rows, extra_row = make_valid_rows(workdir, 5)
    assert len(list_converted_files(rows)) == 4
    assert list_converted_files([rows[0] + " more", *rows[1:]]) == []
    assert list_converted_files([extra_row, *rows[1:]]) == ["4.wav"]
    Path("2.wav").write_bytes(encode_wav(make_tone(0.3)))
    assert list_converted_files(rows) == ["2.wav"]
    incremental_shards = read_shards()
    shutil.rmtree("results")
    assert len(list_converted_files(rows)) == 4 and read_shards() <= incremental_shards

    for path in Path("results/store/shard").glob("*/audio.tar"):
        path.write_bytes(bytes(path.stat().st_size))
    assert list_converted_files(rows[:2]) == ["0.wav", "1.wav"]


def test_training_depends_on_neither_the_test_table_nor_the_data_location(workdir):
    def plan_stage_paths(directory, train_name="train.csv"):
        experiment = plan_custom_experiment(
            {"train": f"{directory}/{train_name}", "test": f"{directory}/test.csv"}
        )
        return experiment.model.train.path, experiment.evaluation.plan_score("test").path

    rows = make_valid_rows(workdir / "here", 4)
    write_csv("here/train.csv", [*rows[:3], "lost,lost.wav,a"])
    write_csv("here/test.csv", rows[3:])
    original_train, original_score = plan_stage_paths("here")
    shutil.move("here", "there")
    shutil.move("there/train.csv", "there/renamed.csv")
    assert plan_stage_paths("there", "renamed.csv") == (original_train, original_score)
    write_csv("there/test.csv", [rows[3] + " more"])
    train, score = plan_stage_paths("there", "renamed.csv")
    assert train == original_train and score != original_score
