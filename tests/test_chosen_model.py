"""A bundle describes the model that `adapt` chose and trained."""

import shutil
from pathlib import Path

from support.snapshots.corpus import TABLE_CORPUS, write_user_corpus
from support.stages import build_recorded_stage
from voxmake.config.bundle import BundleSettings
from voxmake.config.loading import Config
from voxmake.config.resolved import read_resolved_config
from voxmake.pipeline.planning.model_graph import ModelGraph
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.stages import _budget
from voxmake.training import auto_model


def build_bundle():
    recipe = {"extends": "quick", "languages": ["und"], "corpus": TABLE_CORPUS | {"train_parts": 1}}
    recipe |= {"train": {"minutes": 1, "max_steps": 2, "epochs": 1}}
    experiment = Planner(Config({"recipes": {"mine": recipe}})).get_experiment("mine", "und")
    stage = experiment.model.acoustic_model
    return build_recorded_stage(experiment, stage, Path("results", stage.path[-8:], "und"))


def test_a_chosen_hop_reaches_the_bundle_and_repairs_a_stored_one(workdir, monkeypatch):
    write_user_corpus()
    monkeypatch.setattr(_budget, "_measure_candidate", lambda *_: (0.01, 10))
    monkeypatch.setattr(auto_model, "DENSE_TOKEN_DENSITY", 0)
    add_stage = ModelGraph._add_stage

    def add_released_stage(self, rule_name, arguments, *sources, **inputs):
        if rule_name == "average":
            arguments = arguments | {"may_choose_frontend": False}
        return add_stage(self, rule_name, arguments, *sources, **inputs)

    with monkeypatch.context() as patch:
        patch.setattr(ModelGraph, "_add_stage", add_released_stage)
        stored = build_bundle()
    settings = BundleSettings.read(stored)
    assert settings.model == read_resolved_config(stored).model
    assert settings.model.frontend.hop == 120

    path = stored / "settings.json"
    path.write_text(path.read_text().replace('"hop": 120', '"hop": 160'))
    shutil.rmtree("results/store/runs")
    repaired = build_bundle()
    assert repaired != stored
    assert BundleSettings.read(repaired) == settings
