"""The logic of the static beam search that a GPU replays as a CUDA graph, tested on the CPU."""

import logging

import pytest
import torch
from support.inference import SEARCH_CASES, assert_equal_results, make_search_inputs
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search import beam_search, beams
from voxmake.inference.search.beam_search import BeamSearch, joint_search
from voxmake.inference.search.ctc_prefix import CtcPrefixScorer


class RecordedGraph(TorchDispatchMode):
    """Replays a step as a CUDA graph does: the same operations, with the same tensors and constants."""

    def __init__(self, step):
        super().__init__()
        self.operations = []
        with self:
            step()
        # Recording has run the step, which a capture does not, so it stands for the first replay.
        self.skips_next_replay = True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, output))
        return output

    def __call__(self):
        if self.skips_next_replay:
            self.skips_next_replay = False
            return
        outputs = {}
        for operation, args, kwargs, recorded in self.operations:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda tensor: outputs.get(id(tensor), tensor), (args, kwargs)
            )
            outputs.update(
                zip(map(id, tree_leaves(recorded)), tree_leaves(operation(*args, **kwargs)), strict=True)
            )


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("overrides", "ngram_unit"), SEARCH_CASES)
@pytest.mark.parametrize("drops_finished", [False, True])
def test_a_replayed_search_equals_the_dynamic_one(
    tmp_path, monkeypatch, overrides, ngram_unit, drops_finished
):
    model, encoder_output, fusion = make_search_inputs(ngram_unit, tmp_path)
    arguments = model, encoder_output, DecodeSettings(**overrides), 3, fusion
    expected = BeamSearch(*arguments).run()
    monkeypatch.setattr(beams, "MIN_TOKEN_CAPACITY", 4)
    if drops_finished:
        monkeypatch.setattr(beam_search, "MIN_DROPPED_HYPOTHESES", 1)

    actual = BeamSearch(*arguments, capture=RecordedGraph).run()

    assert_equal_results(actual, expected)
    assert max(len(nbest[0].tokens) for nbest in expected) > beam_search.SYNC_INTERVAL_STEPS


def run_fake_step(search):
    """Fake tensors have no values, so an operation that needs one on the host raises."""
    search.reserve_steps(1)
    search.run_static_step()
    search.reserve_steps(1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        search.run_static_step()


@pytest.mark.parametrize("ngram_unit", ["token", "word"])
def test_a_static_step_has_no_host_synchronisation_or_dynamic_shape(tmp_path, ngram_unit):
    model, encoder_output, fusion = make_search_inputs(ngram_unit, tmp_path)
    arguments = model, encoder_output, DecodeSettings(beam=3), 2, fusion
    search = BeamSearch(*arguments, capture=RecordedGraph)

    run_fake_step(search)

    assert search.beams.scores.shape == (5, 3)
    with pytest.raises((DataDependentOutputException, DynamicOutputShapeException)):
        run_fake_step(BeamSearch(*arguments))


def raise_capture_error(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("failure", [None, "capture error", "host state"])
def test_a_graph_that_fails_its_check_is_not_used(monkeypatch, caplog, failure):
    model, encoder_output, fusion = make_search_inputs()
    arguments = model, encoder_output, DecodeSettings(beam=3), 1, fusion
    if failure == "host state":
        compute_scores = CtcPrefixScorer.compute_scores

        def compute_scores_with_host_counter(scorer):
            scorer.call_count = getattr(scorer, "call_count", 0) + 1
            return compute_scores(scorer) - scorer.call_count

        monkeypatch.setattr(CtcPrefixScorer, "compute_scores", compute_scores_with_host_counter)
    expected = joint_search(*arguments)
    capture = raise_capture_error if failure == "capture error" else RecordedGraph
    monkeypatch.setattr(beam_search, "get_device_capture", lambda device: capture)
    monkeypatch.setattr(beam_search, "_graph_check_results", {})

    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert_equal_results(joint_search(*arguments), expected)

    assert list(beam_search._graph_check_results.values()) == [failure is None]
    assert caplog.text.count("without CUDA graphs") == (failure is not None)
