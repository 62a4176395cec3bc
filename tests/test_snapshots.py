"""Hashes, commands and weights against the snapshots in tests/released/.

A changed hash orphans users' stored results. `python -m support.snapshots` records additions.
"""

import pytest
from support.snapshots import read_snapshot
from support.snapshots.baselines import describe_baselines
from support.snapshots.commands import describe_commands
from support.snapshots.corpus import write_user_corpus
from support.snapshots.hashes import compute_run_name, compute_stage_hashes, make_config
from support.snapshots.weights import project_weights, summarize_demo, train_short_demo
from support.workflow import run_snakemake
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS

# Scalar kernels or a second thread move a projection by 2e-6, and a 1% higher learning rate by 3e-4.
WEIGHT_TOLERANCE = 2e-5
# In points of WER, for a platform whose rounding differs from the recorded one's.
DEMO_WER_TOLERANCE = 5


@pytest.fixture
def user_corpus(workdir):
    write_user_corpus()


@pytest.mark.usefixtures("user_corpus")
def test_stage_hashes_are_unchanged():
    config, expected = make_config(), read_snapshot("stage-hashes")
    assert {name: compute_stage_hashes(config, name) for name in expected} == expected


def test_every_stage_has_a_recorded_hash():
    recorded_stages = {stage for hashes in read_snapshot("stage-hashes").values() for stage in hashes}
    assert recorded_stages >= STAGE_SPECS.keys()


@pytest.mark.usefixtures("user_corpus")
def test_run_directory_names_are_unchanged():
    config, expected = make_config(), read_snapshot("run-names")
    assert {key: compute_run_name(config, *key.split()) for key in expected} == expected


def test_baselines_are_append_only():
    assert describe_baselines() == read_snapshot("baselines"), (
        "Never edit or remove a baseline. Record a new one with `python -m support.snapshots`, in tests/."
    )


def test_released_commands_and_flags_still_exist():
    actual = describe_commands()
    missing = [
        f"{command} {parameter}"
        for command, parameters in read_snapshot("commands").items()
        for parameter in parameters
        if parameter not in actual.get(command, [])
    ]
    assert missing == []


@pytest.mark.usefixtures("user_corpus")
def test_short_demo_training_gives_the_recorded_weights():
    expected = {
        module: pytest.approx(projections, abs=WEIGHT_TOLERANCE)
        for module, projections in read_snapshot("short-demo-weights").items()
    }
    assert project_weights(train_short_demo()) == expected


@pytest.mark.slow
def test_full_demo_gives_the_recorded_weights(tmp_path):
    run_snakemake(tmp_path, "results/demo/urdu/wer.tsv")
    actual, expected = summarize_demo(tmp_path / "results"), read_snapshot("demo")
    assert actual["wer"] == pytest.approx(expected["wer"], abs=DEMO_WER_TOLERANCE)
    if actual["platform"] == expected["platform"]:
        assert actual == expected
