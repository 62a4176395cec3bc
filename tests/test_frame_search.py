"""The frame-synchronous prefix search, its lattices, and tuning on them."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.language import compute_backoff_log_prob, write_arpa_file
from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.search.lattice import Lattice
from voxmake.inference.search.tune import LatticeTuner, TrialErrorRates
from voxmake.models.ngram.arpa import read_arpa
from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.host import HostNgram
from voxmake.models.ngram.model import NgramModel
from voxmake.models.ngram.spelling import MAX_ORDER, SpellingModel
from voxmake.text.tokenizer import Tokenizer

SENTENCES = [text.split() for text in ("ab a", "ab ab b", "a b ba", "b", "ab b a", "abb ab")]
PIECES = ["▁", "a", "b", "▁a", "ab"]
TOKENIZER = Tokenizer.from_vocabulary(PIECES, "char")
WEIGHTS = {"ngram_weight": 0.7, "length_bonus": 0.4, "word_bonus": 1.1, "oov_penalty": 2.0}
SETTINGS = DecodeSettings(search="prefix", **WEIGHTS)


def create_search(ngram, tokenizer=TOKENIZER):
    fusion = ShallowFusion.from_models(torch.device("cpu"), None, ngram, tokenizer)
    return fusion.select_frame_search(SETTINGS)


def create_word_search(sentences=SENTENCES, tokenizer=TOKENIZER):
    return create_search(NgramModel.from_levels(*estimate_ngrams(sentences, 3)), tokenizer)


def make_log_probs(*lengths, seed=0):
    """The unknown token and the end token are impossible."""
    generator = torch.Generator().manual_seed(seed)
    rows = [2 * torch.randn(length, len(TOKENIZER), generator=generator) for length in lengths]
    return [logits.index_fill(1, torch.tensor([1, -1]), -math.inf).log_softmax(1) for logits in rows]


def make_frames(rows):
    return FrameCandidates.from_log_probs(*EncoderOutput.from_log_probs(rows)[1:])


def spell_tokens(tokens):
    return "".join(map(TOKENIZER.get_piece, tokens))


def create_text_scorer(path, unit):
    """Score a text from the ARPA file's own lines, and its unknown words with the PyTorch n-gram."""
    vocabulary = sorted({word for sentence in SENTENCES for word in sentence})
    spelling = NgramModel.from_levels(*estimate_ngrams(vocabulary, MAX_ORDER))
    unknown_log_prob = read_arpa(path).log_probs[1].item()

    def score_text(text):
        if unit == "character":
            return WEIGHTS["ngram_weight"] * compute_backoff_log_prob(path, list(text))
        words = text.replace("▁", " ").split()
        log_prob = compute_backoff_log_prob(path, words)
        for word in words:
            if word not in vocabulary:
                log_prob += spelling.score_sentences([word])[0] - unknown_log_prob - WEIGHTS["oov_penalty"]
        return WEIGHTS["ngram_weight"] * log_prob + WEIGHTS["word_bonus"] * len(words)

    return score_text


@pytest.mark.parametrize(("unit", "order"), [("word", 1), ("word", 3), ("character", 3)])
def test_an_unpruned_search_sums_all_alignments_and_tokenizations(tmp_path, monkeypatch, unit, order):
    for module in ("frame_beam", "frame_search"):
        monkeypatch.setattr(f"voxmake.inference.search.{module}.SCORE_MARGIN", 1000.0)
    units = SENTENCES if unit == "word" else ["▁".join(sentence) for sentence in SENTENCES]
    path = write_arpa_file(tmp_path / "lm.arpa", units, order)
    rows, score_text = make_log_probs(4, 1, 3), create_text_scorer(path, unit)
    wide_settings = SETTINGS.model_copy(update={"beam": 10_000})
    results = create_search(read_arpa(path)).run(make_frames(rows), wide_settings, nbest=10_000)
    for log_probs, hypotheses in zip(rows, results, strict=True):
        probs_by_text = defaultdict(float)
        for alignment in itertools.product([0, *range(2, 2 + len(PIECES))], repeat=len(log_probs)):
            tokens = [token for token, _ in itertools.groupby(alignment) if token]
            score = sum(frame[token] for frame, token in zip(log_probs.tolist(), alignment, strict=True))
            probs_by_text[spell_tokens(tokens)] += math.exp(
                score + WEIGHTS["length_bonus"] * (len(tokens) + 1)
            )
        expected = {text: math.log(prob) + score_text(text) for text, prob in probs_by_text.items()}
        assert len(hypotheses) == len(expected)
        assert {spell_tokens(tokens): score for tokens, score in hypotheses} == pytest.approx(
            expected, abs=1e-3
        )
        assert all(better.score > worse.score - 1e-6 for better, worse in itertools.pairwise(hypotheses))


@pytest.mark.parametrize(("beam", "nbest"), [(1, 1), (5, 1), (5, 3)])
def test_a_result_does_not_depend_on_its_batch(beam, nbest):
    search, rows = create_word_search(), make_log_probs(30, 1, 12, 30, 7)
    narrow_settings = SETTINGS.model_copy(update={"beam": beam})
    expected = [search.run(make_frames([row]), narrow_settings, nbest)[0] for row in rows]
    assert search.run(make_frames(rows), narrow_settings, nbest) == expected
    groups = make_frames(rows).split(max_frame_count=30)
    assert len(groups) == 3
    assert [result for group in groups for result in search.run(group, narrow_settings, nbest)] == expected


def test_a_run_of_one_confident_token_is_one_frame():
    paths = [[0, 0, 3, 3, 3, 0, 0, 3, 4, 4], [4]]
    rows = [
        (20.0 * torch.nn.functional.one_hot(torch.tensor(path), len(TOKENIZER))).log_softmax(1)
        for path in paths
    ]
    frames, eos_id = make_frames(rows), len(TOKENIZER) - 1
    assert frames.tokens[:, 0].tolist() == [0, 3, 0, 3, 4, eos_id, 4, eos_id]
    assert frames.lengths.tolist() == [6, 2]


def test_a_nan_reaches_only_its_own_utterance():
    search, rows = create_word_search(), make_log_probs(9, 9)
    rows[0][4] = math.nan
    (corrupt,), valid = search.run(make_frames(rows), SETTINGS)
    assert math.isnan(corrupt.score)
    assert [valid] == search.run(make_frames(rows[1:]), SETTINGS)


def test_the_lookahead_is_the_bigram_probability_of_all_completions():
    ngram = NgramModel.from_levels(*estimate_ngrams(SENTENCES, 2))
    automaton = create_search(ngram).automaton
    closed = DecodeSettings(ngram_weight=1, oov_penalty=100)
    states, total = np.array([automaton.initial_state]), 0.0
    for piece in ("b", "▁", "a"):
        scores, states = automaton.step(states, np.array([2 + PIECES.index(piece)]), closed)
        total += scores[0]
    log_probs, context = ngram.step(torch.tensor([2]), torch.tensor(ngram.vocabulary.index("b")))
    completions = list(map(ngram.vocabulary.index, ("a", "ab", "abb")))
    expected = log_probs + ngram.compute_distributions(context)[0, completions].logsumexp(0)
    assert total + automaton.compute_lookahead(states, closed)[0] == pytest.approx(expected.item(), abs=1e-5)


def test_a_tag_is_scored_as_a_word_only_if_the_ngram_has_it():
    tokenizer = Tokenizer.from_vocabulary(["▁", "a", "b", "[noise]", "[laugh]"], "char")
    search = create_word_search([*SENTENCES, ["[noise]"]], tokenizer)

    def score_text(text):
        states, total = np.array([search.automaton.initial_state]), 0.0
        for token in [*tokenizer.encode([text])[0], search.eos_id]:
            scores, states = search.automaton.step(states, np.array([token]), SETTINGS)
            total += scores[0]
        return total

    assert score_text("ab [laugh] a") == score_text("ab a") > score_text("ab [noise] a")


@settings(max_examples=20)
@given(st.lists(st.lists(st.sampled_from("abc"), max_size=6), min_size=1, max_size=10), st.integers(1, 4))
def test_the_host_ngram_matches_the_pytorch_one(sentences, order):
    model = NgramModel.from_levels(*estimate_ngrams(sentences, order))
    host = HostNgram(model)
    pairs = torch.cartesian_prod(torch.arange(len(model.log_probs)), torch.arange(len(model.vocabulary)))
    states, words = pairs.T.contiguous()
    expected_log_probs, expected_states = model.step(states, words)
    log_probs, next_states = host.step(host.to_contexts(states.numpy()), words.numpy())
    np.testing.assert_allclose(log_probs, expected_log_probs, atol=1e-4)
    np.testing.assert_array_equal(next_states, host.to_contexts(expected_states.numpy()))


def test_a_large_alphabet_gets_a_spelling_model_of_a_lower_order():
    words = [
        "".join(chr(0x4E00 + (7 * index + 3 * offset) % 1500) for offset in range(4)) for index in range(1500)
    ]
    model = SpellingModel(words)
    assert model.log_probs.size < 4_000_000
    np.testing.assert_allclose(np.exp(model.log_probs).sum(1), 1, atol=1e-3)


def test_a_lattice_repeats_its_search_and_follows_other_weights():
    search, frames = create_word_search(), make_frames(make_log_probs(*[25, 3, 14] * 4))
    lattice = Lattice(search, frames, SETTINGS)
    token_lists = lattice.find_best_tokens(SETTINGS)
    assert token_lists == [hypotheses[0].tokens for hypotheses in search.run(frames, SETTINGS)]
    token_counts = [
        sum(map(len, lattice.find_best_tokens(SETTINGS.model_copy(update={"length_bonus": bonus}))))
        for bonus in (-1, SETTINGS.length_bonus, 2)
    ]
    assert token_counts[0] < token_counts[1] < token_counts[2]


@pytest.mark.parametrize(("greedy_wer", "expected_search"), [(11, "prefix"), (10, "greedy")])
def test_automatic_search_is_greedy_unless_the_tuned_ngram_is_better(greedy_wer, expected_search):
    searched = []

    def create_rescorer(center):
        """Like a lattice, it shows no gain far from the weights of its search."""
        searched.append(center)
        return lambda trial: TrialErrorRates(10 + abs(min(trial.word_bonus, center.word_bonus + 1) - 3), 0)

    tuner = LatticeTuner(lambda _: TrialErrorRates(greedy_wer, 0), create_rescorer)
    best, without_lm = tuner.tune(DecodeSettings(search="auto", word_bonus=1), ["ngram_weight", "word_bonus"])
    assert [trial.word_bonus for trial in searched] == [1, 2, 3]
    assert (best.search, without_lm.search) == (expected_search, "greedy")
    assert best == (searched[-1] if expected_search == "prefix" else without_lm)
