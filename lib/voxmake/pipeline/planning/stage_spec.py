"""The types with which `stage_specs.py` declares a stage."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from voxmake.config.baselines import NO_BASELINE
from voxmake.config.training import TrainSettings
from voxmake.pipeline.planning.resource_estimates import ResourceEstimate, Workload

Arguments = Mapping[str, Any]

# When `voxmake clean --delete` removes a stage's output:
#   unreferenced: once no published or requested result depends on it
#   consumed:     also once every stage that reads it has finished
#   on_request:   if it is unreferenced and the user names it
#   never:        not at all
CleanupPolicy = Literal["unreferenced", "consumed", "on_request", "never"]


class HashKey(NamedTuple):
    """How one parameter of a stage's `run` function enters the stage's hash."""

    serialized_name: str | None = None  # None for the parameter's Python name
    baseline: Any = NO_BASELINE  # the value at which the hash omits the parameter
    # The stage uses this parameter only if that one differs from its baseline, and it is hashed only then.
    only_with: str | None = None
    is_hashed: bool = True


@dataclass(frozen=True, kw_only=True)
class StageSpec:
    """Everything that the planner, the scheduler and `voxmake clean` know about one stage.

    Attributes:
        name: The name of its rule, of its module in `voxmake.pipeline.stages` and of its store directory.
        version: Part of the hash. Raise it when the same arguments and inputs would give another result.
        arguments: The parameters of `run` that are passed as JSON.
        inputs: The parameters of `run` that receive the output directories of other stages.
        estimate_resources: Gives a cluster job's memory and runtime. None for a local rule.
        uses_gpu: Whether a cluster job requests GPUs.
        get_train_settings: For a training stage, gives the settings with its GPU and node counts.
        list_programs: Gives the system programs that the job runs.
        unsized_inputs: Inputs whose size on disk does not count towards the job's `Workload`.
        source_input: The input whose `Source` this stage inherits, to be sized by it.
        has_temporary_input: Whether it reads an output that its rule marks as `temp`.
        may_be_unneeded: Whether it can be in the job graph without an output, though no job needs one.
        cleanup: When `voxmake clean` may delete its output.
    """

    name: str
    version: int
    arguments: Mapping[str, HashKey] = field(default_factory=dict)
    inputs: Mapping[str, HashKey] = field(default_factory=dict)
    estimate_resources: Callable[[Workload], ResourceEstimate] | None = None
    uses_gpu: bool = False
    get_train_settings: Callable[[Arguments], TrainSettings] | None = None
    list_programs: Callable[[Arguments], list[str]] = lambda arguments: []
    unsized_inputs: tuple[str, ...] = ()
    source_input: str | None = None
    has_temporary_input: bool = False
    may_be_unneeded: bool = False
    cleanup: CleanupPolicy = "unreferenced"


def make_hash_keys(*always_hashed: str, **custom_keys: HashKey) -> dict[str, HashKey]:
    """Map parameter names to keys. Those in `always_hashed` have no baseline and no other serialized name."""
    return dict.fromkeys(always_hashed, HashKey()) | custom_keys


def select_hashed_values(keys: Mapping[str, HashKey], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `values` that enter the hash, under their serialized names.

    `values` must hold every parameter in `keys`, so that no default of a `run` function decides a result.
    """
    if values.keys() != keys.keys():
        raise ValueError(
            f"The planned parameters are {sorted(values)}, but the StageSpec has {sorted(keys)}."
        )

    def differs_from_baseline(name: str) -> bool:
        return keys[name].baseline is NO_BASELINE or values[name] != keys[name].baseline

    def is_selected(name: str) -> bool:
        key = keys[name]
        is_used = key.only_with is None or differs_from_baseline(key.only_with)
        return key.is_hashed and is_used and differs_from_baseline(name)

    return {key.serialized_name or name: values[name] for name, key in keys.items() if is_selected(name)}
