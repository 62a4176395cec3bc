"""Inference on a GPU gives the same results as on the CPU."""

import pytest
import torch
from support.inference import CPU, SEARCH_CASES, assert_equal_results, make_joint_bundle, make_search_inputs
from support.models import make_noise
from support.multitask import make_multitask_bundle
from voxmake.config.decoding import DecodeSettings
from voxmake.inference.recognizer import Recognizer
from voxmake.inference.search import beam_search
from voxmake.inference.search.beam_search import joint_search
from voxmake.inference.search.ctc_prefix import CtcPrefixScorer
from voxmake.utils.devices import select_device
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
fast_only = pytest.mark.parametrize("uses_fast_paths", ["1"], ids=["fast"], indirect=True)


@pytest.fixture
def gpu(monkeypatch, uses_fast_paths):
    monkeypatch.setattr(beam_search, "_graph_check_results", {})
    return select_device()


@torch.inference_mode()
def run_search(device, settings, ngram_unit=None, directory=None):
    model, encoder_output, fusion = make_search_inputs(ngram_unit, directory, device)
    return joint_search(model, encoder_output, settings, 3, fusion)


@fast_only
@pytest.mark.parametrize(("overrides", "ngram_unit"), SEARCH_CASES)
def test_a_cuda_graph_search_equals_the_cpu_search(gpu, tmp_path, monkeypatch, overrides, ngram_unit):
    monkeypatch.setattr(beam_search, "MIN_DROPPED_HYPOTHESES", 1)
    arguments = DecodeSettings(**overrides), ngram_unit, tmp_path
    assert_equal_results(run_search(gpu, *arguments), run_search(CPU, *arguments))
    assert list(beam_search._graph_check_results.values()) == [True]


@pytest.mark.parametrize(
    ("make_bundle", "search"),
    [
        (make_joint_bundle, "greedy"),
        (make_joint_bundle, "joint"),
        (make_multitask_bundle, "greedy"),
        (make_multitask_bundle, "prefix"),
    ],
)
def test_words_times_and_languages_equal_the_cpus(gpu, make_bundle, search):
    waveforms = make_noise(0.3, 2, 9, 0.9, 5)
    actual, expected = (
        Recognizer(make_bundle(), device).transcribe(
            waveforms, search=search, beam=1 if search == "greedy" else 3, batch_s=8
        )
        for device in (gpu, CPU)
    )
    for actual_transcript, expected_transcript in zip(actual, expected, strict=True):
        assert [word[:3] for word in actual_transcript.words] == [
            word[:3] for word in expected_transcript.words
        ]
        assert actual_transcript.languages == pytest.approx(expected_transcript.languages, abs=1e-3)
    assert any(transcript.words for transcript in expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("make_bundle", "search"), [(make_joint_bundle, "joint"), (make_multitask_bundle, "greedy")]
)
def test_half_precision_scores_are_close_to_fp32(gpu, make_bundle, search, precision):
    actual, expected = (
        Recognizer(make_bundle(), gpu, run_precision).transcribe(
            make_noise(0.9, 2), search=search, beam=1 if search == "greedy" else 4
        )
        for run_precision in (precision, "fp32")
    )
    assert [transcript.alternatives[0].score for transcript in actual] == pytest.approx(
        [transcript.alternatives[0].score for transcript in expected], rel=0.1
    )
    assert all(beam_search._graph_check_results.values())


@fast_only
def test_an_fp16_overflow_in_a_replayed_step_is_an_error(gpu):
    bundle = make_joint_bundle()
    bundle.model.decoder.blocks[0].self_out.bias.data[3] = 1e5
    with pytest.raises(UserError, match="not a number in fp16"):
        Recognizer(bundle, gpu, "fp16").transcribe(make_noise(0.9, 2), beam=4)


def test_a_batch_too_large_for_the_gpu_is_split(gpu, caplog):
    recognizer, waveforms = Recognizer(make_joint_bundle(), gpu), make_noise(*[20] * 60)
    options = {"beam": 3, "max_length_ratio": -12, "batch_s": 1200}
    expected = [transcript.text for transcript in recognizer.transcribe(waveforms, **options)]
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 250e6
    torch.cuda.set_per_process_memory_fraction(
        limit_bytes / torch.cuda.get_device_properties(gpu).total_memory
    )
    try:
        assert [transcript.text for transcript in recognizer.transcribe(waveforms, **options)] == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "reducing batch_s" in caplog.text


@fast_only
def test_a_scorer_that_synchronises_falls_back_and_leaves_the_gpu_usable(gpu, monkeypatch, caplog):
    settings, compute_scores = DecodeSettings(beam=3), CtcPrefixScorer.compute_scores
    expected = run_search(CPU, settings)
    with monkeypatch.context() as patch:
        patch.setattr(CtcPrefixScorer, "compute_scores", lambda scorer: compute_scores(scorer).cpu().to(gpu))
        assert_equal_results(run_search(gpu, settings), expected)
    assert "without CUDA graphs" in caplog.text

    torch.cuda.empty_cache()
    assert torch.rand(4, device=gpu).sum().item() > 0
    beam_search._graph_check_results.clear()
    assert_equal_results(run_search(gpu, settings), expected)
    assert list(beam_search._graph_check_results.values()) == [True]
