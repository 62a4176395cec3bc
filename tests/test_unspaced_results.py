"""A recipe in a script without spaces is tuned in characters, and its results are headed CER."""

from pathlib import Path

import pandas as pd
from support.corpus import encode_wav, make_tone, write_tree
from support.input_manifests import encode_delimited
from support.models import TINY_MODEL
from support.stages import build_stage, read_tsv_rows
from voxmake.cli.push import tabulate_scores
from voxmake.config.loading import Config
from voxmake.evaluation.report.breakdown import Breakdown
from voxmake.evaluation.report.pages import templates
from voxmake.evaluation.report.scores import Score
from voxmake.evaluation.results.files import is_scored_in_characters
from voxmake.pipeline.planning.planner import Planner

TEXTS_BY_SPLIT = {"train": ["今天很好", "我们很好", "今天我们"], "valid": ["我们今天很好", "很好"]}


def plan_chinese_experiment():
    for split_index, (split, texts) in enumerate(TEXTS_BY_SPLIT.items()):
        rows = [[f"{split}{index}.wav", text] for index, text in enumerate(texts)]
        tones = (make_tone(1, 300 + 100 * index + 50 * split_index) for index in range(len(rows)))
        files = {name: encode_wav(tone) for (name, _), tone in zip(rows, tones, strict=True)}
        write_tree(Path(), files | {f"{split}.csv": encode_delimited([["audio", "text"], *rows])})
    recipe = {
        "languages": ["zh"],
        "corpus": {
            "name": "mine",
            "reader": "listed",
            "splits": {split: f"{split}.csv" for split in TEXTS_BY_SPLIT},
        },
        "tokens": {"type": "char"},
        "model": TINY_MODEL,
        "train": {"epochs": 1, "batch_s": 4, "buckets": 1},
        "decode": {"beam": 2, "tune": True},
    }
    return Planner(Config({"recipes": {"chinese": recipe}})).get_experiment("chinese", "zh")


def test_a_chinese_recipe_is_tuned_and_presented_in_characters(workdir):
    experiment = plan_chinese_experiment()
    trials = read_tsv_rows(build_stage(experiment, experiment.model.bundle) / "tuning.tsv")
    directory = build_stage(experiment, experiment.evaluation.plan_score("valid"))
    (rates,) = read_tsv_rows(directory / "wer.tsv")
    assert rates["units"] == "8" and rates["err"] == trials[0]["wer"]
    assert all(trial["wer"] == trial["cer"] for trial in trials)
    assert any(trial["wer"] != "100.00" for trial in trials)

    assert tabulate_scores([directory])[0] == ["Test set", "Utterances", "CER", "95% interval"]
    macros = templates.get_template("parts.html").module
    score = Score("valid", rates, rates, is_scored_in_characters(directory), [])
    breakdown = Breakdown.from_utterances(pd.read_parquet(directory / "utterances.parquet").assign(seconds=1))
    for html in (
        macros.score_table("Test set", [("valid", score)]),
        macros.group_table("Duration", breakdown.durations, breakdown.is_unspaced),
    ):
        assert "WER" not in html and html.count("<th>CER</th>") == 1 and "<th>Characters</th>" in html
    mixed_html = macros.score_table("Language", [("zh", score), ("en", score._replace(is_unspaced=False))])
    assert "<th>WER</th>" in mixed_html and mixed_html.count("(CER)") == 1
