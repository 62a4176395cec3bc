"""Alignments and error rates, checked against jiwer and sclite."""

import random
import re
import shutil
import subprocess
from functools import cache

import jiwer
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_data_path, require_dependency
from support.bundles import save_bundle
from support.models import make_tiny_model
from support.stages import read_tsv_rows
from voxmake.config.data import TextSettings, TokenSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.data.manifest import NO_AUDIO
from voxmake.evaluation.results.tables import join_tables, publish_table
from voxmake.evaluation.scoring.alignment_text import format_alignment
from voxmake.evaluation.scoring.clusters import Clusters
from voxmake.evaluation.scoring.errors import align_all, align_sequences
from voxmake.evaluation.scoring.rates import compute_rates, count_errors
from voxmake.evaluation.scoring.words import BATCH_SIZE, align_words
from voxmake.pipeline.stages import score
from voxmake.text.clean import clean_text
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.tables import write_table
from voxmake.utils.tsv import read_tsv_cells, write_tsv


def summarize_error_rates(alignments):
    clusters = Clusters.from_utterances(list(map(str, range(len(alignments)))))
    return compute_rates("test", count_errors(alignments), clusters)


def run_score_stage(directory, references, hypotheses, language="und", lowercase=False):
    """Run the score stage, and return its row for each metric."""
    settings = TextSettings(lowercase=lowercase)
    references = {key: clean_text(text, settings, language) for key, text in references.items()}
    tokenizer = Tokenizer.train(list(references.values()), TokenSettings(type="char"))
    model = save_bundle(directory / "model", make_tiny_model(len(tokenizer)), tokenizer)
    for name, texts in (("manifest", references), ("hypotheses", hypotheses)):
        table = pd.DataFrame({"id": list(texts), "text": list(texts.values()), "speaker": "", **NO_AUDIO})
        write_table(table, directory / f"{name}.parquet")
    score.run(
        model, directory, [directory], [], "test", language, False, settings, DecodeSettings(), directory
    )
    return {metric: read_tsv_rows(directory / f"{metric}.tsv")[0] for metric in ("wer", "cer", "ter")}


def count_sclite_errors(directory, references, hypotheses):
    sctk = require_dependency(shutil.which("sctk"), "sclite, from Debian's package sctk")
    for name, texts in (("ref", references), ("hyp", hypotheses)):
        lines = [f"{texts[key]} (s-{index})\n" for index, key in enumerate(references)]
        (directory / name).write_text("".join(lines), encoding="utf-8")
    command = [sctk, "sclite", "-r", "ref", "trn", "-h", "hyp", "trn", "-i", "rm", "-o", "rsum", "stdout"]
    report = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    _, words, _, _, _, _, errors, sentence_errors = map(
        int, re.findall(r"\d+", re.search(r"\| Sum .*", report)[0])
    )
    return words, errors, sentence_errors


def count_voxmake_errors(references, hypotheses):
    """Return the numbers of reference words, word errors and utterances with errors."""
    alignments = align_all(references, hypotheses, str.split).values()
    rates = summarize_error_rates(alignments)
    return rates.units, round(rates.err * rates.units / 100), round(rates.sent_err * rates.sentences / 100)


def test_vowel_sign_differences_count_as_errors(tmp_path):
    wer = run_score_stage(tmp_path, {"u": "किताब"}, {"u": "कातिब"})["wer"]
    assert (wer["units"], wer["sub"], wer["err"]) == ("1", "100.00", "100.00")


@pytest.mark.parametrize(
    ("text", "equivalent_text"),
    [("\u095b\u0930\u093e", "\u091c\u093c\u0930\u093e"), ("\u0b95\u0bca", "\u0b95\u0bc6\u0bbe")],
)
def test_canonically_equivalent_texts_have_no_errors(tmp_path, text, equivalent_text):
    for name, reference, hypothesis in (
        ("forward", text, equivalent_text),
        ("backward", equivalent_text, text),
    ):
        scores = run_score_stage(tmp_path / name, {"u": reference}, {"u": hypothesis})
        assert {row["err"] for row in scores.values()} == {"0.00"}
    tokenizer = Tokenizer.load(tmp_path / "backward" / "model")
    first, second = tokenizer.encode([clean_text(form, TextSettings()) for form in (text, equivalent_text)])
    assert first == second


def test_empty_references_and_missing_hypotheses_are_scored(tmp_path, caplog):
    tables = run_score_stage(
        tmp_path, {"u1": "a b c d", "u2": "", "u3": "e f g h"}, {"u1": "a b c d", "u2": "x y"}
    )
    assert " ".join(tables["wer"]) == "testset sentences units corr sub del ins err sent_err err_low err_high"
    assert " ".join(list(tables["wer"].values())[:9]) == "test 3 8 50.00 0.00 50.00 25.00 75.00 66.67"
    assert tables["cer"]["units"] == "14"
    assert "u3" in caplog.text
    assert re.search("id: u3 .* missing", (tmp_path / "errors.txt").read_text())
    assert (tmp_path / "hyp.txt").read_text() == "u1 a b c d\nu2 x y\nu3\n"


@given(st.text("ab ", max_size=8), st.text("ab ", max_size=8))
def test_alignment_has_minimum_edit_distance_and_covers_both_texts(reference, hypothesis):
    @cache
    def edit_distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(
            edit_distance(a[1:], b) + 1,
            edit_distance(a, b[1:]) + 1,
            edit_distance(a[1:], b[1:]) + (a[0] != b[0]),
        )

    alignment = align_sequences(list(reference), list(hypothesis))
    assert alignment.error_count == edit_distance(reference, hypothesis)
    assert len(alignment.steps.replace("I", "")) == len(reference)
    assert len(alignment.steps.replace("D", "")) == len(hypothesis)


@given(*[st.lists(st.sampled_from(["a", "b", "ab", "ba"]), max_size=10)] * 2)
def test_alignment_ties_are_broken_as_in_jiwer(reference, hypothesis):
    (chunks,) = jiwer.process_words(" ".join(reference), " ".join(hypothesis)).alignments
    letters = {"equal": "C", "substitute": "S", "delete": "D", "insert": "I"}
    assert align_sequences(reference, hypothesis).steps == "".join(
        letters[chunk.type]
        * max(chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx)
        for chunk in chunks
    )


@pytest.mark.parametrize("model", ["conformer", "ebranchformer"])
def test_totals_match_sclite_on_real_hypotheses(tmp_path, model):
    references, hypotheses = (
        {
            name: " ".join(words)
            for name, *words in map(str.split, get_data_path(f"espnet-an4/{file}").read_text().splitlines())
        }
        for file in ("conformer.greedy.txt", f"{model}.joint.txt")
    )
    assert count_voxmake_errors(references, hypotheses) == count_sclite_errors(
        tmp_path, references, hypotheses
    )


def test_totals_match_sclite_on_hindi_with_random_errors(tmp_path):
    rng = random.Random(0)
    words = [first + second for first in "कखगघचजटडतदनपबमरलसह" for second in "ािीुेो"]
    references = {index: " ".join(rng.choices(words, k=rng.randint(1, 15))) for index in range(300)}
    hypotheses = {
        index: " ".join(
            rng.choices([word, "", rng.choice(words), f"{word} {rng.choice(words)}"], [85, 4, 8, 3])[0]
            for word in text.split()
        )
        for index, text in references.items()
    }
    assert count_voxmake_errors(references, hypotheses) == count_sclite_errors(
        tmp_path, references, hypotheses
    )


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected_voxmake", "expected_sclite"),
    [("a b c x y", "x y d e f", 5, 6), ("Delhi", "delhi", 1, 0)],
)
def test_documented_differences_from_sclite(
    tmp_path, reference, hypothesis, expected_voxmake, expected_sclite
):
    texts = {"u": reference}, {"u": hypothesis}
    assert (count_voxmake_errors(*texts)[1], count_sclite_errors(tmp_path, *texts)[1]) == (
        expected_voxmake,
        expected_sclite,
    )


def test_interval_is_binomial_for_one_word_utterances():
    rates = summarize_error_rates(
        [align_sequences(["a"], ["b" if index < 200 else "a"]) for index in range(1000)]
    )
    margin = 196 * (0.2 * 0.8 / 1000) ** 0.5
    assert (rates.err_low, rates.err, rates.err_high) == pytest.approx(
        (20 - margin, 20, 20 + margin), abs=0.25
    )


@given(st.lists(st.tuples(st.text("ab \t", max_size=12), st.none() | st.text("ab \t", max_size=12))))
def test_jiwer_alignments_equal_those_of_the_score_command(pairs):
    # Repeated, so that the utterances fill several batches.
    pairs = dict(enumerate(pairs * BATCH_SIZE))
    references = {str(index): reference for index, (reference, _) in pairs.items()}
    hypotheses = {
        str(index): hypothesis for index, (_, hypothesis) in pairs.items() if hypothesis is not None
    }
    expected = align_all(references, hypotheses, str.split)
    assert list(align_words(references, hypotheses).items()) == list(expected.items())


@pytest.mark.parametrize("language", ["zh", "und"])
def test_the_score_stage_counts_characters_in_an_unspaced_script(tmp_path, language):
    tables = run_score_stage(
        tmp_path, {"u": "今天天气很好我们去公园吧"}, {"u": "今天天气很好 我们去学校吧"}, language
    )
    assert [(tables[metric]["units"], tables[metric]["err"]) for metric in ("wer", "cer")] == [
        ("12", "16.67")
    ] * 2
    assert "scored in characters" in (tmp_path / "notes.txt").read_text()


def test_the_score_stage_folds_case_and_typography_but_publishes_the_text(tmp_path):
    tables = run_score_stage(tmp_path, {"u": "İzmir’de Irmak"}, {"u": "izmir'de IRMAK"}, "tr", lowercase=True)
    assert tables["wer"]["err"] == tables["cer"]["err"] == "0.00"
    assert (tmp_path / "ref.txt").read_text() == "u izmir’de ırmak\n"


def test_wide_characters_occupy_two_columns():
    assert format_alignment("u", align_sequences("你好", "你a")).splitlines()[1:] == [
        "ref: 你 好",
        "hyp: 你 a",
        "err:    S",
    ]


def test_formatted_alignment_has_aligned_columns():
    assert format_alignment(
        "u", align_sequences(["one", "two", "three", "go"], ["two", "tree", "go", "on"])
    ).splitlines() == [
        "id: u  C=2 S=1 D=1 I=1",
        "ref: one two three go ***",
        "hyp: *** two tree  go on",
        "err: D       S        I",
    ]


def test_write_tsv_escapes_formulas_and_quotes_tabs(tmp_path):
    write_tsv(pd.DataFrame({"id": ["=1+1", "@x", "a\tb"], "n": [-1.0, 2.0, 3.0]}), tmp_path / "t.tsv")
    assert [tuple(row.values()) for row in read_tsv_rows(tmp_path / "t.tsv")] == [
        ("'=1+1", "-1.00"),
        ("'@x", "2.00"),
        ("a\tb", "3.00"),
    ]


def test_joined_tables_preserve_quoted_cells(tmp_path):
    cell = 'a\tb\n"c"'
    directories = [tmp_path / "hindi", tmp_path / "urdu"]
    for directory in directories:
        write_tsv(pd.DataFrame({"testset": [cell], "err": [1.5]}), directory / "wer.tsv")
    publish_table(join_tables(directories, "wer.tsv", "lang"), tmp_path / "wer.tsv")
    assert read_tsv_cells(tmp_path / "wer.tsv") == [
        ["lang", "testset", "err"],
        ["hindi", cell, "1.50"],
        ["urdu", cell, "1.50"],
    ]
