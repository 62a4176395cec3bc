"""Audio that a custom test set shares with a built-in training set, in current and in older shards."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest
import soundfile
from support.corpus import encode_wav, make_kathbath_files, make_split_files, make_tone, write_tree
from support.input_manifests import prepare_split
from support.multitask import encode_flac
from support.stages import build_stage, plan_experiment, read_tsv_rows
from voxmake.config.loading import Config
from voxmake.data.shards import UTTERANCES_FILE
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table

pytestmark = pytest.mark.usefixtures("workdir")

TEST_SET = "mine_hi_test"
WAVEFORMS = [make_tone(1, 301.7 + 50 * index) for index in range(4)]
# The columns of UTTERANCES_FILE before it had `sample_digest`.
OLD_BUILTIN_COLUMNS = ["id", "file", "digest", "samples", "fault", "offset", "size"]
OLD_CUSTOM_COLUMNS = [*OLD_BUILTIN_COLUMNS, "fix", "recording", "start", "end"]


def plan_mixed_experiment(test_rows):
    """Train on Kathbath, and test on a table that may name copies of its first two files."""
    utterances = {
        f"{index}-1-f.wav": (encode_wav(waveform), "घर") for index, waveform in enumerate(WAVEFORMS)
    }
    files = {name: content for name, content in make_kathbath_files().items() if "/train/" not in name}
    write_tree(Path("kathbath"), files | make_split_files("kb_data_clean_m4a/hindi/train", utterances))
    test_files = {
        "copy.wav": encode_wav(WAVEFORMS[0]),
        "reencoded.flac": encode_flac(soundfile.read(io.BytesIO(encode_wav(WAVEFORMS[1])), dtype="int16")[0]),
        "new.wav": encode_wav(make_tone(1, 777.7)),
        "test.csv": "\n".join(["id,audio,text,start,end", "new,new.wav,a", *test_rows]).encode(),
    }
    write_tree(Path(), test_files)
    recipe = {
        "extends": "kathbath",
        "languages": ["hindi"],
        "corpus": {"train_parts": 2, "test_sets": ["test"]},
        "mix": [{"name": "mine", "reader": "listed", "languages": ["hi"], "splits": {"test": "test.csv"}}],
        "tokens": {"type": "char"},
    }
    config = Config({"sources": {"kathbath": "kathbath"}, "recipes": {"mixed": recipe}})
    return Planner(config).get_experiment("mixed", "hindi")


def build_old_shard(experiment, shard, columns):
    path = build_stage(experiment, shard) / UTTERANCES_FILE
    write_table(read_table(path)[columns], path)


def run_leakage_check(experiment):
    return build_stage(experiment, *experiment.evaluation.plan_leakage_check(TEST_SET))


def test_a_custom_test_set_is_checked_against_a_builtin_training_set(caplog):
    experiment = plan_mixed_experiment(
        ["copy,copy.wav,a", "reencoded,reencoded.flac,a", "part,copy.wav,a,0.2,0.6"]
    )
    with pytest.raises(UserError, match="3 of the 4 utterances"):
        run_leakage_check(experiment)
    assert "reencoded (test.csv:4) shares its audio with 1-1-f" in caplog.text
    summary = read_tsv_rows(build_stage(experiment, experiment.evaluation.summary) / "data.tsv")
    assert {row["split"]: row["shared_audio"] for row in summary}[TEST_SET] == "2"


def test_a_split_with_old_and_new_shards_keeps_every_utterance():
    experiment = plan_mixed_experiment([])
    expected, _ = prepare_split(experiment, "train")
    shards, manifest_stage = experiment.data.plan_split("train")
    shutil.rmtree(manifest_stage.path)
    build_old_shard(experiment, shards[0], OLD_BUILTIN_COLUMNS)

    manifest, rejected = prepare_split(experiment, "train")

    assert rejected.empty
    pd.testing.assert_frame_equal(
        manifest.drop(columns="sample_digest"), expected.drop(columns="sample_digest")
    )
    assert manifest["sample_digest"].tolist() == ["", "", *expected["sample_digest"][2:]]
    assert run_leakage_check(experiment).exists()


def test_old_shards_still_reveal_a_copied_file_and_a_segment_of_it():
    experiment = plan_mixed_experiment(["copy,copy.wav,a", "part,copy.wav,a,0.2,0.6"])
    for split, columns in (("train", OLD_BUILTIN_COLUMNS), (TEST_SET, OLD_CUSTOM_COLUMNS)):
        for shard in experiment.data.plan_split(split).shards:
            build_old_shard(experiment, shard, columns)
    with pytest.raises(UserError, match="2 of the 3 utterances"):
        run_leakage_check(experiment)


def test_old_builtin_shards_reveal_a_reencoded_copy():
    experiment = plan_mixed_experiment(["reencoded,reencoded.flac,a"])
    for shard in experiment.data.plan_split("train").shards:
        build_old_shard(experiment, shard, OLD_BUILTIN_COLUMNS)
    with pytest.raises(UserError, match="1 of the 2 utterances"):
        run_leakage_check(experiment)
    summary = read_tsv_rows(build_stage(experiment, experiment.evaluation.summary) / "data.tsv")
    assert {row["split"]: row["shared_audio"] for row in summary}[TEST_SET] == "1"


def test_a_builtin_test_set_is_checked_against_a_custom_training_set():
    files = make_kathbath_files()
    test_file = next(name for name in files if "/hindi/test/" in name and name.endswith(".m4a"))
    write_tree(Path("kathbath"), files)
    Path("own.csv").write_text(f"audio,text\nkathbath/{test_file},a\n")
    splits = {"train": "own.csv", "valid": "own.csv"}
    mix = [{"name": "mine", "reader": "listed", "languages": ["hi"], "splits": splits}]
    assert plan_experiment("kathbath").evaluation.plan_leakage_check("test") == []
    experiment = plan_experiment("kathbath", mix=mix)
    with pytest.raises(UserError, match="utterances of test are also in training"):
        build_stage(experiment, *experiment.evaluation.plan_leakage_check("test"))


def test_an_old_custom_shard_matches_a_new_builtin_shard_by_its_samples():
    experiment = plan_mixed_experiment(["reencoded,reencoded.flac,a"])
    for shard in experiment.data.plan_split(TEST_SET).shards:
        build_old_shard(experiment, shard, OLD_CUSTOM_COLUMNS)
    with pytest.raises(UserError, match="1 of the 2 utterances"):
        run_leakage_check(experiment)
