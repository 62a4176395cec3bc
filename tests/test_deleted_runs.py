"""A finished training is not repeated after its checkpoints were deleted, unless they are needed."""

import shutil
from pathlib import Path

import pytest
from support.corpus import make_kathbath_archives, make_kathbath_files, write_tree
from support.stages import build_recorded_stage, plan_experiment
from voxmake.utils.errors import UserError

TRANSFORMER = {"embedding": 8, "width": 16, "heads": 2, "ffn_units": 16, "blocks": 1}


def build_bundle(source, **changes):
    experiment = plan_experiment(source, **changes)
    return build_recorded_stage(experiment, experiment.model.acoustic_model, get_result_directory(source))


def build_lm(source, averaged_count):
    lm = {"transformer": TRANSFORMER, "train": {"epochs": 2, "average": averaged_count}}
    experiment = plan_experiment(source, lm=lm)
    return build_recorded_stage(experiment, experiment.model.transformer_lm[0], get_result_directory(source))


def get_result_directory(source):
    return Path("results", f"recipe-{source.name}", "hindi")


@pytest.mark.parametrize("changes", [{}, {"model": {"from": "pretrained"}}], ids=["scratch", "fine-tuned"])
def test_the_same_data_under_new_hashes_reuses_the_bundle_of_a_deleted_run(workdir, changes):
    files = make_kathbath_files()
    if changes:
        shutil.copytree(build_bundle(write_tree(workdir / "tree", files)), "pretrained")
    expected = build_bundle(write_tree(workdir / "tree", files), **changes)
    shutil.rmtree("results/store/runs")

    archives = write_tree(workdir / "archives", make_kathbath_archives(files))
    actual = build_bundle(archives, **changes)
    assert actual != expected
    assert (actual / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert not Path("results/store/runs").exists()

    with pytest.raises(UserError, match=r"checkpoints .* are missing.* delete \S+ and \S+ to retrain"):
        build_bundle(archives, average={"best": 1}, **changes)


def test_a_language_model_of_a_deleted_run_is_reused_unless_it_averages_other_epochs(workdir):
    files = make_kathbath_files()
    expected = build_lm(write_tree(workdir / "tree", files), averaged_count=2)
    shutil.rmtree("results/store/runs")

    archives = write_tree(workdir / "archives", make_kathbath_archives(files))
    actual = build_lm(archives, averaged_count=2)
    assert actual != expected
    assert (actual / "lm.safetensors").read_bytes() == (expected / "lm.safetensors").read_bytes()
    assert not Path("results/store/runs").exists()

    retrained = build_lm(archives, averaged_count=1)
    assert (retrained / "lm.safetensors").read_bytes() != (expected / "lm.safetensors").read_bytes()
