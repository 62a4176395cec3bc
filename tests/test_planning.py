"""Which changes to settings and data change a stage's hash, and which do not."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from support.corpus import make_kathbath_archives, make_kathbath_files, make_m4a, write_tree
from support.stages import build_stage, plan_experiment
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils import fingerprint
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")

URL = "https://corpus.invalid/kathbath"
LANGUAGE_DIRECTORY = "kb_data_clean_m4a/hindi"
RULES_AFTER_TRAINING = {"average", "decode", "score"}
RULES_FROM_MANIFEST = {"manifest", "tokenizer", "labels", "statistics", "train"} | RULES_AFTER_TRAINING


def plan_stage_paths(source, **overrides):
    experiment = plan_experiment(source, **overrides)
    experiment.evaluation.plan_score("test")
    return set(experiment.store.stages)


def get_rule_names(paths):
    return {path.split("/")[2] for path in paths}


@pytest.mark.parametrize(
    ("overrides", "expected_rules"),
    [
        ({"decode": {"beam": 7}}, {"decode", "score"}),
        ({"average": {"best": 2}}, RULES_AFTER_TRAINING),
        ({"train": {"seed": 5}}, {"train"} | RULES_AFTER_TRAINING),
        ({"tokens": {"type": "bpe"}}, {"tokenizer", "labels", "train"} | RULES_AFTER_TRAINING),
        ({"durations": {"max_s": 9}}, RULES_FROM_MANIFEST),
        ({"train": {"save_every_s": 1, "pass_s": 5}, "decode": {"batch_s": 1}}, set()),
        ({"text": {"lowercase": False}, "train": {"batch_s": "4.0"}}, set()),
    ],
)
def test_a_setting_changes_only_the_stages_that_it_affects(overrides, expected_rules):
    assert get_rule_names(plan_stage_paths(URL, **overrides) - plan_stage_paths(URL)) == expected_rules


@pytest.mark.parametrize("pack", [dict, make_kathbath_archives])
def test_moving_copying_or_touching_a_corpus_changes_no_hash(workdir, pack):
    source = write_tree(workdir / "here", pack(make_kathbath_files()))
    original_paths = plan_stage_paths(source)
    for path in source.rglob("*"):
        os.utime(path, (1, 1))
    assert plan_stage_paths(source) == original_paths
    assert plan_stage_paths(shutil.copytree(source, workdir / "copy")) == original_paths
    assert plan_stage_paths(source.rename(workdir / "moved")) == original_paths


@pytest.mark.parametrize("pack", [dict, make_kathbath_archives])
def test_different_audio_with_the_same_name_size_and_mtime_changes_the_hashes(workdir, pack):
    files, audio_path = make_kathbath_files(), f"{LANGUAGE_DIRECTORY}/train/audio/103-0-f.m4a"
    planned_paths = []
    for content in (files[audio_path], files[audio_path][:-1] + b"x"):
        source = write_tree(workdir / "corpus", pack(files | {audio_path: content}))
        for path in source.rglob("*"):
            os.utime(path, (1, 1))
        planned_paths.append(plan_stage_paths(source))
    assert {"convert", "train", "score"} <= get_rule_names(planned_paths[1] - planned_paths[0])


def test_a_corrected_transcript_converts_nothing_and_new_test_audio_trains_nothing(workdir):
    source = write_tree(workdir / "corpus", make_kathbath_files())
    original_paths = plan_stage_paths(source)
    write_tree(source, {f"{LANGUAGE_DIRECTORY}/test/audio/100-0-f.m4a": make_m4a(0.7)})
    new_audio_paths = plan_stage_paths(source)
    write_tree(source, {f"{LANGUAGE_DIRECTORY}/train/transcription_n2w.txt": b"100-0-f.m4a\tcorrected"})
    assert get_rule_names(new_audio_paths - original_paths) == {
        "convert",
        "shard",
        "manifest",
        "decode",
        "score",
    }
    assert get_rule_names(plan_stage_paths(source) - new_audio_paths) == RULES_FROM_MANIFEST


def test_an_unpacked_and_resharded_corpus_reuses_the_finished_run(workdir, caplog):
    caplog.set_level("INFO")
    packed = plan_experiment(write_tree(workdir / "packed", make_kathbath_archives(make_kathbath_files())))
    unpacked = plan_experiment(
        write_tree(workdir / "unpacked", make_kathbath_files()), corpus={"train_parts": 11}
    )
    build_stage(packed, packed.model.train)
    caplog.clear()
    build_stage(unpacked, unpacked.model.train)
    assert "already trained" in caplog.text
    assert len(list(workdir.glob("results/store/runs/*"))) == 1


def test_a_large_file_is_sampled_from_end_to_end(workdir, monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_FULL_READ_BYTES", 100_000)
    monkeypatch.setattr(fingerprint, "SAMPLED_BLOCKS", 3)
    digests = set()
    for position in (None, 0, 500_000, 999_999):
        content = bytearray(1_000_000)
        if position is not None:
            content[position] = 1
        (workdir / "big").write_bytes(content)
        digests.add(fingerprint.compute_file_digest(workdir / "big"))
    assert len(digests) == 4


def test_a_test_set_needs_no_other_test_sets_data(workdir):
    archives = {
        name: content
        for name, content in make_kathbath_archives(make_kathbath_files()).items()
        if "noisy" not in name
    }
    experiment = plan_experiment(write_tree(workdir / "corpus", archives))
    assert experiment.evaluation.plan_score("test")
    with pytest.raises(UserError, match=r"noisy/testunk_audio\.tar"):
        experiment.evaluation.plan_score("test_noisy")


def test_a_stage_is_resolved_from_its_path_alone():
    def create_planner():
        return Planner(Config({"sources": {"kathbath": URL}}))

    planner = create_planner()
    planner.get_experiment("kathbath", "tamil").evaluation.plan_score("test_noisy")
    for path, stage in list(planner.store.stages.items())[::3]:
        assert create_planner().get_stage(path) == stage
    with pytest.raises(UserError, match="No recipe leads to"):
        create_planner().get_stage("results/store/train/kathbath-tamil-0123")


def test_planning_imports_no_heavy_library():
    code = (
        "import sys, voxmake.pipeline.planning.planner; "
        "print(*{'torch', 'pandas', 'numpy', 'pyarrow'} & set(sys.modules))"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "lib", text=True)
    assert imported.split() == []
