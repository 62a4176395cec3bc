"""CTC prefix scores, greedy search and the batched beam search, against naive implementations."""

import itertools
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.models import decode_best_tokens, make_noise, make_peaked_model
from support.reference_search import compute_ctc_prefix_scores, run_reference_search
from voxmake.config.decoding import DecodeSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.search.ctc_prefix import CtcPrefixScorer
from voxmake.inference.search.greedy import greedy_search


def score_extensions(log_probs, labels, frame_count=None):
    """The scores (V,) of each one-token extension of `labels`."""
    lengths = torch.tensor([frame_count or len(log_probs)])
    scorer = CtcPrefixScorer(log_probs[None], lengths, eos_id=log_probs.size(1) - 1)
    for label in labels:
        scorer.advance(torch.tensor([[0]]), torch.tensor([[label]]))
    return scorer.compute_scores()[0, 0]


@given(seed=st.integers(0, 2**16), labels=st.lists(st.integers(1, 2), max_size=4))
def test_prefix_scores_sum_every_path_and_ignore_padding(seed, labels):
    padded_log_probs = torch.randn(8, 4, generator=torch.manual_seed(seed)).log_softmax(-1)
    probs = padded_log_probs[:5].double().exp().numpy()
    prob_by_output = defaultdict(float)
    for path in itertools.product(range(4), repeat=5):
        output = tuple(token for token, _ in itertools.groupby(path) if token)
        prob_by_output[output] += probs[range(5), path].prod()
    prefix_probs = [
        sum(prob for output, prob in prob_by_output.items() if output[: len(labels) + 1] == (*labels, token))
        for token in (1, 2)
    ]

    actual = score_extensions(padded_log_probs, labels, frame_count=5).exp()

    assert actual.tolist() == pytest.approx([0, *prefix_probs, prob_by_output[tuple(labels)]], rel=1e-5)
    reference_score, _ = compute_ctc_prefix_scores(np.log(probs), [*labels, 1])
    assert np.exp(reference_score) == pytest.approx(prefix_probs[0], rel=1e-5)


def test_prefix_scores_stay_exact_over_a_minute_of_peaked_posteriors():
    log_probs = (15 * torch.randn(1500, 30, generator=torch.manual_seed(0))).log_softmax(-1)
    labels = torch.randint(1, 29, (300,))
    expected = -F.ctc_loss(log_probs.double(), labels, (1500,), (300,), reduction="sum")
    torch.testing.assert_close(score_extensions(log_probs, labels.tolist())[-1], expected)


def test_greedy_search_merges_repeats_and_stops_at_the_length():
    paths = torch.tensor([[2, 2, 0, 2, 3, 3, 0, 0], [0, 4, 4, 5, 5, 1, 1, 1]])
    assert greedy_search(F.one_hot(paths).float(), torch.tensor([8, 4])) == [[2, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("vocabulary_size", "beam", "ctc_weight", "length_bonus"),
    [
        (12, 3, 0.3, 0),
        (12, 1, 0.3, 0),
        (5, 8, 0.5, 0),
        (8, 3, 0, 1.5),
        (6, 3, 1, 0),
        (12, 4, 0.3, 2),
        (9, 2, 0.7, -0.5),
    ],
)
@pytest.mark.parametrize("seed", [0, 1, 3])
def test_batched_search_gives_the_reference_tokens(seed, vocabulary_size, beam, ctc_weight, length_bonus):
    model = make_peaked_model(vocabulary_size, seed)
    waveforms = make_noise(0.07, 0.15, 0.3, 0.45, 0.6, 0.9, seed=seed)
    expected = [
        run_reference_search(model, waveform, beam, ctc_weight, length_bonus) for waveform in waveforms
    ]
    assert any(expected)
    for batch_s in (0.01, 1, 100):
        order = random.Random(batch_s).sample(range(len(waveforms)), len(waveforms))
        settings = DecodeSettings(
            beam=beam, ctc_weight=ctc_weight, length_bonus=length_bonus, batch_s=batch_s
        )
        actual = decode_best_tokens(
            model, UtteranceSet.from_arrays([waveforms[index] for index in order]), settings
        )
        assert actual == [expected[index] for index in order]


@pytest.mark.parametrize("search", ["greedy", "joint"])
def test_an_utterance_shorter_than_a_frame_gets_an_empty_hypothesis_and_a_warning(search, caplog):
    model, settings = make_peaked_model(12, seed=0), DecodeSettings(search=search, beam=3)
    waveforms = make_noise(2, 0.04, 2, 2)
    expected = [
        decode_best_tokens(model, UtteranceSet.from_arrays([waveform]), settings)[0] for waveform in waveforms
    ]
    caplog.clear()

    actual = decode_best_tokens(model, UtteranceSet.from_arrays(waveforms, ids=list("abcd")), settings)

    assert actual == expected
    assert [bool(tokens) for tokens in actual] == [True, False, True, True]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "b lasts 40 ms" in caplog.text
