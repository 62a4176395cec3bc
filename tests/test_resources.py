"""The resources that jobs request, on a mocked cluster with more node types than the local one has."""

from pathlib import Path

import pytest
from voxmake.config.loading import Config
from voxmake.pipeline.cluster import slurm
from voxmake.pipeline.cluster.check import find_partition_errors
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.resources import ResourceEstimator
from voxmake.utils.errors import UserError

SINFO_OUTPUT = """\
short*|4:00:00|192000+|48|(null)
accel|2-00:00:00|512000|64|gpu:a100:4(S:0-1),shard:16
accel|2-00:00:00|512000|64|gpu:a100-80gb:1
accel|2-00:00:00|256000|32|gpu:v100:2,gpu:t4:1
quick|30:00|3000|2|gpu:1
"""


@pytest.fixture(autouse=True)
def mock_sinfo(monkeypatch, workdir):
    monkeypatch.setattr(slurm, "run_command", lambda *command: SINFO_OUTPUT)
    slurm.list_node_types.cache_clear()
    yield
    slurm.list_node_types.cache_clear()


def plan_kathbath(train=(), **cluster):
    config = Config(
        {
            "sources": {"kathbath": "https://corpus.invalid/"},
            "cluster": cluster,
            "recipes": {"kathbath": {"train": dict(train)}},
        }
    )
    estimator = ResourceEstimator(config.cluster, slurm.list_partition_node_types)
    return Planner(config).get_experiment("kathbath", "urdu"), estimator


def write_sparse_file(path, size):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file:
        file.truncate(size)


def test_gpus_are_counted_for_each_node():
    experiment, estimator = plan_kathbath(
        {"gpus": 4, "nodes": 16}, gpu_partition="accel", gpu_type="a100", account=1234
    )
    placement = estimator.get_placement(experiment.model.train)
    assert (placement["gres"], placement["nodes"], placement["cpus_per_task"]) == ("gpu:a100:4", 16, 32)
    assert estimator.get_placement(experiment.model.labels) == {
        "slurm_account": "1234",
        "qos": None,
        "slurm_partition": None,
    }


def test_runtime_follows_the_input_and_doubles_on_a_retry_up_to_the_partition_limit():
    experiment, estimator = plan_kathbath()
    shard = experiment.data.plan_split("train").shards[0]
    without_input = estimator.estimate_runtime_minutes(shard, 1)
    write_sparse_file(shard.source.location, 85 * 10**9)
    first, second, third = (estimator.estimate_runtime_minutes(shard, attempt) for attempt in (1, 2, 3))
    assert without_input < first < second == pytest.approx(2 * first, abs=1)
    assert third == 240


def test_memory_follows_the_input_and_grows_on_a_retry_up_to_the_node_limit():
    experiment, estimator = plan_kathbath(gpu_partition="quick")
    without_input = estimator.estimate_memory_mb(experiment.model.labels, 1)
    write_sparse_file(f"{experiment.data.plan_split('train').manifest.path}/manifest.parquet", 10**8)
    assert (
        without_input
        < estimator.estimate_memory_mb(experiment.model.labels, 1)
        < estimator.estimate_memory_mb(experiment.model.labels, 2)
    )
    assert (
        estimator.estimate_memory_mb(experiment.model.train, 3),
        estimator.estimate_runtime_minutes(experiment.model.train, 3),
    ) == (2700, 30)


def test_the_estimated_parameter_count_is_close_for_the_published_model():
    assert plan_kathbath()[0].recipe.model.estimate_parameter_count() == pytest.approx(35e6, rel=0.1)


@pytest.mark.parametrize(
    ("cluster", "gpu_count", "expected_error"),
    [
        ({"gpu_partition": "accel,quick", "gpu_type": "a100"}, 4, ""),
        ({}, 0, ""),
        ({}, 1, "short has no GPUs. Set cluster.gpu_partition to one of: accel, quick."),
        ({"gpu_partition": "accel", "gpu_type": "A100"}, 1, "Did you mean 'a100'?"),
        ({"gpu_partition": "accel", "gpu_type": "v100"}, 4, "has at most 2"),
        ({"gpu_partition": "accel", "gpu_type": "a100-80gb"}, 1, "cannot request the GPU type"),
        ({"cpu_partition": "shrt"}, 0, "Did you mean 'short'?"),
    ],
)
def test_cluster_settings_are_validated_against_the_partitions(cluster, gpu_count, expected_error):
    errors = " ".join(find_partition_errors(plan_kathbath(**cluster)[1].cluster, gpu_count))
    assert expected_error in errors
    assert bool(errors) == bool(expected_error)


def test_a_cluster_setting_with_shell_syntax_is_rejected():
    with pytest.raises(UserError, match=r"cluster\.account"):
        plan_kathbath(account="a; b")
