"""`voxmake benchmark`, on tiny models."""

import json
import re

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support.models import TINY_MODEL, make_tone_dataset
from support.multitask import MULTITASK_MODEL
from support.training import make_trainer
from voxmake.cli.benchmark import hardware, measurements, report
from voxmake.data.batching import RankBatch
from voxmake.data.speech_dataset import create_waveform_split
from voxmake.data.transport import BatchRing
from voxmake.training import profiling

RECIPES = {
    "tiny": {
        "extends": "kathbath",
        "model": TINY_MODEL,
        "train": {"batch_s": 12, "buckets": 1},
        "decode": {"beam": 2},
    },
    "tiny-multitask": {
        "extends": "an4-owsm",
        "model": MULTITASK_MODEL | {"multitask": MULTITASK_MODEL["multitask"] | {"window_s": 4}},
        "tasks": {"window_s": 4},
        "tokens": {"type": "unigram", "size": 30},
        "train": {"batch_s": 8},
    },
}


@pytest.fixture
def run_benchmark(workdir, voxmake_command, monkeypatch):
    monkeypatch.setattr(measurements, "DISTINCT_UTTERANCES", 4)
    monkeypatch.setattr(measurements, "CORPUS_UTTERANCES", 8)
    monkeypatch.setitem(hardware.MATRIX_SIZES, "cpu", 128)
    (workdir / "site.yaml").write_text(yaml.safe_dump({"recipes": RECIPES}))
    options = "--configfile", "site.yaml", "--seconds", "0", "--device", "cpu"
    return lambda *arguments, **keywords: voxmake_command("benchmark", *arguments, *options, **keywords)


@pytest.mark.parametrize("experiment", ["tiny/urdu", "tiny-multitask"])
def test_it_prints_each_figure_and_writes_traces(run_benchmark, workdir, experiment):
    output = run_benchmark(experiment, "--profile", "traces")
    for label, count in {
        "throughput": 2,
        "device busy": 2,
        "peak memory": 2,
        "fraction of matrix peak": 1,
    }.items():
        values = re.findall(rf"{label} +([\d,.]+)", output)
        assert len(values) == count and all(float(value.replace(",", "")) > 0 for value in values)
    for name, operator in (("training", "Optimizer.step"), ("decoding", "aten::stft")):
        events = json.loads((workdir / f"traces/{name}.json").read_text())["traceEvents"]
        assert any(event["name"].startswith(operator) for event in events)


@pytest.mark.parametrize(
    ("experiment", "message"),
    [("quick", "depends on its corpus"), ("an4-wav2vec2", "model.upstream"), ("kathbth", "mean 'kathbath'")],
)
def test_it_refuses_a_recipe_whose_model_it_cannot_build(run_benchmark, experiment, message):
    _, errors = run_benchmark(experiment, fails=True)
    assert message in errors


def test_it_refuses_a_model_that_does_not_fit_in_memory(run_benchmark, monkeypatch):
    monkeypatch.setattr(report, "TRAINING_BYTES_PER_PARAMETER", 10**12)
    _, errors = run_benchmark("tiny", fails=True)
    assert "Use a GPU, or a smaller recipe" in errors


def test_it_counts_the_operations_of_products_and_of_attention():
    x = torch.ones(1, 2, 10, 8)
    assert hardware.count_flops(lambda: x @ x.mT) == 2 * 2 * 10 * 10 * 8
    assert hardware.count_flops(lambda: torch.nn.functional.scaled_dot_product_attention(x, x, x)) == 6400


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10))))
def test_busy_time_counts_overlapping_kernels_once(kernels):
    intervals = [(start, start + duration) for start, duration in kernels]
    assert hardware.measure_union(intervals) == len({tick for pair in intervals for tick in range(*pair)})


def test_train_profile_writes_a_trace_of_a_few_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(profiling, "SKIPPED_STEP_COUNT", 2)
    make_trainer(tmp_path, profile=True, batch_s=1, epochs=1, max_steps=7).train()
    events = json.loads((tmp_path / profiling.TRACE_FILE).read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == profiling.TRACED_STEP_COUNT


def test_a_batch_survives_the_shared_memory_ring():
    utterances, ring = make_tone_dataset(5), BatchRing(slot_count=2)
    batches = [
        create_waveform_split(utterances, [0.9, 1.1]).read_batch(
            RankBatch(np.arange(count), count + 1, 2 * utterances.sample_counts.max())
        )
        for count in (5, 1)
    ]
    packed = [ring.pack_batch(index, batch) for index, batch in enumerate(batches)]
    unpacked = [ring.unpack_batch(batch) for batch in packed]
    ring.pack_batch(2, batches[1])  # reuses the first slot
    for actual, expected in zip(unpacked, batches, strict=True):
        assert actual.flatten()[0] == expected.flatten()[0]
        torch.testing.assert_close(actual.get_tensors(), expected.get_tensors(), atol=0, rtol=0)
