"""Reports in a real browser, and comparisons."""

import json
import shutil
import subprocess

import pandas as pd
import pytest
from support import ROOT
from support.browser import check_experiment, get_listed_texts, open_page
from support.corpus import make_kathbath_files, make_m4a, make_split_files, make_valid_utterances, write_tree
from support.finished import make_site_config
from support.stages import TINY_RECIPE, read_tsv_rows
from support.workflow import run_snakemake
from voxmake.evaluation.report import utterance_list
from voxmake.evaluation.report.breakdown import Breakdown, read_alignments
from voxmake.evaluation.results.comparison import Comparison
from voxmake.evaluation.results.table_format import format_comparison
from voxmake.evaluation.scoring.errors import align_sequences
from voxmake.utils.tables import read_table, write_table

pytestmark = pytest.mark.xdist_group("finished")

MARKUP = "</script><script>alert(1)</script> <img/src=x/onerror=alert(2)> &amp; {{7*7}}"
EXPERIMENTS = "results/an4-base/en", "results/an4/en"


def make_score_table(*pairs, is_unspaced=False):
    """Build a per-utterance score table from (reference, hypothesis) pairs."""
    alignments = [align_sequences(reference.split(), hypothesis.split()) for reference, hypothesis in pairs]
    return pd.DataFrame(pairs, columns=["text", "hypothesis"]).assign(
        id=[f"u{index}" for index in range(len(pairs))],
        speaker=["ab"[index % 2] for index in range(len(pairs))],
        seconds=[1.5 + 3 * index for index in range(len(pairs))],
        samples=0,
        is_unspaced=is_unspaced,
        steps=[alignment.steps for alignment in alignments],
        word_errors=[alignment.error_count for alignment in alignments],
        words=[len(alignment.reference) for alignment in alignments],
    )


def test_experiment_report_shows_scores_and_labels_external_ones(finished_workdir):
    directory = finished_workdir / "results/an4/en"
    with open_page(directory / "report.html") as page:
        assert page.locator("tr.external td").all_text_contents()[-6:-4] == ["Published: Kaldi", "5.95"]
        settings = dict(zip(*(page.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True))
        assert settings["train.epoch_steps"] == "50" and settings["model.decoder"] == "null"
        commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout
        assert f"commit {commit[:12]}" in page.get_by_text("Trained with voxmake").text_content()
        check_experiment(page, directory)
    assert str(finished_workdir) not in (directory / "report.html").read_text()


def test_recipe_report_compares_languages_and_escapes_user_text(tmp_path):
    files = make_kathbath_files(["hindi", "urdu"])
    texts = {"7-1-f.m4a": (make_m4a(1.0), MARKUP), "8-1-f.m4a": (make_m4a(1.0), "OK یہ میری کتاب ہے")}
    files |= make_split_files("kb_data_clean_m4a/urdu/test", make_valid_utterances(2) | texts)
    recipe = TINY_RECIPE | {
        "languages": ["hindi", "urdu"],
        "corpus": {"train_parts": 1, "test_sets": ["test"]},
    }
    sources = {"kathbath": str(write_tree(tmp_path / "corpus", files))}
    run_snakemake(tmp_path, "results/tiny/report.html", sources=sources, recipes={"tiny": recipe})
    with open_page(tmp_path / "results/tiny/report.html") as page:
        assert [row.locator("td").all_text_contents()[:2] for row in page.locator("tr.measured").all()] == [
            [row["lang"], row["err"]] for row in read_tsv_rows(tmp_path / "results/tiny/wer.tsv")
        ]
        assert page.locator("tr.external td:nth-child(2)").all_text_contents() == ["12.5", "14.8"]
        page.get_by_role("link", name="urdu").click()
        page.wait_for_selector("#list li")
        page.fill("[name=search]", "<script>")
        assert " ".join(filter(None, get_listed_texts(page, ".words > * > :first-child"))) == MARKUP
        page.fill("[name=search]", "کتاب")
        first_word_x, last_word_x = (
            page.locator("#list").get_by_text(word).first.bounding_box()["x"] for word in ("یہ", "ہے")
        )
        assert first_word_x > last_word_x


@pytest.mark.slow
def test_snakemake_report_includes_the_scores_and_the_page(finished_workdir):
    run_snakemake(
        finished_workdir,
        "results/an4/en/report.html",
        "--report",
        finished_workdir / "run.html",
        **make_site_config(),
    )
    assert all(name in (finished_workdir / "run.html").read_text() for name in ("wer.tsv", "report.html"))


@pytest.mark.slow
def test_report_is_rebuilt_for_a_setting_that_changes_no_score(finished_workdir, tmp_path):
    directory, config = (
        shutil.copytree(finished_workdir, tmp_path / "copy", symlinks=True),
        make_site_config(),
    )
    config["recipes"]["an4"] |= {"decode": {"lm_weight": 0.77}, "allow_unused": ["decode.lm_weight"]}
    for target in ("wer.tsv", "report.html"):
        run_snakemake(directory, f"results/an4/en/{target}", **config)
    assert "<dt>decode.lm_weight</dt><dd>0.77</dd>" in (directory / "results/an4/en/report.html").read_text()


def test_errors_are_pooled_by_speaker_and_duration():
    breakdown = Breakdown.from_utterances(
        make_score_table(("a b c", "a x c"), ("a b", "a x y"), ("c", ""), ("d d d d", "d d d d"))
    )
    assert breakdown.speakers == [("a", 2, 4, 50.0), ("b", 2, 6, pytest.approx(100 / 3))]
    assert [(group.name, group.word_count) for group in breakdown.durations] == [
        ("1 to 2 s", 3),
        ("4 to 6 s", 2),
        ("6 to 8 s", 1),
        ("8 to 12 s", 4),
    ]
    assert sum(count for _, count in breakdown.confusions) == 4 and (("c", ""), 1) in breakdown.confusions


def test_unspaced_script_is_aligned_by_grapheme_cluster():
    (alignment,) = read_alignments(make_score_table(("ที่นี่", "ที่นี"), is_unspaced=True))
    assert alignment.get_columns() == [("ที่", "ที่", "C"), ("นี่", "นี", "S")]


def test_oversized_utterance_list_is_truncated(monkeypatch):
    monkeypatch.setattr(utterance_list, "MAX_TEXT_BYTES", 3000)
    encoded = utterance_list.UtteranceList.from_tables(
        {"test": make_score_table(*((f"w{index**3}", "") for index in range(2000)))}, {}
    )
    assert 50 < encoded.included_count < encoded.total_count == 2000
    assert len(encoded.encoded_rows) <= 4000


def test_compare_agrees_with_score_and_lists_differing_settings(
    finished_workdir, voxmake_command, monkeypatch
):
    monkeypatch.chdir(finished_workdir)
    lines = voxmake_command("compare", *EXPERIMENTS, "--format", "markdown").splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    score_output = voxmake_command(
        "score", f"{EXPERIMENTS[0]}/test/ref.txt", *(f"{path}/test/hyp.txt" for path in EXPERIMENTS)
    )
    *_, err, _, low, high, diff, diff_low, diff_high, p_value = score_output.splitlines()[2].split("\t")
    interval = f"{float(diff_low):+.2f} to {float(diff_high):+.2f}"
    assert cells[3] == [
        "test",
        "an4/en",
        err,
        f"{low} to {high}",
        f"{float(diff):+.2f}",
        interval,
        f"{float(p_value):.3f}",
    ]
    assert ["model.encoder.subsampling", "4", "8"] in cells
    assert not any("model.encoder.width" in line for line in lines)
    assert "No setting differs" in voxmake_command("compare", "an4/en", "results/an4/en/wer.tsv")
    assert "has no scored test set" in voxmake_command("compare", "an4/en", "an5/en", fails=True)[1]


def test_compare_runs_no_test_across_references_or_models(finished_workdir, voxmake_command, workdir):
    for name in EXPERIMENTS:
        shutil.copytree(finished_workdir / name / "test", workdir / name / "test")
    path = workdir / EXPERIMENTS[1] / "test/utterances.parquet"
    table = read_table(path)
    write_table(table.assign(text=table["text"].str.lower()), path)
    assert "so there is no test" in voxmake_command("compare", *EXPERIMENTS)
    for name in EXPERIMENTS:
        shutil.copytree(workdir / name / "test", workdir / name / "other")
    (workdir / EXPERIMENTS[0] / "other/.provenance.json").write_text(json.dumps({"weights": ["older"]}))
    assert "different models or searches" in voxmake_command("compare", *EXPERIMENTS, fails=True)[1]


def test_names_are_escaped_in_markdown_and_latex():
    comparison = Comparison(
        [["Set", "Name", "WER"], ["test_a", "<b>|\\input{x}%", "1.50"]], [["Setting"]], []
    )
    assert "| test_a | \\<b\\>\\|\\\\input{x}% |" in format_comparison(comparison, "markdown")
    latex = format_comparison(comparison, "latex")
    assert "test\\_a" in latex and "\\input" not in latex and "\\%" in latex and "1.50" in latex
