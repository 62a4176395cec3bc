"""Each stage's rule and `run` function agree with its `StageSpec`."""

import re

import pytest
from support import ROOT
from support.snapshots.baselines import get_stage_parameters
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS

# Parameters that say where and how a job runs. The rules supply them, and no hash includes them.
RUNTIME_PARAMETERS = {
    "output_directory",
    "archive",
    "threads",
    "source",
    "runs_directory",
    "is_submitted",
    "run_link",
}


@pytest.fixture(scope="module")
def rule_sources():
    """Map each rule's name to its text."""
    text = "".join(path.read_text() for path in (ROOT / "rules").glob("*.smk"))
    _, *fields = re.split(r"^rule (\w+):$", text, flags=re.MULTILINE)
    return dict(zip(fields[::2], fields[1::2], strict=True))


@pytest.mark.parametrize("stage_name", STAGE_SPECS)
def test_every_stage_parameter_has_a_hash_key(stage_name):
    spec = STAGE_SPECS[stage_name]
    assert get_stage_parameters(stage_name).keys() - RUNTIME_PARAMETERS == {*spec.arguments, *spec.inputs}


@pytest.mark.parametrize("stage_name", STAGE_SPECS)
def test_a_rule_passes_the_declared_inputs_and_the_runtime_parameters(rule_sources, stage_name):
    spec, rule_source = STAGE_SPECS[stage_name], rule_sources[stage_name]
    values = {
        flag.replace("-", "_"): value
        for flag, value in re.findall(r'--([\w-]+) ([^ "]+)', rule_source.partition("shell:")[2])
    }
    # `source` arrives in the JSON of --settings, with the arguments.
    expected_flags = get_stage_parameters(stage_name).keys() - {*spec.arguments, "source"}
    assert values.keys() - {"settings", "log"} == expected_flags
    assert {name: values[name] for name in spec.inputs} == {
        name: f"{{input.{name}:q}}" for name in spec.inputs
    }


@pytest.mark.parametrize("stage_name", STAGE_SPECS)
def test_exactly_the_cluster_rules_have_a_resource_estimate(rule_sources, stage_name):
    is_local = "localrule: True" in rule_sources[stage_name]
    assert (STAGE_SPECS[stage_name].estimate_resources is None) == is_local
