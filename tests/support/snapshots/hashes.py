"""The hashes that name stored stages and run directories."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.targets import Targets

from support.snapshots.corpus import USER_RECIPES
from support.stages import build_stage

# Planning identifies a URL by its text, and never connects to it.
SOURCES = {"kathbath": "https://corpus.invalid/", "microsoft": "https://corpus.invalid/microsoft.zip"}
RUN_NAME_STAGES = (
    ("table-plain", "train"),
    ("table-quick", "train"),
    ("table-finetune-lm", "train"),
    ("table-finetune-lm", "train_lm"),
)


def make_config(**recipes):
    return Config({"sources": SOURCES, "recipes": USER_RECIPES | recipes})


def list_experiments(config):
    """List each `recipe/language`, except for templates such as `quick`, which name no corpus."""
    return [
        f"{name}/{language}"
        for name, recipes in config.recipes.items()
        for language, recipe in recipes.items()
        if recipe.corpus.reader != "listed" or recipe.corpus.splits
    ]


def plan_every_stage(config, experiment_name):
    """Return a new planner whose store holds all the stages of `recipe/language`, and no others."""
    planner = Planner(config)
    experiment = planner.get_experiment(*experiment_name.split("/"))
    for test_set in (*experiment.data.test_sets, "valid"):
        experiment.evaluation.plan_score(test_set)
        experiment.evaluation.plan_leakage_check(test_set)
    _ = experiment.evaluation.summary, experiment.evaluation.suspects
    return planner


def compute_stage_hashes(config, experiment_name):
    """Map each stage name to its hash or, with several jobs, to their count and a hash of their paths."""
    planner = plan_every_stage(config, experiment_name)
    paths_by_stage = defaultdict(list)
    for path, stage in sorted(planner.store.stages.items()):
        paths_by_stage[stage.rule_name].append(path)
    hashes = {
        stage_name: paths[0][-16:]
        if len(paths) == 1 and stage_name != "download"
        else f"{len(paths)}:{_hash_lines(paths)}"
        for stage_name, paths in paths_by_stage.items()
    }
    # A published model is up to date only while its `.origin-model` file holds this description.
    recipe, language = experiment_name.split("/")
    description = Targets(planner, force_output=print).describe_model(
        SimpleNamespace(recipe=recipe, lang=language)
    )
    return hashes | {"publish_model": _hash_lines([description])}


class _TrainingReached(Exception):
    pass


def compute_run_name(config, recipe, stage_name):
    """Run the stages up to the start of training, and return the name of the directory under runs/."""
    planner = plan_every_stage(config, f"{recipe}/und")
    stage = next(stage for stage in planner.store.stages.values() if stage.rule_name == stage_name)
    with (
        patch(
            "voxmake.pipeline.stages.train.resolve_config", side_effect=lambda task, requested, *_: requested
        ),
        patch(
            f"voxmake.pipeline.stages.{stage_name}.train_until_finished", side_effect=_TrainingReached
        ) as train,
        suppress(_TrainingReached),
    ):
        build_stage(planner, stage)
    return train.call_args.args[0].run_directory.name


def _hash_lines(lines):
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]
