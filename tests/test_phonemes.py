"""Grapheme-to-phoneme conversion, as a command and in a recipe."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import make_kathbath_files, make_m4a, make_split_files, make_valid_utterances, write_tree
from support.stages import build_stage, plan_experiment, read_tsv_rows
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import PhonemeSettings
from voxmake.text import phonemes
from voxmake.text.phonemes import phonemize
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table

ENGLISH = PhonemeSettings(espeak="en-us")


@pytest.mark.parametrize("workers", [1, 4])
def test_empty_text_does_not_misalign_the_output(workdir, voxmake_command, monkeypatch, workers):
    monkeypatch.setattr(phonemes, "TEXT_CHUNK_SIZE", 1)
    (workdir / "text").write_text("a one\nb\nc three\nd ...\n")
    assert voxmake_command("phonemize", "text", "--workers", workers) == "a\twˈʌn\nb\t\nc\tθɹˈiː\nd\t...\n"
    assert "text:2: b has no text" in voxmake_command.errors


def test_workers_do_not_deadlock_on_a_garbage_collected_espeak():
    script = """
import gc, os, signal
from voxmake.config.data import PhonemeSettings
from voxmake.text.phonemes import create_pronouncer, phonemize

gc.disable()
os.register_at_fork(after_in_child=lambda: (signal.alarm(20), gc.collect()))
english = PhonemeSettings(espeak="en-us")
create_pronouncer(english)
create_pronouncer.cache_clear()
print(len(phonemize(map(str, range(200)), english, workers=2)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "200\n"


def test_language_switch_is_flagged_and_leaves_no_marker():
    mixed, monolingual = "मेरा laptop नया है", "मेरा घर नया है।"
    pronunciations = phonemize([mixed, monolingual], PhonemeSettings(espeak="hi"))
    assert (pronunciations[mixed].has_switched, pronunciations[monolingual].has_switched) == (True, False)
    assert not set("()") & set(pronunciations[mixed].phonemes)
    assert pronunciations[monolingual].phonemes.endswith("।")
    assert len(pronunciations[mixed].phonemes.split()) == 4


@given(st.lists(st.lists(st.sampled_from(["the", "a", "read", "1.5", ",", "?!", '"', "(so)", "Dr.", "नया"]))))
def test_pronunciation_does_not_depend_on_other_texts(sentences):
    texts = [" ".join(words) for words in sentences]
    assert phonemize(texts, ENGLISH) == {text: phonemize([text], ENGLISH)[text] for text in reversed(texts)}


def test_dictionary_keeps_punctuation_and_reports_unknown_words(workdir, voxmake_command):
    lines = [
        "\ufeff;;; a title",
        "READ  R IY1 D",
        "READ(2)  R EH1 D",
        "",
        "don't\t0.9\td oʊ n t",
        "US j u ɛ s",
        "us 1 ʌ s",
        "read on\t1e-05\tɹ iː d ɒ n",
    ]
    (workdir / "words").write_text("\r\n".join(lines))
    (workdir / "text").write_text('a "Read, don’t!" — us US\nb read this.\n')
    assert (
        voxmake_command("phonemize", "text", "--dictionary", "words")
        == 'a\t"RIY1D, doʊnt!" — ʌs juɛs\nb\tRIY1D this.\n'
    )
    assert "text:2: the dictionary lacks this" in voxmake_command.errors


def test_user_function_is_called_and_invalid_options_are_reported(workdir, voxmake_command):
    (workdir / "custom.py").write_text("def reverse(text): return list(text[::-1])\ndef fail(text): return 1")
    (workdir / "text").write_text("a abc\n")
    assert voxmake_command("phonemize", "text", "--function", "custom.py:reverse") == "a\tc b a\n"
    assert voxmake_command("phonemize", "text", "--function", "string:capwords") == "a\tAbc\n"
    for flags, message in {
        ("--function", "custom.py:fail"): "failed on 'abc'",
        ("--function", "custom.py:missing"): "cannot be loaded",
        ("--lang", "en-usa"): "Did you mean 'en-us'",
    }.items():
        assert message in voxmake_command("phonemize", "text", *flags, fails=True)[1]


def test_recipe_keeps_the_spelling_and_records_the_pronouncer(workdir):
    utterances = make_valid_utterances(8) | {"1-1-f.m4a": (make_m4a(2), "मेरा laptop")}
    files = make_kathbath_files() | make_split_files("kb_data_clean_m4a/hindi/train", utterances)
    plan = plan_experiment(
        write_tree(workdir / "corpus", files), phonemes={"espeak": "hi"}, tokens={"type": "word"}
    )
    manifest_directory = build_stage(plan, plan.data.plan_split("train").manifest)
    row = read_table(manifest_directory / "manifest.parquet").set_index("id").loc["1-1-f"]
    assert (row["original"], row["text"][:2]) == ("मेरा laptop", "mˌ")
    data_rows = read_tsv_rows(build_stage(plan, plan.evaluation.summary) / "data.tsv")
    assert [row["language_switches"] for row in data_rows[:2]] == ["1", "0"]
    notes = (build_stage(plan, plan.evaluation.plan_score("test")) / "notes.txt").read_text()
    assert "phonemes by eSpeak NG 1." in notes
    assert BundleSettings.read(build_stage(plan, plan.model.bundle)).phonemes.startswith("eSpeak NG 1.")


def test_dictionary_is_hashed_by_content_and_drops_no_test_utterance(workdir):
    corpus = write_tree(workdir / "corpus", make_kathbath_files())

    def plan_with_dictionary(name, words):
        (workdir / name).write_text(
            "".join(f"{word} p {index}\n" for index, word in enumerate(words.split()))
        )
        return plan_experiment(corpus, phonemes={"dictionary": name})

    plan = plan_with_dictionary("a", "किताब पानी नया है मेरा")
    assert (
        plan_with_dictionary("b", "किताब पानी नया है मेरा").evaluation.summary.path
        == plan.evaluation.summary.path
    )
    summary_directory = build_stage(plan, plan.evaluation.summary)
    counts = {row["split"]: row["utterances"] for row in read_tsv_rows(summary_directory / "data.tsv")}
    assert (counts["train"], counts["test"]) == ("6", "2")
    assert read_tsv_rows(summary_directory / "rejected.tsv")[0]["reason"] == "the dictionary lacks घर"
    incomplete_plan = plan_with_dictionary("c", "घर")
    with pytest.raises(UserError, match="8 of 8 train utterances cannot be pronounced"):
        build_stage(incomplete_plan, incomplete_plan.evaluation.summary)
