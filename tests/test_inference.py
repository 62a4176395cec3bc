"""Word times, precision, read-ahead and recovery from a lack of memory, tested on the CPU."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.inference import CPU, make_joint_bundle
from support.models import make_noise
from support.multitask import make_multitask_bundle
from torchaudio.functional import forced_align
from voxmake.inference.read_ahead import read_ahead
from voxmake.inference.recognizer import Recognizer
from voxmake.inference.search.greedy import find_best_paths
from voxmake.inference.search.timestamps import align_tokens
from voxmake.utils.errors import UserError

TIMEOUT_S = 10


def compute_torchaudio_spans(log_probs, tokens):
    if not tokens:
        return []
    (path,), (scores,) = forced_align(log_probs[None], torch.tensor([tokens]))
    spans = []
    for token, run in itertools.groupby(range(len(path)), path.tolist().__getitem__):
        frames = list(run)
        if token:
            spans.append((frames[0], frames[-1], pytest.approx(scores[frames].max().exp().item(), rel=1e-5)))
    return spans


@given(
    seed=st.integers(0, 2**16),
    utterances=st.lists(
        st.tuples(st.lists(st.integers(1, 3), max_size=8), st.integers(0, 20)), min_size=1, max_size=4
    ),
)
def test_batched_alignment_equals_torchaudio(seed, utterances):
    token_lists = [tokens for tokens, _ in utterances]
    lengths = [
        max(
            1,
            len(tokens) + sum(first == second for first, second in itertools.pairwise(tokens)) + spare_frames,
        )
        for tokens, spare_frames in utterances
    ]
    logits = 4 * torch.randn(len(lengths), max(lengths), 5, generator=torch.manual_seed(seed))
    log_probs = logits.log_softmax(-1)

    actual = align_tokens(log_probs, torch.tensor(lengths), token_lists)

    for row, (tokens, length) in enumerate(zip(token_lists, lengths, strict=True)):
        assert actual[row] == compute_torchaudio_spans(log_probs[row, :length], tokens)


def test_tokens_with_no_ctc_path_are_spread_evenly():
    log_probs = torch.randn(2, 4, 5, generator=torch.manual_seed(0)).log_softmax(-1)
    too_long, alignable = align_tokens(log_probs, torch.tensor([4, 3]), [[1, 1, 1, 2], [2, 3]])
    assert too_long == [(frame, frame, 0.0) for frame in range(4)]
    assert alignable == compute_torchaudio_spans(log_probs[1, :3], [2, 3])


def test_the_spans_of_a_best_path_equal_its_forced_alignment():
    log_probs = (3 * torch.randn(3, 40, 4, generator=torch.manual_seed(0))).log_softmax(-1)
    for row, path in enumerate(find_best_paths(log_probs, torch.tensor([40, 1, 17]))):
        expected = compute_torchaudio_spans(log_probs[row, : len(path.tokens)], path.to_hypothesis().tokens)
        assert path.to_spans() == expected


def test_half_precision_leaves_the_bundle_in_fp32_and_equals_autocast():
    bundle, waveforms = make_joint_bundle(), make_noise(0.4, 0.9)
    recognizer = Recognizer(bundle, CPU, "bf16")
    actual = recognizer.transcribe(waveforms, beam=3)

    assert recognizer.model.ctc.weight.dtype == torch.bfloat16
    assert {parameter.dtype for parameter in bundle.model.parameters()} == {torch.float32}
    recognizer.loaded = replace(recognizer.loaded, model=bundle.model)
    assert actual == recognizer.transcribe(waveforms, beam=3)


@pytest.mark.parametrize(
    ("make_bundle", "layer", "search"),
    [
        (make_joint_bundle, "encoder.blocks.0.merge", "greedy"),
        (make_joint_bundle, "encoder.blocks.0.merge", "prefix"),
        (make_joint_bundle, "decoder.blocks.0.self_out", "joint"),
        (make_multitask_bundle, "ctc", "greedy"),
    ],
)
def test_an_fp16_overflow_is_an_error_and_not_a_transcript(make_bundle, layer, search):
    bundle, (waveform,) = make_bundle(), make_noise(0.5)
    bundle.model.get_submodule(layer).bias.data[3] = 1e5
    with pytest.raises(UserError, match=r"not a number in fp16\. Use --precision"):
        Recognizer(bundle, CPU, "fp16").transcribe(waveform, search=search)
    assert np.isfinite(Recognizer(bundle, CPU).transcribe(waveform, search=search).alternatives[0].score)


@pytest.fixture
def enable_read_ahead(monkeypatch):
    monkeypatch.setattr("voxmake.inference.read_ahead.get_read_ahead_depth", lambda device: 1)


@pytest.mark.usefixtures("enable_read_ahead")
def test_read_ahead_is_bounded_and_closes_its_source():
    produced, has_read_ahead, is_closed = [], threading.Event(), threading.Event()

    def generate_numbers():
        try:
            for number in itertools.count():
                produced.append(number)
                if number == 3:
                    has_read_ahead.set()
                yield number
        finally:
            is_closed.set()

    numbers = read_ahead(generate_numbers(), CPU)
    assert list(itertools.islice(numbers, 3)) == [0, 1, 2]
    assert has_read_ahead.wait(TIMEOUT_S)
    numbers.close()
    assert is_closed.wait(TIMEOUT_S)
    assert produced == [0, 1, 2, 3]


@pytest.mark.usefixtures("enable_read_ahead")
def test_read_ahead_raises_an_error_at_its_position():
    def generate_then_fail():
        yield 1
        raise UserError("unreadable")

    numbers = read_ahead(generate_then_fail(), CPU)
    assert next(numbers) == 1
    with pytest.raises(UserError, match="unreadable"):
        next(numbers)


@pytest.mark.parametrize("make_bundle", [make_joint_bundle, make_multitask_bundle])
def test_read_ahead_keeps_transcripts_and_errors_in_order(request, make_bundle):
    recognizer, waveforms = Recognizer(make_bundle(), CPU), make_noise(0.5, 9, 0, 0.3, 5, 0)
    expected = list(recognizer.stream(waveforms, search="greedy", batch_s=1))
    request.getfixturevalue("enable_read_ahead")

    assert list(recognizer.stream(waveforms, search="greedy", batch_s=1)) == expected
    assert [bool(transcript.error) for transcript in expected] == [False, False, True, False, False, True]


def test_an_iterator_can_refill_one_buffer():
    recognizer, waveforms = Recognizer(make_joint_bundle(), CPU), make_noise(0.5, 0.5, 0.5)

    def refill_buffer():
        buffer = np.empty_like(waveforms[0])
        for waveform in waveforms:
            buffer[:] = waveform
            yield buffer

    assert recognizer.transcribe(refill_buffer(), search="greedy") == recognizer.transcribe(
        waveforms, search="greedy"
    )


def limit_batch_rows(model, max_rows):
    """Make larger batches run out of memory. Returns the list of all attempted batch sizes."""
    batch_sizes, encode = [], model.encode

    def encode_within_limit(audio, *args, **kwargs):
        batch_sizes.append(len(audio))
        if len(audio) > max_rows:
            raise torch.OutOfMemoryError
        return encode(audio, *args, **kwargs)

    model.encode = encode_within_limit
    return batch_sizes


@pytest.mark.parametrize("make_bundle", [make_joint_bundle, make_multitask_bundle])
def test_a_batch_that_runs_out_of_memory_is_split_and_the_limit_is_kept(make_bundle, caplog):
    recognizer, waveforms = Recognizer(make_bundle(), CPU), make_noise(*[0.5] * 7)
    expected = [transcript.text for transcript in recognizer.transcribe(waveforms, search="prefix", beam=2)]
    batch_sizes = limit_batch_rows(recognizer.model, 2)

    for _ in range(2):
        assert [
            transcript.text for transcript in recognizer.transcribe(waveforms, search="prefix", beam=2)
        ] == expected

    assert batch_sizes == [7, 4, *[2, 2, 2, 1] * 2]
    assert caplog.text.count("reducing batch_s") == 2


def test_a_single_input_that_runs_out_of_memory_is_a_user_error():
    recognizer = Recognizer(make_joint_bundle(), CPU)
    limit_batch_rows(recognizer.model, 0)
    with pytest.raises(UserError, match="single input of 2 s"):
        recognizer.transcribe(make_noise(2, 2))
