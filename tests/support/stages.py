"""Plans and runs stages in this process and in the working directory, without Snakemake's start-up."""

import csv
import importlib
import inspect
from pathlib import Path

from voxmake.config.loading import Config
from voxmake.pipeline.planning.names import PLANNED_DATA_ARGUMENT
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.run_links import get_run_link_path
from voxmake.pipeline.planning.run_record import RunRecord, list_input_paths
from voxmake.pipeline.stages._runner import run_stage

from support.models import TINY_MODEL

TINY_RECIPE = {
    "extends": "kathbath",
    "languages": ["hindi"],
    "corpus": {"train_parts": 2},
    "tokens": {"type": "char"},
    "model": TINY_MODEL,
    "train": {"epochs": 2, "batch_s": 4, "buckets": 1},
    "decode": {"beam": 2},
}


def plan_experiment(source, name="changed", language="hindi", **changes):
    recipes = {"tiny": TINY_RECIPE, "changed": {"extends": "tiny", **changes}}
    sources = {"kathbath": str(source), "an4": str(source)}
    return Planner(Config({"sources": sources, "recipes": recipes})).get_experiment(name, language)


def build_stage(experiment, stage):
    """Run `stage` and its dependencies unless their outputs exist. Return its output directory."""
    output_directory = Path(stage.path)
    if not output_directory.exists():
        run = importlib.import_module(f"voxmake.pipeline.stages.{stage.rule_name}").run
        arguments = {
            **stage.settings,
            "output_directory": output_directory,
            "threads": 1,
            "runs_directory": "results/store/runs",
            "run_link": get_run_link_path(stage.path),
        }
        parameters = inspect.signature(run).parameters
        for name, paths in stage.inputs.items():
            inputs = [build_stage(experiment, experiment.store.stages[path]) for path in paths]
            if name in parameters:
                arguments[name] = inputs if parameters[name].annotation == list[Path] else inputs[0]
        names = {*parameters, PLANNED_DATA_ARGUMENT}
        run_stage(run, {name: arguments[name] for name in names & arguments.keys()})
    return output_directory


def build_recorded_stage(experiment, stage, result_directory):
    """As `build_stage`, after recording the stage in `result_directory` as a Snakemake run would."""
    inputs = {path: list_input_paths(planned) for path, planned in experiment.store.stages.items()}
    RunRecord.write(result_directory, {stage.path}, inputs, on_slurm=False)
    return build_stage(experiment, stage)


def read_tsv_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))
