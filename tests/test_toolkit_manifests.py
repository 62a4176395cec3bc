"""The manifests of Kaldi, Lhotse, NeMo, Common Voice, FLEURS and Hugging Face, as those publish them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.corpus import encode_wav, write_tree
from support.input_manifests import (
    WAVEFORMS,
    encode_delimited,
    encode_json_lines,
    make_lhotse_recording,
    make_lhotse_supervision,
    plan_custom_experiment,
    prepare_split,
    read_shard_waveforms,
)
from voxmake.audio import embedded
from voxmake.audio.recordings import open_segments
from voxmake.corpora.formats import parquet
from voxmake.corpora.formats.inputs import find_segments
from voxmake.corpora.formats.splits import iter_split_rows
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")

WAV_FILES = [encode_wav(waveform) for waveform in WAVEFORMS]
AUDIO_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def make_cut(name, suffix="", transform=None, factor=1.0, start=0.0, duration=0.25):
    """A cut of a.wav, which has 1 s. `start` and `duration` are in the original's time."""
    recording = make_lhotse_recording(f"a{suffix}", "a.wav", 1 / factor)
    if transform:
        recording["transforms"] = [{"name": transform, "kwargs": {"factor": factor}}]
    times = {"start": start / factor, "duration": duration / factor}
    supervision = make_lhotse_supervision(name + suffix, recording["id"], name, duration=times["duration"])
    return {"id": name + suffix, **times, "recording": recording, "supervisions": [supervision]}


def make_mixed_cut(*tracks):
    """Each track is a cut and its offset."""
    tracks = [{"cut": cut, "type": cut.get("type", "MonoCut"), "offset": offset} for cut, offset in tracks]
    return {"id": "mixed", "tracks": tracks, "type": "MixedCut"}


def write_hub_table(path, contents, names=None, row_group_size=None, features=None, **columns):
    audio = [
        {"bytes": content, "path": name}
        for content, name in zip(contents, names or [None] * len(contents), strict=True)
    ]
    table = pa.table({"audio": pa.array(audio, AUDIO_TYPE), **columns})
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size)
    return path


def test_common_voice_spontaneous_speech_is_divided_by_its_split_column(workdir):
    header = ["client_id", "audio_id", "audio_file", "duration_ms", "transcription", "language", "split"]
    values = ("train", "dev", "test")
    rows = [["a", index, f"{index}.wav", 2000, value, "English", value] for index, value in enumerate(values)]
    files = {f"audios/{index}.wav": content for index, content in enumerate(WAV_FILES)}
    write_tree(workdir, {"ss.tsv": encode_delimited([header, *rows], "\t"), **files})
    experiment = plan_custom_experiment(dict.fromkeys(("train", "valid", "test"), "ss.tsv"))
    for split, value in zip(("train", "valid", "test"), values, strict=True):
        manifest, rejected = prepare_split(experiment, split)
        assert manifest[["text", "samples"]].to_numpy().tolist() == [[value, 4000]] and rejected.empty


def test_fleurs_tables_have_no_header_and_repeat_their_sentence_ids(workdir):
    lines = [f'7\t{name}.wav\t"Yes, he said.\tyes he said\ty e s |\t4000\tMALE\n' for name in ("11", "12")]
    write_tree(workdir, {"dev.tsv": "".join(lines).encode(), "audio/dev.tar.gz": b""})
    with pytest.raises(UserError, match=r"still in .*dev.tar.gz. Unpack it"):
        list(iter_split_rows(workdir / "dev.tsv"))
    (workdir / "audio/dev").mkdir()
    assert [(row.id, row.audio, row.text) for row in iter_split_rows(workdir / "dev.tsv")] == [
        (name, workdir / f"audio/dev/{name}.wav", "yes he said") for name in ("11", "12")
    ]


def test_perturbed_copies_are_read_once_from_the_original(workdir):
    cuts = [make_cut("one", "_sp0.9", "Speed", 0.9), make_cut("one"), make_cut("one", "_rvb", "Reverb")]
    cuts += [make_cut("two", f"_sp{factor}", "Speed", factor, start=0.5) for factor in (0.9, 1.1)]
    write_tree(
        workdir, {"a.wav": encode_wav(np.concatenate(WAVEFORMS)), "cuts.jsonl": encode_json_lines(cuts)}
    )
    experiment = plan_custom_experiment({"test": "cuts.jsonl"})
    manifest, rejected = prepare_split(experiment)
    assert manifest["id"].tolist() == ["one", "two"] and rejected.empty
    waveforms = read_shard_waveforms(experiment)
    np.testing.assert_allclose([waveforms["one"], waveforms["two"]], WAVEFORMS[::2], atol=1e-4)


def test_the_tracks_of_mixed_cuts_are_trained_on_but_a_mixture_is_not_scored(workdir):
    padding = {"id": "padding", "duration": 1, "type": "PaddingCut"}
    noise = make_cut("noise") | {"supervisions": []}
    cuts = [
        make_mixed_cut((padding, 0), (make_cut("padded"), 1), (make_cut("appended", start=0.25), 1.25)),
        make_mixed_cut((make_cut("noisy", start=0.5), 0), (noise, 0.1)),
    ]
    write_tree(
        workdir, {"a.wav": encode_wav(np.concatenate(WAVEFORMS)), "cuts.jsonl": encode_json_lines(cuts)}
    )
    experiment = plan_custom_experiment(dict.fromkeys(("train", "valid", "test"), "cuts.jsonl"))
    manifest, rejected = prepare_split(experiment, "train")
    assert manifest["id"].tolist() == ["appended", "noisy", "padded"] and rejected.empty
    manifest, rejected = prepare_split(experiment)
    assert manifest["samples"].tolist() == [4000, 0, 4000] and "mixed with other" in rejected["reason"][0]


def test_a_microphone_array_in_several_files_is_averaged(workdir):
    sources = [{"type": "file", "channels": [index], "source": f"mic{index}.wav"} for index in (0, 1)]
    cut = {
        "type": "MultiCut",
        "recording": make_lhotse_recording("array", "") | {"sources": sources},
        "supervisions": [make_lhotse_supervision("a", "array", "a", channel=[0, 1])],
    }
    write_tree(workdir, {"cuts.jsonl": encode_json_lines([cut]), "mic0.wav": WAV_FILES[0]})
    _, rejected = prepare_split(plan_custom_experiment({"test": write_valid_neighbor(cut)}))
    assert "mic1.wav does not exist" in rejected["reason"][0] and str(workdir) not in rejected["reason"][0]
    for index in (1, 2):
        Path("mic1.wav").write_bytes(WAV_FILES[index])
        waveforms = read_shard_waveforms(plan_custom_experiment({"test": "cuts.jsonl"}))
        np.testing.assert_allclose(waveforms["a"], (WAVEFORMS[0] + WAVEFORMS[index]) / 2, atol=1e-4)


def write_valid_neighbor(cut):
    """Write a manifest of `cut` and a readable cut, because a split without any usable audio is an error."""
    write_tree(Path.cwd(), {"a.wav": WAV_FILES[0], "two.jsonl": encode_json_lines([cut, make_cut("valid")])})
    return "two.jsonl"


@pytest.mark.parametrize("split", ["iban/data/test", "iban/data/test/test_wav.scp"])
def test_kaldi_files_may_have_a_prefix_and_name_a_renamed_directory(workdir, split):
    files = {"wav.scp": b"a\tasr_iban/data/wav/a.wav", "text": b"a  one  ", "utt2spk": b"a\tspeaker"}
    write_tree(workdir, {f"iban/data/test/test_{name}": content for name, content in files.items()})
    write_tree(workdir, {"iban/data/wav/a.wav": WAV_FILES[0]})
    (row,) = iter_split_rows(workdir / split)
    assert (row.audio, row.text, row.speaker) == (workdir / "iban/data/wav/a.wav", "one", "speaker")


def test_a_missing_file_is_not_replaced_by_that_of_another_split(workdir):
    files = {"train/wav.scp": b"a train/wav/a.wav", "train/text": b"a one", "wav/a.wav": WAV_FILES[0]}
    (row,) = iter_split_rows(write_tree(workdir, files) / "train")
    assert not row.audio.exists()


def test_kaldi_paths_are_relative_to_the_recipe_above_a_symbolic_link(workdir):
    files = {"scratch/raw/test/wav.scp": b"a downloads/a.wav", "scratch/raw/test/text": b"a one"}
    write_tree(workdir, {"recipe/downloads/a.wav": WAV_FILES[0], **files})
    (workdir / "recipe/dump").symlink_to(workdir / "scratch")
    (row,) = iter_split_rows(workdir / "recipe/dump/raw/test")
    assert row.audio == workdir / "recipe/downloads/a.wav"


def test_nemo_paths_may_be_relative_to_the_working_directory(workdir):
    manifest = encode_json_lines([{"audio_filepath": "data/a.wav", "text": "a"}])
    write_tree(workdir, {"data/a.json": manifest, "data/a.wav": WAV_FILES[0]})
    assert [row.audio for row in iter_split_rows(workdir / "data/a.json")] == [workdir / "data/a.wav"]


def test_a_nemo_duration_ends_a_much_longer_recording(workdir):
    records = [
        {"id": text, "audio_filepath": "a.wav", "text": text, "duration": duration}
        for text, duration in (("cut", 0.25), ("rounded", 1.5))
    ]
    write_tree(
        workdir, {"a.wav": encode_wav(np.concatenate(WAVEFORMS * 2)), "a.json": encode_json_lines(records)}
    )
    manifest, _ = prepare_split(plan_custom_experiment({"test": "a.json"}))
    assert manifest["samples"].tolist() == [4000, 32000]


def test_an_audio_error_is_located_at_the_kaldi_line_that_causes_it(workdir):
    files = {
        "k/wav.scp": b"a a.wav\nb lost.wav\nc false |",
        "k/text": b"c x\nb x\na x\nd x",
        "a.wav": WAV_FILES[0],
    }
    write_tree(workdir, files)
    _, rejected = prepare_split(plan_custom_experiment({"test": "k"}, allow_commands=True))
    assert rejected["where"].tolist() == ["k/wav.scp:2", "k/wav.scp:3", "k/text:4"]
    write_tree(workdir, {"k/segments": b"a a 0 0.2\nd a 5 6\nb b 0 1\nc c 0 1"})
    _, rejected = prepare_split(plan_custom_experiment({"test": "k"}, allow_commands=True))
    assert rejected["where"].tolist() == ["k/wav.scp:2", "k/wav.scp:3", "k/segments:2"]


@pytest.mark.parametrize("split", ["hub", "hub/data/test-*.parquet"])
def test_embedded_audio_is_read_from_each_shard_of_its_split(workdir, split):
    write_hub_table("hub/data/train-00000-of-00001.parquet", WAV_FILES[:1], ["t.wav"], text=["train"])
    write_hub_table("hub/data/test-00000-of-00002.parquet", WAV_FILES[:2], ["a.wav", None], text=["0", "1"])
    contents, names = [*WAV_FILES[2:], b"not audio", None], ["b.wav", "b.wav", "c.wav", None]
    write_hub_table(
        "hub/data/test-00001-of-00002.parquet", contents, names, 3, text=["2", "3", "bad", "none"]
    )
    experiment = plan_custom_experiment({"test": split}, test_parts=2)
    manifest, rejected = prepare_split(experiment)
    assert manifest["id"].is_unique and manifest["id"][manifest["text"] == "0"].tolist() == ["a"]
    assert [location[-10:] for location in rejected["where"]] == [".parquet:3", ".parquet:4"]
    assert str(workdir) not in rejected.to_csv() and "test-00001-of-00002" in rejected["reason"][0]
    waveforms = read_shard_waveforms(experiment)
    np.testing.assert_allclose([waveforms[text] for text in "0123"], WAVEFORMS, atol=1e-4)


def test_embedded_audio_is_read_in_one_pass_and_not_while_planning(monkeypatch):
    calls, iter_column_values = [], embedded.iter_column_values

    def record_call(file, column, first_row_index=0):
        calls.append(first_row_index)
        return iter_column_values(file, column, first_row_index)

    for module in (embedded, parquet):
        monkeypatch.setattr(module, "iter_column_values", record_call)
    monkeypatch.setattr("voxmake.audio.recordings.MAX_FILES_PER_PROCESS", 2)
    path = write_hub_table("a.parquet", WAV_FILES, row_group_size=3, text=list("abcd"))
    experiment = plan_custom_experiment({"test": path})
    assert experiment.data.plan_split("test") and calls == []
    assert len(prepare_split(experiment)[0]) == 4 and calls == [0]
    waveforms = [audio[:] for _, audio in open_segments(find_segments([path])[1:], 16000)]
    np.testing.assert_allclose(waveforms, WAVEFORMS[1:], atol=1e-4)
    assert calls == [0, 1]


def test_a_hub_tables_columns_mean_what_they_do_there():
    features = {"language": {"_type": "ClassLabel", "names": ["en", "sw"]}}
    fleurs = {
        "id": [7, 7],
        "num_samples": [1, 1],
        "raw_transcription": ["A!"] * 2,
        "transcription": ["a"] * 2,
    }
    path = write_hub_table(
        "a.parquet", WAV_FILES[:2], ["1.wav", "2.wav"], None, features, language=[1, 0], **fleurs
    )
    rows = iter_split_rows(Path(path))
    assert [(row.id, row.text, row.lang) for row in rows] == [("1", "a", "sw"), ("2", "a", "en")]


@pytest.mark.parametrize(("times", "expected"), [((30, 31), (0, None)), ((0.5, 0.75), (0.5, 0.75))])
def test_times_apply_to_embedded_audio_unless_it_is_already_cut(times, expected):
    content = encode_wav(np.concatenate(WAVEFORMS))
    path = write_hub_table("a.parquet", [content], text=["a"], begin_time=times[:1], end_time=times[1:])
    assert [(row.start, row.end) for row in iter_split_rows(Path(path))] == [expected]


def test_a_binary_column_is_audio_only_if_it_is_named_so():
    pq.write_table(pa.table({"path": ["a.wav"], "checksum": [b"\x01"], "text": ["a"]}), "paths.parquet")
    pq.write_table(pa.table({"audio": WAV_FILES[:2], "text": ["a", "b"]}), "bytes.parquet")
    assert [row.audio for row in iter_split_rows(Path("paths.parquet"))] == [Path("a.wav")]
    waveforms = [audio[:] for _, audio in open_segments(find_segments(["bytes.parquet"]), 16000)]
    np.testing.assert_allclose(waveforms, WAVEFORMS[:2], atol=1e-4)


def test_a_directory_of_several_configurations_is_an_error(workdir):
    for language in ("en", "sw"):
        write_hub_table(f"hub/{language}/test/0000.parquet", WAV_FILES[:1], text=[language])
    with pytest.raises(UserError, match=r"both .*hub/en and .*hub/sw. Name one"):
        list(iter_split_rows(workdir / "hub"))
    assert [row.text for row in iter_split_rows(workdir / "hub/*/test/*.parquet")] == ["en", "sw"]
