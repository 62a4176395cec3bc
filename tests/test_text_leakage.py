"""Held-out sentences in `lm.text`, and language-aware cleaning of training text."""

from pathlib import Path

import pandas as pd
import pytest
from support.snapshots.corpus import write_user_corpus
from support.snapshots.hashes import make_config
from support.stages import build_stage
from voxmake.config.data import TextSettings
from voxmake.data.lm_text import read_sentences
from voxmake.data.text_leakage import HeldOutFilter
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.stages.score import _describe_lm_leakage
from voxmake.text.clean import clean_text
from voxmake.utils.tables import read_table

LONG_SENTENCE = "the minister said that all the roads will be open again before the end of june"
HELD_OUT_TEXTS = [
    "yes",
    "go left",
    "we don't sell tea on sundays",
    LONG_SENTENCE,
    "今天天气很好我们去公园",
    "",
]


@pytest.mark.parametrize(
    ("line", "is_kept", "is_found"),
    [
        ("Go, left!", False, True),
        ("then go left at the church", True, False),
        ("Yes.", True, True),
        ("He said: “We don’t sell tea on Sundays”, and left.", False, True),
        ("we don't sell tea on mondays", True, False),
        ("roads will be open again before the end of June. Other", False, True),
        ("the roads will be open", True, False),
        ("他说：今天天气很好，我们去公园。", False, True),
        ("今天天气很好", True, False),
        ("...", True, False),
    ],
)
def test_only_lines_that_reveal_a_held_out_sentence_are_removed(line, is_kept, is_found):
    held_out_filter = HeldOutFilter(HELD_OUT_TEXTS, ["YES", LONG_SENTENCE])
    assert held_out_filter.keep_line(line) == is_kept
    assert list(held_out_filter.is_removed_by_text.values()) == [not is_kept] * is_found


def plan_experiment(**changes):
    return Planner(make_config(own={"extends": "table-plain", **changes})).get_experiment("own", "und")


def replace_first_text(table_name, text):
    table = pd.read_csv(table_name)
    table.loc[0, "text"] = text
    table.to_csv(table_name, index=False)


@pytest.mark.usefixtures("workdir")
def test_test_and_validation_sentences_are_left_out_and_counted():
    write_user_corpus()
    replace_first_text("test.csv", "a b c a b c")
    replace_first_text("valid.csv", "c b a")
    Path("text.txt").write_text("ab ca\nbb A B C A B C cc\nC B A\nbc ab\n")
    experiment = plan_experiment(lm={"text": ["text.txt"], "ngram": {}}, text={"lowercase": True})

    directory = build_stage(experiment, experiment.model.lm_text)

    assert read_sentences(directory, "train")[24:] == ["ab ca", "bc ab"]
    assert experiment.evaluation.plan_score("test").inputs["lm_text"] == [str(directory)]
    manifest = read_table(Path(experiment.data.plan_split("test").manifest.path, "manifest.parquet"))
    (note,) = _describe_lm_leakage(manifest, directory)
    assert note.startswith("1 of the 4 sentences are in lm.text.")


@pytest.mark.usefixtures("workdir")
def test_training_text_is_lower_cased_in_the_language_of_the_recipe():
    write_user_corpus()
    replace_first_text("train.csv", "İstanbul Irmak")
    config = make_config(own={"extends": "table-plain", "languages": ["tr"], "text": {"lowercase": True}})
    experiment = Planner(config).get_experiment("own", "tr")
    directory = build_stage(experiment, experiment.data.plan_split("train").manifest)
    assert "istanbul ırmak" in read_table(directory / "manifest.parquet")["text"].tolist()


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("你好，世界。(OK)再见！", "你好世界OK再见"),
        ("ไป,มา ดี", "ไปมา ดี"),
        ("བཀྲ་ཤིས།", "བཀྲ་ཤིས"),
        ("one,two [noise] <non_speech>.", "one two [noise] <non_speech>"),
        ("ទៅ\u200b\u200bផ្សារ a\u200bb", "ទៅ ផ្សារ a b"),
        ("कि\u200bताब", "किताब"),
        ("‘It’s so’ Hawaiʻi don‘t", "It’s so Hawaiʻi don't"),
    ],
)
def test_stripping_punctuation_keeps_the_word_boundaries_of_the_script(raw, expected):
    assert clean_text(raw, TextSettings(strip_punctuation=True)) == expected
