"""Resolves `model.upstream.name: auto` during planning, and records the choice in the store.

A choice depends on the machine, and every later hash depends on the choice. Its record therefore takes
precedence on any machine, so that a training is never repeated because the results have moved.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from voxmake.config.base import compute_hash
from voxmake.config.cluster import ClusterSettings
from voxmake.config.recipe import Recipe
from voxmake.config.upstream_choice import (
    MIN_FINE_TUNING_GPU_GB,
    Machine,
    UpstreamChoice,
    UpstreamRequest,
    choose_upstream,
)
from voxmake.pipeline.planning.data_graph import DataGraph
from voxmake.pipeline.planning.names import STORE
from voxmake.utils.errors import UserError
from voxmake.utils.files import write_text

# One directory for each experiment and request, with a file for each choice, which is named
# `<sequence number>-<utterance count>.json`.
CHOICES_DIRECTORY = Path(STORE, "fingerprints", "upstream-choices")
# A choice is kept until the number of training utterances has changed by this fraction.
MAX_CORPUS_CHANGE = 0.25
NVIDIA_SMI_TIMEOUT_S = 30
# For plans that must not depend on the machine that makes them.
REFERENCE_MACHINE = Machine(core_count=2)


class UpstreamChooser:
    """`get_machine` is called only for a new choice, which is not recorded until `record_choices`."""

    def __init__(self, get_machine: Callable[[], Machine] = lambda: REFERENCE_MACHINE) -> None:
        self._get_machine = get_machine
        self._new_choices: dict[Path, UpstreamChoice] = {}

    def resolve_recipe(self, data: DataGraph) -> Recipe:
        """Return the recipe of `data` with the chosen settings, and print the choice."""
        request = UpstreamRequest.from_recipe(data.recipe)
        directory = CHOICES_DIRECTORY / f"{data.experiment_name}-{compute_hash(request)}"
        try:
            utterance_count = data.count_training_utterances()
        except UserError:  # The corpus cannot be read, which is reported once a target needs it.
            return choose_upstream(request, 0.0, REFERENCE_MACHINE).apply_to(data.recipe)
        if path := _find_record(directory, utterance_count):
            choice = _read_record(path)
            message = f"{choice.description} To choose again, which may train again, delete {path}."
        else:
            path = directory / f"{len(_list_records(directory)):03}-{utterance_count}.json"
            if path not in self._new_choices:
                hours = data.estimate_training_hours()
                self._new_choices[path] = choose_upstream(request, hours, self._get_machine())
            choice = self._new_choices[path]
            message = choice.description
        print(f"{data.experiment_name}: {message}", file=sys.stderr)
        return choice.apply_to(data.recipe)

    def record_choices(self) -> None:
        """Call it before the first job starts, and never in a dry run."""
        for path, choice in self._new_choices.items():
            write_text(path, choice.model_dump_json(indent=2))


def detect_machine(core_count: int | None = None) -> Machine:
    """Describe this machine, of which training may use `core_count` cores, or all."""
    return Machine(core_count or os.cpu_count() or 1, _query_gpu_memory_gb())


def describe_cluster(cluster: ClusterSettings) -> Machine:
    """A cluster's GPUs cannot be queried from its login node, and are assumed to suffice for fine-tuning."""
    return Machine(cluster.cpus_per_gpu, 0.0 if cluster.cpu_only else MIN_FINE_TUNING_GPU_GB)


def _query_gpu_memory_gb() -> float:
    """Return the memory of the smallest GPU, or 0 without one. Planning must not import torch."""
    if os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0.0
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=NVIDIA_SMI_TIMEOUT_S)
        return min(map(float, output.split())) / 1024
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0.0


def _list_records(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*-[0-9]*.json"))


def _find_record(directory: Path, utterance_count: int) -> Path | None:
    """Take the oldest match, so that a later record never changes the plan of an earlier corpus."""
    for path in _list_records(directory):
        if abs(int(path.stem.partition("-")[2]) - utterance_count) <= MAX_CORPUS_CHANGE * utterance_count:
            return path
    return None


def _read_record(path: Path) -> UpstreamChoice:
    try:
        return UpstreamChoice.model_validate_json(path.read_bytes())
    except ValueError:
        raise UserError(
            f"{path} is corrupt. Restore it, or delete it to choose the upstream again."
        ) from None
