"""A planned stage is one job. Its output is stored under a hash of everything that determines its result."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxmake.config.base import Settings, compute_hash
from voxmake.config.training import TrainSettings
from voxmake.pipeline.planning.names import PLANNED_DATA_ARGUMENT, SOURCE_INPUT, STORE
from voxmake.pipeline.planning.stage_spec import StageSpec, select_hashed_values
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS

if TYPE_CHECKING:
    from voxmake.pipeline.planning.external_data import PlannedData


@dataclass(frozen=True)
class Source:
    """Data that a stage reads besides its inputs: an archive, a directory tree or individual files."""

    location: str  # empty for files that the settings name
    fingerprint: str
    producer_paths: tuple[str, ...] = ()  # the outputs that must exist first; none for the user's data
    total_bytes: int = 0  # 0 for an archive, which is measured once it exists
    unavailable_reason: str = ""  # why it cannot be read
    files: tuple[str, ...] = ()  # if it has no location
    planned_data: "PlannedData | None" = None  # None unless it is a local file outside the store

    def get_size_bytes(self) -> int:
        archive_path = Path(self.location)
        return self.total_bytes or (archive_path.stat().st_size if archive_path.is_file() else 0)


@dataclass(frozen=True)
class Stage:
    name: str  # the value of the rule's wildcard, which ends with the hash
    path: str
    inputs: dict[str, list[str]]
    settings: Mapping[str, Any]
    # For resource estimates: the source, and the fraction of it or of the shards that this job processes.
    source: Source | None = None
    input_fraction: float = 1.0

    @property
    def rule_name(self) -> str:
        return get_rule_name(self.path)

    @property
    def spec(self) -> StageSpec:
        return STAGE_SPECS[self.rule_name]

    def get_train_settings(self) -> TrainSettings | None:
        """Return None for a stage that trains nothing."""
        return self.spec.get_train_settings(self.settings) if self.spec.get_train_settings else None

    def serialize_settings(self) -> str:
        return json.dumps(
            self.settings, default=Settings.to_stored, ensure_ascii=False, separators=(",", ":")
        )


StageInputs = Mapping[str, Stage | Sequence[Stage]]


class Store:
    """The stages planned so far, by path."""

    def __init__(self) -> None:
        self.stages: dict[str, Stage] = {}

    def add(
        self,
        rule_name: str,
        name_prefix: str,
        arguments: Mapping[str, Any],
        inputs: StageInputs,
        source: Source | None = None,
        input_fraction: float = 1.0,
    ) -> Stage:
        """Plan a stage at `results/store/<rule_name>/<name_prefix>-<hash>`, or return the one planned there.

        `arguments` and `inputs` must have exactly the keys that the stage's `StageSpec` declares.
        """
        spec = STAGE_SPECS[rule_name]
        input_stages = {key: [value] if isinstance(value, Stage) else value for key, value in inputs.items()}
        input_paths = {key: [stage.path for stage in stages] for key, stages in input_stages.items()}
        stage_hash = compute_stage_hash(spec, arguments, input_paths, source)
        if source and source.location:
            # The job receives the location, but the hash excludes it, so that moving data reruns nothing.
            arguments = {**arguments, "source": source.location}
        if source and source.producer_paths:
            input_paths[SOURCE_INPUT] = list(source.producer_paths)
        if source and source.planned_data:
            arguments = {**arguments, PLANNED_DATA_ARGUMENT: source.planned_data.model_dump()}
        if spec.source_input:
            source = input_stages[spec.source_input][0].source
        name = f"{name_prefix}-{stage_hash}"
        path = f"{STORE}/{rule_name}/{name}"
        return self.stages.setdefault(path, Stage(name, path, input_paths, arguments, source, input_fraction))


def compute_stage_hash(
    spec: StageSpec,
    arguments: Mapping[str, Any],
    input_paths: Mapping[str, list[str]],
    source: Source | None = None,
) -> str:
    return compute_hash(
        spec.name,
        spec.version,
        select_hashed_values(spec.arguments, arguments),
        select_hashed_values(spec.inputs, input_paths),
        source.fingerprint if source else None,
    )


def list_required_programs(stages: Iterable[Stage]) -> list[str]:
    return sorted({program for stage in stages for program in stage.spec.list_programs(stage.settings)})


def get_rule_name(stage_path: str) -> str:
    return stage_path.removeprefix(f"{STORE}/").partition("/")[0]


def get_log_path(stage_path: str, suffix: str = ".log") -> Path:
    return Path(STORE, "logs", stage_path.removeprefix(f"{STORE}/") + suffix)
