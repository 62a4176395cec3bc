"""Finds the stored outputs of a finished run whose checkpoints the user has deleted.

The `train`, `average` and `train_lm` stages get new hashes whenever data preparation does, even if the run is
the same. They then copy these outputs, so that the training is not repeated.
"""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.run_links import find_run_directory
from voxmake.pipeline.planning.run_record import RunRecord, list_experiment_directories
from voxmake.pipeline.planning.stage import compute_stage_hash, get_rule_name
from voxmake.pipeline.planning.stage_spec import StageSpec
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS

log = logging.getLogger(__name__)

# The input of `average` or `train_lm` that each rule provides. Any other rule provides the `manifest`.
INPUT_BY_RULE = {
    "train": "train_output",
    "tokenizer": "tokenizer",
    "vocabulary": "tokenizer",
    "pretrained": "pretrained",
    "upstream": "upstream",
    "lm_text": "lm_text",
}


def list_run_outputs(rule_name: str, run_name: str) -> list[Path]:
    """List the stored outputs of the `train` or `train_lm` jobs that have finished `run_name`."""
    return [
        path
        for path in sorted(Path(STORE, rule_name).glob("[!.]*"))
        if (run_directory := find_run_directory(str(path))) and run_directory.name == run_name
    ]


def copy_averaged_output(
    rule_name: str, run_outputs: list[Path], parameters: Mapping[str, Any], output_directory: Path
) -> bool:
    """Copy a recorded output of `average` or `train_lm` that has equal arguments. Return whether one exists.

    It must be one of `run_outputs`, or be made from one. `parameters` are those of the stage's `run`.
    """
    spec, run_paths = STAGE_SPECS[rule_name], set(map(str, run_outputs))
    arguments = {name: parameters[name] for name in spec.arguments}
    for record in filter(None, map(RunRecord.read, list_experiment_directories())):
        for path, input_paths in record.inputs.items():
            if (
                get_rule_name(path) == rule_name
                and run_paths.intersection([path, *input_paths])
                and Path(path).exists()
                and path.endswith(compute_stage_hash(spec, arguments, _name_inputs(spec, input_paths)))
            ):
                log.info("The same epochs were already averaged in %s.", path)
                shutil.copytree(path, output_directory, dirs_exist_ok=True, copy_function=shutil.copy)
                return True
    return False


def _name_inputs(spec: StageSpec, input_paths: list[str]) -> dict[str, list[str]]:
    """Invert `list_input_paths`, whose result is all that a record has."""
    inputs: dict[str, list[str]] = {key: [] for key in (*spec.inputs, "pretrained")}
    for path in input_paths:
        inputs[INPUT_BY_RULE.get(get_rule_name(path), "manifest")].append(path)
    if not inputs["tokenizer"]:  # The recipe keeps the tokenizer of `model.from`.
        inputs["tokenizer"].append(inputs["pretrained"].pop())
    return {key: inputs[key] for key in spec.inputs}
