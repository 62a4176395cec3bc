"""N-gram estimation, ARPA files, and decoding with language models."""

import gzip
import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.bundles import save_random_bundle
from support.corpus import make_kathbath_files, write_tree
from support.language import SENTENCES, compute_backoff_log_prob, make_peaked_lm, write_arpa_file
from support.models import SAMPLE_RATE, make_noise, make_peaked_model
from support.reference_search import compute_ctc_prefix_scores
from support.stages import build_stage, plan_experiment, read_tsv_rows
from voxmake.config.data import TokenSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.decode import DecodeOptions, decode_utterances
from voxmake.inference.search.ctc_prefix import collapse_blank_runs
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.search.greedy import greedy_search
from voxmake.inference.search.tune import TrialErrorRates, Tuner
from voxmake.models.bundle import Bundle
from voxmake.models.ngram.arpa import read_arpa
from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.model import BOS_WORD, NgramModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError

CPU = torch.device("cpu")
TEXTS = st.lists(st.lists(st.sampled_from("abcd"), max_size=6), min_size=1, max_size=30)
ARPA = r"""\data\
ngram 1=4
ngram 2=1

\1-grams:
-99 <s> -0.5
-1 </s>
-1 a -0.25
-2 b

\2-grams:
-0.1 <s> a

\end\
"""


@given(TEXTS, st.integers(1, 5))
def test_every_context_has_probabilities_that_sum_to_one(sentences, order):
    model = NgramModel.from_levels(*estimate_ngrams(sentences, order, known_words=["z"]))
    states, vocab_size = torch.arange(len(model.log_probs)), len(model.vocabulary)
    log_probs = model.compute_distributions(states)
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(len(states)))
    torch.testing.assert_close(
        log_probs, model.step(states[:, None].expand(-1, vocab_size), torch.arange(vocab_size))[0]
    )


def test_the_estimate_matches_the_modified_kneser_ney_formula():
    rng = random.Random(0)
    sentences = [rng.choices(range(150), [1 / (index + 1) for index in range(150)], k=6) for _ in range(80)]
    sequences = [["<s>", *map(str, sentence), "</s>"] for sentence in sentences]
    bigram_counts = Counter(pair for sentence in sequences for pair in itertools.pairwise(sentence))
    continuation_counts = Counter(second for _, second in bigram_counts)

    def compute_smoothed_prob(counts, all_counts, word, lower_order_prob):
        frequencies = Counter(all_counts.values())
        ratio = frequencies[1] / (frequencies[1] + 2 * frequencies[2])
        discount = [0, *(k - (k + 1) * ratio * frequencies[k + 1] / frequencies[k] for k in (1, 2, 3))]
        discounted_mass = sum(discount[min(count, 3)] for count in counts.values())
        return (
            counts[word] - discount[min(counts[word], 3)] + discounted_mass * lower_order_prob
        ) / counts.total()

    model = NgramModel.from_levels(*estimate_ngrams((sentence[1:-1] for sentence in sequences), 2))
    for context in ("<s>", "0", "7"):
        successor_counts = Counter(
            {second: count for (first, second), count in bigram_counts.items() if first == context}
        )
        probs = model.compute_distributions(torch.tensor([model.vocabulary.index(context) + 1]))[0].exp()
        for word in ("0", "1", "30", "</s>", "<unk>"):
            expected = compute_smoothed_prob(
                successor_counts,
                bigram_counts,
                word,
                compute_smoothed_prob(
                    continuation_counts, continuation_counts, word, 1 / (len(continuation_counts) + 1)
                ),
            )
            assert probs[model.vocabulary.index(word)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_pruned", [False, True])
def test_scores_follow_the_arpa_file(tmp_path, is_pruned):
    path = write_arpa_file(tmp_path / "lm.arpa", SENTENCES[:200], 4, is_pruned)
    for words in [*SENTENCES[190:230], ["new", "ab"], []]:
        assert read_arpa(path).score_sentences([words])[0] == pytest.approx(
            compute_backoff_log_prob(path, words), abs=1e-4
        )


def test_a_gzipped_arpa_file_with_a_bom_a_preamble_and_crlf_is_read(tmp_path):
    (tmp_path / "lm.GZ").write_bytes(
        gzip.compress(f"\ufeffmade by hand\n\n{ARPA}".replace("\n", "\r\n").encode())
    )
    model = read_arpa(tmp_path / "lm.GZ")
    assert model.score_sentences([["a", "b"]]) == (pytest.approx(-3.35 * math.log(10)), 0)
    assert model.step(torch.tensor(BOS_WORD + 1), torch.tensor(0))[0] < -200


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "data", "not an ARPA file"),
        ("-0.1 <s> a\n\n\\end\\\n", "", "counts 1 2-grams, and it has 0"),
        ("-2 b", "-2,5 b", r"lm\.arpa:9 must hold"),
        ("-1 </s>", "-1", r"lm\.arpa:7 must hold"),
        ("-0.25", "-0.25 0", r"lm\.arpa:8 must hold"),
        ("<s> a", "<s> c", r"lm\.arpa:12 must hold"),
        ("-2 b", "-2 a", "listed twice"),
        ("-2 b", "nan b", "not finite"),
        ("2=1", "2=999999999", "Prune it"),
    ],
)
@pytest.mark.parametrize("block_bytes", [1, 30, 1000])
def test_an_invalid_arpa_file_is_rejected_with_the_reason(
    tmp_path, monkeypatch, block_bytes, old, new, message
):
    monkeypatch.setattr("voxmake.models.ngram.arpa_lines.BLOCK_BYTES", block_bytes)
    (tmp_path / "lm.arpa").write_text(ARPA.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_arpa(tmp_path / "lm.arpa")


def split_into_words(tokens):
    """Group `tokens` so that each word mark starts a group, and drop the groups of a lone word mark."""
    groups = []
    for token in tokens:
        if token.startswith("▁") or not groups:
            groups.append([])
        groups[-1].append(token)
    return [group for group in groups if group != ["▁"]]


@pytest.mark.parametrize("search", ["prefix", "joint"])
@pytest.mark.parametrize(
    ("unit", "vocabulary"), [("token", "▁ a b"), ("word", "▁ a b"), ("word", "▁a ▁b a b")]
)
def test_a_wide_search_with_both_language_models_matches_brute_force(tmp_path, search, unit, vocabulary):
    tokenizer = Tokenizer.from_vocabulary(vocabulary.split(), "char")
    if "▁a" in vocabulary:
        tokenizer = Tokenizer.from_external_model(
            Tokenizer.train(
                [" ".join(sentence) for sentence in SENTENCES] + ["b a"], TokenSettings(type="bpe", size=30)
            ).model,
            vocabulary.split(),
        )
    vocab_size, sentences = (
        len(tokenizer),
        [sentence for sentence in SENTENCES if "c" not in "".join(sentence)],
    )
    units = (
        sentences
        if unit == "word"
        else [tokenizer.encode_as_pieces(" ".join(sentence)) for sentence in sentences]
    )
    path = write_arpa_file(tmp_path / "lm.arpa", units, 3)
    model, lm, ngram = make_peaked_model(vocab_size, seed=1), make_peaked_lm(vocab_size), read_arpa(path)
    with torch.no_grad():
        model.ctc.bias[1] = -50
    settings = DecodeSettings(
        search=search, beam=600, lm_weight=0.2, ngram_weight=0.4, length_bonus=2.5, max_length_ratio=-9
    )
    waveforms = make_noise(0.19, 0.15)
    results = decode_utterances(
        model,
        UtteranceSet.from_arrays(waveforms),
        settings,
        DecodeOptions(5),
        ShallowFusion.from_models(CPU, lm, ngram, tokenizer),
    )

    def score_ngram(token_ids):
        tokens = list(map(tokenizer.get_piece, token_ids))
        if unit == "token":
            return compute_backoff_log_prob(path, tokens)
        word_tokens = split_into_words(["▁", *tokens] if "▁" in vocabulary.split() else tokens)
        # Tokens that precede the first word mark form no word of the n-gram model.
        words = ["".join(group)[1:] if group[0][0] == "▁" else "?" for group in word_tokens]
        unknown_token_count = sum(
            len(group) for group, word in zip(word_tokens, words, strict=True) if word not in ngram.vocabulary
        )
        return compute_backoff_log_prob(path, words) - unknown_token_count * math.log(vocab_size)

    @torch.no_grad()
    def score_hypothesis(token_ids, encoded, encoder_lengths):
        targets, ctc_weight = torch.tensor([*token_ids, vocab_size - 1]), settings.effective_ctc_weight
        ctc_log_probs = model.compute_ctc_log_probs(encoded)[0].double().numpy()
        total = ctc_weight * compute_ctc_prefix_scores(ctc_log_probs, token_ids)[1]
        for weight, logits in (
            (1 - ctc_weight, model.decoder(targets.roll(1)[None], encoded, encoder_lengths)),
            (0.2, lm(targets[None, :-1])),
        ):
            total += weight * logits[0].log_softmax(-1)[range(len(targets)), targets].sum().item()
        return total + 0.4 * score_ngram(token_ids) + 2.5 * len(targets)

    for waveform, (hypotheses, _) in zip(waveforms, results, strict=True):
        encoded, encoder_lengths = model.encode(*UtteranceSet.from_arrays([waveform]).read_padded([0]))
        scored_sequences = [
            (score_hypothesis(list(token_ids), encoded, encoder_lengths), list(token_ids))
            for length in range(encoder_lengths + 1)
            for token_ids in itertools.product(range(2, vocab_size - 1), repeat=length)
        ]
        expected_scores, expected_tokens = zip(*sorted(scored_sequences, reverse=True)[:5], strict=True)
        assert [hypothesis.tokens for hypothesis in hypotheses] == list(expected_tokens)
        assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(expected_scores, abs=1e-3)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=4))
def test_collapsing_blank_runs_keeps_the_best_path(paths):
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, paths)), batch_first=True)
    emissions = (
        (20.0 * torch.nn.functional.one_hot(padded, 4)).log_softmax(-1),
        torch.tensor(list(map(len, paths))),
    )
    collapsed = collapse_blank_runs(*emissions)
    assert greedy_search(*collapsed) == greedy_search(*emissions)
    assert collapsed[1].tolist() == [
        len(path) - sum(pair == (0, 0) for pair in itertools.pairwise(path)) for path in paths
    ]


def test_the_tuner_finds_the_minimum_with_and_without_a_language_model():
    def measure_errors(settings):
        deviations = (
            settings.ngram_weight - 1.3,
            settings.length_bonus - settings.ngram_weight,
            settings.ctc_weight - 0.6,
        )
        return TrialErrorRates(round(10 * np.dot([3, 1, 20], np.square(deviations))), 0)

    best, best_without_lm = Tuner(measure_errors).tune(
        DecodeSettings(), ["ngram_weight", "length_bonus", "ctc_weight"]
    )
    assert (best.ngram_weight, best.length_bonus, best.ctc_weight, best.lm_weight) == (1.3, 1.5, 0.6, 0)
    assert (best_without_lm.ngram_weight, best_without_lm.length_bonus, best_without_lm.ctc_weight) == (
        0,
        0,
        0.6,
    )


def test_a_recipe_trains_both_models_on_added_text_and_decodes_with_tuned_weights(workdir):
    corpus = write_tree(workdir / "corpus", make_kathbath_files())
    (workdir / "more.txt").write_bytes(("\ufeff" + "मेरा  घर\r\n\r\n" * 30 + "नया " * 900).encode())
    lm_settings = {
        "text": ["more.txt"],
        "ngram": {"order": 2, "unit": "word"},
        "transformer": {"embedding": 8, "width": 16, "heads": 2, "ffn_units": 16, "blocks": 1},
        "train": {
            "epochs": 3,
            "batch_tokens": 50,
            "optimizer": {"warmup_steps": 1, "lr": 0.01},
            "average": 2,
        },
    }
    experiment = plan_experiment(corpus, lm=lm_settings, decode={"tune": True})
    directory = build_stage(experiment, experiment.model.bundle)
    bundle = Bundle.load(directory)
    assert "\tमेरा घर\n" in (directory / "ngram.arpa").read_text()
    perplexity = {row["lm"]: float(row["perplexity"]) for row in read_tsv_rows(directory / "perplexity.tsv")}
    valid_sentences = bundle.tokenizer.encode(["किताब है", "घर है"])
    losses = [
        torch.nn.functional.cross_entropy(
            bundle.lm(torch.tensor([tokens]))[0], torch.tensor([*tokens, bundle.lm.eos_id]), reduction="none"
        )
        for tokens in valid_sentences
    ]
    assert perplexity["Transformer"] == pytest.approx(torch.cat(losses).mean().exp().item(), abs=0.01)
    assert perplexity["Transformer"] < len(bundle.tokenizer)
    best, best_without_lm, *others = read_tsv_rows(directory / "tuning.tsv")
    assert (best_without_lm["trial"], best_without_lm["lm_weight"], best_without_lm["ngram_weight"]) == (
        "best without LM",
        "0.00",
        "0.00",
    )
    assert float(best["wer"]) == min(float(row["wer"]) for row in (best, best_without_lm, *others))
    assert bundle.decode_settings.length_bonus == float(best["length_bonus"])
    assert (
        read_tsv_rows(build_stage(experiment, experiment.evaluation.plan_score("valid")) / "cer.tsv")[0][
            "err"
        ]
        == best["cer"]
    )

    (workdir / "more.txt").write_text("घर\nin another\nscript")
    changed = plan_experiment(corpus, lm=lm_settings, decode={"tune": True})
    assert changed.model.train.path == experiment.model.train.path
    with pytest.raises(UserError, match=r"covers only 1 of the 3 lines in more\.txt"):
        build_stage(changed, changed.model.bundle)


def test_transcribe_uses_an_arpa_file_and_rejects_one_in_another_script(workdir, voxmake_command):
    directory = save_random_bundle(workdir / "model", decoder=None)
    soundfile.write("a.wav", make_noise(0.6)[0], SAMPLE_RATE)
    write_arpa_file(workdir / "lm.arpa", [["dab", "bead"]] * 50, 2)
    flags = "--arpa", "lm.arpa", "--ngram-weight", "9"
    assert voxmake_command("transcribe", directory, "a.wav", *flags) == "a\tdab bead\n"
    assert (
        "ngram_weight has no effect"
        in voxmake_command("transcribe", directory, "a.wav", *flags[2:], fails=True)[1]
    )
    write_arpa_file(workdir / "lm.arpa", [["ДАБ", "БЕАД", "БАД", "ЦАБ", "a"]], 2)
    assert "script" in voxmake_command("transcribe", directory, "a.wav", *flags, fails=True)[1]
