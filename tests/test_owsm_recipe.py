"""From OWSM's data directories, tables and built-in corpora to a multitask model and its scores."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import encode_wav, make_kathbath_files, make_tone, write_tree
from support.input_manifests import prepare_split
from support.models import TINY_MODEL
from support.multitask import (
    TINY_OWSM_RECIPE,
    encode_flac,
    wrap_extended_audio,
    write_ark,
    write_kaldi_files,
    write_owsm_directory,
)
from support.stages import build_stage, read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake
from voxmake.cli.export import export
from voxmake.config.loading import Config
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.formats.windows import join_into_windows
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.stored_utterances import compute_sampling_weights
from voxmake.evaluation.scoring.tasks import score_language_identification, score_translations
from voxmake.models.bundle import Bundle
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("workdir")

# For each id, its values in text, text.ctc and text.prev.
ROWS = {
    "a_en_asr": (
        "<eng><asr><0.00> good morning<4.20><5.00> thank you<9.86>",
        "good morning thank you",
        "<na>",
    ),
    "a_en_st_zh": ("<eng><st_zho><0.00> 早上好，谢谢<9.86>", "good morning thank you", "<na>"),
    "b_zh_asr": ("<zho><asr> 谢谢 你", "谢谢 你", "早上好"),
    "c_de_st_en": ("<deu><st_eng><notimestamps> thank you", "<na>", "good morning"),
}


def plan_owsm_experiment(language="multi", sources=None, **overrides):
    recipes = {"tiny": TINY_OWSM_RECIPE, "changed": {"extends": "tiny", **overrides}}
    return Planner(Config({"recipes": recipes, "sources": sources or {}})).get_experiment("changed", language)


def read_text_files(experiment, split="train"):
    directory = build_stage(experiment, experiment.data.plan_split(split).manifest)
    return {name: (directory / name).read_text().splitlines() for name in ("text", "text.ctc", "text.prev")}


def test_timestamps_are_removed_and_the_three_files_stay_aligned(workdir):
    directory = write_owsm_directory(workdir / "train", ROWS)
    prompts = directory / "text.prev"
    prompts.write_text("".join(reversed(prompts.read_text().splitlines(keepends=True))))
    original_files = {path: path.read_bytes() for path in directory.iterdir()}

    assert read_text_files(plan_owsm_experiment(durations={"max_s": 1.25})) == {
        "text": [
            "a_en_asr <eng><asr> good morning thank you",
            "a_en_st_zh <eng><st_zho> 早上好，谢谢",
            "b_zh_asr <zho><asr> 谢谢 你",
        ],
        "text.ctc": [
            "a_en_asr good morning thank you",
            "a_en_st_zh good morning thank you",
            "b_zh_asr 谢谢 你",
        ],
        "text.prev": ["a_en_asr <na>", "a_en_st_zh <na>", "b_zh_asr 早上好"],
    }
    assert {path: path.read_bytes() for path in directory.iterdir()} == original_files


def test_a_file_with_missing_lines_is_reported(workdir, caplog):
    (write_owsm_directory(workdir / "train", ROWS) / "text.ctc").write_text("a_en_asr good morning\n")
    with pytest.raises(UserError, match="1 usable utterances, 3 invalid ones"):
        prepare_split(plan_owsm_experiment(), "train")
    assert "train/text:2: a_en_st_zh is left out: text.ctc has no line for it" in caplog.text
    assert "train/text:4: c_de_st_en is left out" in caplog.text


def test_an_ark_gives_audio_and_never_loads_a_pickle(workdir):
    class TouchOnLoad:
        def __reduce__(self):
            return Path.touch, (workdir / "ran",)

    (workdir / "recipe/dump/train").mkdir(parents=True)
    payloads = {
        "flac": wrap_extended_audio(encode_flac(make_tone(1))),
        "wav": encode_wav(make_tone(0.5)),
        "pickle": b"PKL" + pickle.dumps(TouchOnLoad()),
        "cut": wrap_extended_audio(encode_flac(make_tone(2)))[:-100],
    }
    entries = write_ark(workdir / "recipe/dump/wav.ark", payloads)
    wav_scp = {name: entry.removeprefix(f"{workdir}/recipe/") for name, entry in entries.items()}
    write_kaldi_files(
        workdir / "recipe/dump/train", {"wav.scp": wav_scp, "text": dict.fromkeys(entries, "<eng><asr> a")}
    )

    manifest, rejected = prepare_split(plan_owsm_experiment(sources={"mine": "recipe/dump"}), "train")

    assert manifest["samples"].tolist() == [16000, 8000]
    truncated_reason, pickle_reason = rejected["reason"]
    assert "ends within the audio" in truncated_reason and "pickle" in pickle_reason
    assert not (workdir / "ran").exists()


def test_segments_become_windows_with_prompts_and_translations(workdir):
    (workdir / "talk.wav").write_bytes(encode_wav(make_tone(10)))
    (workdir / "talk.csv").write_text(
        "id,audio,start,end,text,translation_de\n"
        "two,talk.wav,0.8,1.5,thank you,danke\n"
        "one,talk.wav,0.1,0.6,good morning,guten Morgen\n"
        "three,talk.wav,3.5,4.4,next topic,weiter\n"
        "long,talk.wav,4.5,9,too long,zu lang\n"
        "last,talk.wav,9.1,9.9,goodbye,\n"
    )
    splits = dict.fromkeys(("train", "valid", "test"), "talk.csv")
    experiment = plan_owsm_experiment(
        "en", languages=["en"], corpus={"splits": splits}, durations={"max_s": 4}
    )

    assert list(zip(*read_text_files(experiment).values(), strict=True)) == [
        ("last <eng><asr> goodbye", "last goodbye", "last <na>"),
        ("one <eng><asr> good morning thank you", "one good morning thank you", "one <na>"),
        (
            "one_st_deu <eng><st_deu> guten Morgen danke",
            "one_st_deu good morning thank you",
            "one_st_deu <na>",
        ),
        ("three <eng><asr> next topic", "three next topic", "three good morning thank you"),
        ("three_st_deu <eng><st_deu> weiter", "three_st_deu next topic", "three_st_deu guten Morgen danke"),
    ]
    manifest, _ = prepare_split(experiment, "train")
    assert manifest["samples"].tolist() == [12800, 22400, 22400, 14400, 14400]
    assert len(read_text_files(experiment, "test")["text"]) == 9


def test_a_test_segment_within_a_window_is_a_leak_and_an_invalid_language_rejects_one_row(workdir):
    (workdir / "talk.wav").write_bytes(encode_wav(make_tone(10, 441.3)))
    rows_by_split = {
        "train": ["0,1,a,en", "2,3,b,en", "5,6,c,en", "7,8,d,no such"],
        "test": ["1.1,1.9,e,en", "5.9,6.9,f,en", "9,10,g,"],
    }
    for split, rows in rows_by_split.items():
        lines = ["audio,start,end,text,lang", *(f"talk.wav,{row}" for row in rows)]
        (workdir / f"{split}.csv").write_text("\n".join(lines))
    splits = {"train": "train.csv", "valid": "train.csv", "test": "test.csv"}
    experiment = plan_owsm_experiment(corpus={"splits": splits})

    with pytest.raises(UserError, match=r"1 of the 3 utterances of test .* split by recording"):
        build_stage(experiment, *experiment.evaluation.plan_leakage_check("test"))
    targets = [line.split(maxsplit=1)[1] for line in read_text_files(experiment)["text"]]
    assert targets == ["<eng><asr> a b", "<eng><asr> c"]
    assert read_text_files(experiment, "test")["text"][-1].endswith("<und><asr> g")
    unjoined = plan_owsm_experiment(corpus={"splits": splits}, tasks={"window_s": 0})
    assert build_stage(unjoined, *unjoined.evaluation.plan_leakage_check("test")).exists()


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 40), st.sampled_from(["eng", "deu"]))))
def test_windows_contain_each_segment_once_and_respect_the_limit(segment_specs):
    segments, end = [], 0
    for index, (gap, duration, lang) in enumerate(segment_specs):
        start = end + gap
        end = start + duration
        segments.append(InputRow(str(index), "", Path("a"), start, end, text=str(index), lang=lang))
    windows = list(join_into_windows(reversed(segments), 30))

    assert [word for window in windows for word in window.text.split()] == [
        segment.text for segment in segments
    ]
    for window in windows:
        members = [segments[int(word)] for word in window.text.split()]
        assert (window.start, window.end) == (members[0].start, members[-1].end)
        assert len(members) == 1 or (
            window.end - window.start <= 30 and {member.lang for member in members} == {window.lang}
        )


def test_corpora_and_languages_mix_by_weight(workdir):
    write_owsm_directory(workdir / "train", ROWS)
    write_tree(workdir / "kathbath", make_kathbath_files(("hindi", "odia")))
    mix = [{"name": "kathbath", "reader": "kathbath", "languages": ["hindi", "odia"], "test_sets": ["test"]}]
    experiment = plan_owsm_experiment(sources={"kathbath": "kathbath"}, mix=mix)
    examples = read_examples(build_stage(experiment, experiment.model.labels) / "train")

    weights = compute_sampling_weights(examples, [("kathbath", 3), ("hi", 2), ("st_zho", 0.5)])
    weights_by_id = dict(zip(examples["id"].to_pylist(), weights, strict=True))
    assert [weights_by_id[name] for name in ROWS] == [1, 0.5, 1, 1]
    assert (weights_by_id["kathbath_hindi_100-0-f"], weights_by_id["kathbath_odia_100-0-f"]) == (6, 3)
    assert experiment.data.test_sets == ("test", "kathbath_hindi_test", "kathbath_odia_test")
    with pytest.raises(UserError, match="Did you mean 'kathbath'"):
        compute_sampling_weights(examples, [("kathbat", 3)])


def test_a_single_task_recipe_reads_a_table_and_holds_out_a_validation_set(workdir):
    def plan_book_experiment():
        corpus = {"name": "book", "reader": "listed", "splits": {"train": "book.tsv"}}
        recipe = {"extends": "an4-base", "corpus": corpus, "model": {"frontend": TINY_MODEL["frontend"]}}
        return Planner(Config({"recipes": {"book": recipe}})).get_experiment("book", "en")

    lines = [
        "id\taudio\tstart\tend\ttext",
        *(f"../{start}\tbook.wav\t{start}\t{start + 0.9}\ta b" for start in range(30)),
    ]
    write_tree(workdir, {"book.tsv": "\n".join(lines).encode(), "book.wav": encode_wav(make_tone(30, 441.3))})
    experiment = plan_book_experiment()

    counts = read_tsv_rows(build_stage(experiment, experiment.evaluation.summary) / "data.tsv")
    assert sum(int(row["utterances"]) for row in counts) == 30 and 0 < int(counts[1]["utterances"]) < 6
    assert not list(Path("results/store").glob("*/*.wav"))

    original = experiment.data.plan_split("train")
    (workdir / "book.tsv").write_text("\n".join(lines) + " c")
    edited = plan_book_experiment().data.plan_split("train")
    assert [shard.path for shard in edited.shards] == [shard.path for shard in original.shards]
    assert edited.manifest != original.manifest


def test_bleu_uses_the_tokenizer_of_its_target_language():
    references = {
        "zho": "今天天气很好我们去公园",
        "jpn": "今日は天気がいいので公園に行きます",
        "deu": "Heute ist das Wetter gut, oder?",
    }
    hypotheses = {
        "zho": "今天天气很好我们去学校",
        "jpn": "今日は天気がいいので学校に行きます",
        "deu": "Heute ist das Wetter gut, ja?",
    }
    tasks = [f"st_{language}" for language in references]
    manifest = pd.DataFrame(
        {"id": list(references), "lang": "eng", "task": tasks, "text": references.values()}
    )

    for row in score_translations("test", manifest, hypotheses).itertuples():
        tokenizer = {"zho": "zh", "jpn": "ja-mecab", "deu": "13a"}[row.target]
        pair = [hypotheses[row.target]], [[references[row.target]]]
        assert 30 < row.bleu == sacrebleu.corpus_bleu(*pair, tokenize=tokenizer).score < 100
        assert row.chrf == sacrebleu.corpus_chrf(*pair).score and f"tok:{tokenizer}" in row.bleu_signature


def test_language_confusions_are_counted_once_per_distinct_audio():
    manifest = pd.DataFrame(
        {
            "id": list("abcde"),
            "lang": ["eng"] * 3 + ["deu"] * 2,
            "where": list("12345"),
            "digest": ["p", "p", "q", "r", ""],
        }
    )
    summary, counts = score_language_identification(
        "test", manifest, {"a": "eng", "b": "eng", "c": "deu", "d": "deu"}
    )
    assert summary.to_numpy().tolist() == [["test", 4, 50.0, "deu>none:1 eng>deu:1"]]
    assert counts["utterances"].tolist() == [1, 1, 1, 1]


def test_snakemake_trains_scores_and_exports_and_a_new_language_can_be_added(workdir):
    write_owsm_directory(workdir / "train", ROWS)
    write_owsm_directory(workdir / "test", ROWS, base_frequency=700)
    experiment = plan_owsm_experiment(corpus={"splits": {"test": "test"}})
    evaluation = experiment.evaluation
    for stage in (evaluation.plan_score("test"), evaluation.summary, *evaluation.plan_leakage_check("test")):
        build_stage(experiment, stage)
    recipes = {"base": TINY_OWSM_RECIPE, "tiny": {"extends": "base", "corpus": {"splits": {"test": "test"}}}}
    output = run_snakemake(
        workdir, "results/tiny/bleu.tsv", "results/tiny/multi/test/lid.tsv", recipes=recipes
    )

    directory = workdir / "results/tiny/multi"
    assert "train" not in parse_job_counts(output) and "accuracy" in output
    assert [
        (row["lang"], row["source"], row["target"]) for row in read_tsv_rows(directory.parent / "bleu.tsv")
    ] == [
        ("multi", "deu", "eng"),
        ("multi", "eng", "zho"),
    ]
    assert [(row["testset"], row["utterances"]) for row in read_tsv_rows(directory / "lid.tsv")] == [
        ("test", "4")
    ]
    assert [(row["metric"], row["units"]) for row in read_tsv_rows(directory / "languages.tsv")] == [
        ("wer", "4"),
        ("cer", "3"),
    ]
    assert read_tsv_rows(directory / "wer.tsv")[0]["units"] == "7"
    assert {path.name for path in directory.glob("model/by-*")} == {"by-loss", "by-latest"}
    export(str(directory / "train"), workdir / "exported", None)
    assert (workdir / "exported/text.prev").read_text() == (directory / "text/train/text.prev").read_text()

    write_owsm_directory(workdir / "new", dict.fromkeys("ab", ("<swa><asr> good", "good", "<na>")))
    splits = dict.fromkeys(("train", "valid", "test"), "new")
    finetuning = plan_owsm_experiment(
        model={"from": str(directory / "model")}, corpus={"splits": splits}, train={"max_steps": 0}
    )
    old, new = Bundle.load(directory / "model"), Bundle.load(build_stage(finetuning, finetuning.model.bundle))
    assert list(new.tokenizer.symbols) == [*old.tokenizer.symbols, "<swa>"]
    old_token_rows = [*range(len(old.tokenizer) - 1), -1]
    assert torch.equal(new.model.cues.embedding.weight[old_token_rows], old.model.cues.embedding.weight)
    assert torch.equal(new.model.conditioning.weight[:, old_token_rows], old.model.conditioning.weight)


def test_the_published_recipe_plans_without_data_and_does_not_start_without_it(workdir):
    recipes = {"owsm-ctc": {"corpus": {"train_parts": 3, "test_parts": 2}}}
    target = "results/owsm-ctc/multi/wer.tsv"
    assert "Set sources.owsm" in run_snakemake(workdir, target, succeeds=False, recipes=recipes)
    output = run_snakemake(workdir, "-n", "--profile", "slurm", target, recipes=recipes)

    job_counts = parse_job_counts(output)
    expected = {"shard": 6, "tasks": 3, "tokenizer": 1, "train": 1, "average": 1, "decode": 2}
    assert {rule: job_counts[rule] for rule in expected} == expected
    resources = output.partition("rule train:")[2].partition("resources: ")[2].partition("\n")[0].split(", ")
    assert {"nodes=16", "gres=gpu:4", "tasks=16", "cpus_per_task=32", "runtime=1440"} <= set(resources)


@pytest.mark.slow
def test_the_demo_learns_recognition_translation_and_language_identification(workdir):
    run_snakemake(workdir, "results/demo-owsm/multi/wer.tsv")
    for table, column, minimum, maximum in (
        ("wer", "err", 0, 15),
        ("bleu", "bleu", 60, 101),
        ("lid", "accuracy", 98, 100),
    ):
        rows = read_tsv_rows(workdir / f"results/demo-owsm/multi/{table}.tsv")
        scores = np.array([float(row[column]) for row in rows])
        assert len(scores) >= 2 and ((minimum <= scores) & (scores <= maximum)).all()
