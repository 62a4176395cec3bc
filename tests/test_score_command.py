"""`voxmake score`."""

import io

import numpy as np
import pandas as pd
import pytest


def parse_table(text):
    return pd.read_csv(io.StringIO(text), sep="\t")


def write_keyed_texts(path, texts):
    path.write_text("".join(f"u{index} {text}\n" for index, text in enumerate(texts)))
    return path


def test_score_accepts_bom_crlf_and_mixed_separators(workdir, voxmake_command):
    (workdir / "ref").write_bytes("\ufeffu1 a b  c d\r\n\r\nu2\r\nu3\te f g h".encode())
    (workdir / "hyp").write_text("u2\tx y\nu1\tA b c d.\n")
    word_row = parse_table(voxmake_command("score", "ref", "hyp", "--lowercase", "--strip-punctuation")).iloc[
        0
    ]
    assert word_row[["testset", "units", "del", "ins", "err"]].tolist() == ["hyp", 8, 50, 25, 75]
    character_row = parse_table(voxmake_command("score", "ref", "hyp", "--unit", "char")).iloc[0]
    assert character_row[["units", "sub"]].tolist() == [14, 7.14]


@pytest.mark.parametrize(
    ("content", "message"),
    [("u0 a\nu9 b", "hyp:2: the id u9 is not in ref"), ("u0 a\nu0 b", "also at hyp:1")],
)
def test_unknown_and_duplicate_ids_are_rejected(workdir, voxmake_command, content, message):
    write_keyed_texts(workdir / "ref", ["a"])
    (workdir / "hyp").write_text(content)
    assert message in voxmake_command("score", "ref", "hyp", fails=True)[1]


def test_paired_test_detects_a_gain_despite_overlapping_intervals(workdir, voxmake_command):
    errors = np.random.default_rng(0).integers(1, 10, 200)
    gains = np.arange(200) < 20
    paths = [
        write_keyed_texts(workdir / name, [" ".join("x" * count + "a" * (10 - count)) for count in counts])
        for name, counts in {"ref": np.zeros_like(errors), "old": errors, "new": errors - gains}.items()
    ]
    old, new = parse_table(voxmake_command("score", *paths)).itertuples()
    assert new.err_high > old.err_low
    assert new.diff == -1 and new.p_value < 0.001
    half_width = 1.96 * 10 * gains.std() / 200**0.5
    assert [new.diff_low, new.diff_high] == pytest.approx([-1 - half_width, -1 + half_width], abs=0.06)
    assert parse_table(voxmake_command("score", paths[0], paths[1], paths[1]))["p_value"][1] == 1


@pytest.fixture
def score_texts(workdir, voxmake_command):
    """A function that scores one reference and hypothesis, and returns the unit count and the error rate."""

    def score(reference, hypothesis, options):
        paths = (
            write_keyed_texts(workdir / "ref", [reference]),
            write_keyed_texts(workdir / "hyp", [hypothesis]),
        )
        return tuple(parse_table(voxmake_command("score", *paths, *options.split())).loc[0, ["units", "err"]])

    return score


@pytest.mark.parametrize(
    ("reference", "hypothesis", "options", "unit_count"),
    [
        ("İstanbul Irmak Işık", "istanbul ırmak ışık", "--lowercase --lang tr", 3),
        ("I\u0307LKI\u0307N QIZ", "ilkin qız", "--lowercase --lang az-Latn", 2),
        ("İstanbul IS", "istanbul is", "--lowercase", 2),
        ("ÌR Į̃", "i\u0307\u0300r į\u0307\u0303", "--lowercase --lang lt", 2),
        ("STRASSE ΟΔΟΣ ΟΔΟΣ", "Straße οδος οδοσ", "--lowercase", 3),
        ("你好，世界。再见！", "你好世界再见", "--strip-punctuation --unit char", 6),
        ("「コーヒー」を、飲む。", "コーヒー を 飲む", "--strip-punctuation", 7),
        ("ខ្ញុំ\u200bចង់\u200bទៅ\u200bផ្សារ", "ខ្ញុំ ចង់ ទៅ ផ្សារ", "", 4),
        ("ខ្ញុំ ចង់ ទៅ ផ្សារ", "ខ្ញុំចង់ទៅផ្សារ", "--lang km", 15),
        ("ខ្ញុំ\u200bចង់\u200bទៅ\u200bផ្សារ", "ខ្ញុំចង់ទៅផ្សារ", "", 15),
        ("วันนี้ อากาศ ดี", "วันนี้อากาศดี", "", 13),
        ("วันนี้อากาศดี เราไปสวนกัน", "วันนี้อากาศดีเราไปสวนกัน", "", 24),
        ("今天 天气 很好", "今天 天气 很好", "--unit word", 3),
        ("ni hao", "ni hao", "--lang zh", 2),
        ("the word 好 means good", "the word 好 means good", "", 5),
        ("don’t “well‑known” пʼять ＡＢ１ ﬁn…", "don't \"well-known\" п'ять AB1 fin...", "", 5),
        ("‘It’s’ 'so' don‘t [noise]", "It's so don't noise", "--strip-punctuation", 4),
        ("葛\U000e0100城 ｶﾞ", "葛城ガ", "", 3),
        ("IŞIK", "ışık", "--lowercase --lang Turkish", 1),
        ("Știință", "ştiinţă", "--lowercase --lang Romanian", 1),
        ("น้\u0e4d\u0e32", "น้\u0e33", "", 3),
        ("ինչո՞ւ է", "ինչու է", "--strip-punctuation", 2),
        ('צה״ל ד"ר', "צהל דר", "--strip-punctuation", 2),
        ("كتـاب ﻻ", "كتاب لا", "", 2),
    ],
)
def test_equivalent_texts_have_no_errors(score_texts, reference, hypothesis, options, unit_count):
    assert score_texts(reference, hypothesis, options) == (unit_count, 0)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "options"),
    [
        ("KIR", "kir", "--lowercase --lang tr"),
        ("Hawaiʻi", "Hawaii", "--strip-punctuation"),
        ("ʻai", "'ai", ""),
        ("dogs'", "dogs", "--strip-punctuation"),
        ("می\u200cرود", "میرود", ""),
        ("tʰ", "th", "--lowercase"),
    ],
)
def test_distinct_spellings_remain_errors(score_texts, reference, hypothesis, options):
    assert score_texts(reference, hypothesis, options) == (1, 100)


@pytest.mark.parametrize(
    ("texts", "unit_count"),
    [
        (["one two", "three", "we met 王小明先生 today", "今天很好"], 2 + 1 + 4 + 4),
        (["今天很好", "用iPhone 打", "你好 再见", "12", "去公园"], 4 + 8 + 4 + 2 + 3),
    ],
)
def test_the_unit_of_a_mixed_line_follows_the_majority(workdir, voxmake_command, texts, unit_count):
    path = write_keyed_texts(workdir / "ref", texts)
    assert parse_table(voxmake_command("score", path, path))["units"][0] == unit_count


def test_an_unknown_language_is_rejected(workdir, voxmake_command):
    path = write_keyed_texts(workdir / "ref", ["a"])
    assert "--lang is turkce" in voxmake_command("score", path, path, "--lang", "turkce", fails=True)[1]


def test_ids_match_in_any_unicode_form(workdir, voxmake_command):
    (workdir / "ref").write_text("caf\u00e9 a b\n")
    (workdir / "hyp").write_text("cafe\u0301 a b\n")
    assert parse_table(voxmake_command("score", "ref", "hyp"))["err"][0] == 0
    (workdir / "hyp").write_text("cafe\u0301 a b\ncaf\u00e9 a\n")
    assert "also at hyp:1, in another Unicode form" in voxmake_command("score", "ref", "hyp", fails=True)[1]


@pytest.mark.parametrize(("utterance_count", "expected_p_value"), [(1, 1), (3, 0.25)])
def test_a_tiny_comparison_is_not_significant(workdir, voxmake_command, utterance_count, expected_p_value):
    reference = write_keyed_texts(workdir / "ref", ["a b c"] * utterance_count)
    hypothesis = write_keyed_texts(workdir / "hyp", ["a b x"] * utterance_count)
    table = parse_table(voxmake_command("score", reference, hypothesis, reference))
    assert table["p_value"][1] == expected_p_value
    assert all(table["err_low"] < table["err_high"]) and table["diff_low"][1] < 0 <= table["diff_high"][1]


def test_speakers_come_from_an_option_or_a_kaldi_directory_or_the_ids(workdir, voxmake_command):
    utterance_ids = [f"s{index % 3}_{index}" for index in range(12)]

    def write_values(name, values):
        lines = [f"{key} {value}\n" for key, value in zip(utterance_ids, values, strict=False)]
        (workdir / name).write_text("".join(lines))

    def get_p_value(*options):
        return parse_table(voxmake_command("score", "ref", "hyp", "ref", *options))["p_value"][1]

    write_values("ref", "a" * 12)
    write_values("hyp", "b" * 12)
    assert get_p_value() == 0.25 and "3 speakers, inferred from the ids" in voxmake_command.errors
    write_values("utt2spk", "abcd" * 3)
    assert get_p_value() == 0.125 and "The 4 speakers are" in voxmake_command.errors
    write_values("other", "ab" * 6)
    assert get_p_value("--utt2spk", "other") == 0.5
    assert get_p_value("--by-utterance") == 0.0005 and "resample utterances" in voxmake_command.errors
    write_values("other", "ab" * 5)
    assert "other lacks 2 ids" in voxmake_command("score", "ref", "hyp", "--utt2spk", "other", fails=True)[1]
