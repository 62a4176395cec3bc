"""Pseudo-labelling: the recordings that `corpus.unlabeled` names, their screening, and the rounds."""

import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.corpus import encode_wav, write_tree
from support.models import TINY_MODEL
from support.speech import SAMPLE_RATE, encode_with_ffmpeg, join_sentences, synthesize_sentence
from support.stages import build_stage, read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake
from voxmake.config.loading import Config
from voxmake.config.resolved import read_resolved_config
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.splits import iter_split_rows
from voxmake.corpora.unlabeled import UnlabeledListing
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.pseudo_labels import compute_sampling_weight, select_confident
from voxmake.data.stored_utterances import open_utterances
from voxmake.evaluation.results.rounds import describe_published_round
from voxmake.models.bundle import Bundle
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.targets import Targets
from voxmake.pipeline.stages import publish_labels, publish_model, select_round
from voxmake.training.finetune import load_pretrained_weights
from voxmake.utils.errors import UserError
from voxmake.utils.file_monitor import SourceChangedError
from voxmake.utils.tables import read_table, write_table

pytestmark = pytest.mark.xdist_group("pseudo_labels")

SEEDS_BY_SPLIT = {"train": range(6), "valid": (6, 7), "test": (8, 9)}
# New sentences, between one of each split.
BROADCAST_SEEDS = (20, 8, 21, 2, 22, 6, 23)
BASE_RECIPE = {
    "languages": ["en"],
    "corpus": {"name": "own", "reader": "listed", "splits": {name: f"{name}.csv" for name in SEEDS_BY_SPLIT}},
    "tokens": {"type": "char"},
    "model": TINY_MODEL | {"decoder": None, "normalize": "utterance"},
    # Two steps of warm-up barely change the random weights, so the model outputs text for any audio.
    "train": {"epochs": 1, "max_steps": 2, "batch_s": 6},
    "decode": {"search": "greedy"},
}
UNLABELED = {"corpus": {"unlabeled": "radio", "unlabeled_parts": 2}, "pseudo_labels": {"rounds": 2}}


def write_corpus(directory):
    files = {}
    for split, seeds in SEEDS_BY_SPLIT.items():
        files |= {f"clips/{seed}.wav": encode_wav(synthesize_sentence(seed)[1]) for seed in seeds}
        lines = [f"clips/{seed}.wav,{synthesize_sentence(seed)[0]}\n" for seed in seeds]
        files[f"{split}.csv"] = "".join(["audio,text\n", *lines]).encode()
    files |= {
        "radio/2024/new.wav": encode_wav(synthesize_sentence(24)[1]),
        "radio/copy.wav": files["clips/9.wav"],
        "radio/corrupt.mp3": b"not audio",
        "radio/silent.wav": encode_wav(np.zeros(SAMPLE_RATE)),
        "radio/notes.txt": b"Recorded in March.",
    }
    write_tree(directory, files)
    broadcast, _ = join_sentences(BROADCAST_SEEDS)
    encode_with_ffmpeg(broadcast, directory / "radio/broadcast.mp3", "-ar", "22050", "-b:a", "32k")


def create_planner(**overrides):
    recipes = {
        "base": BASE_RECIPE,
        "unlabeled": {"extends": "base", **UNLABELED},
        "mine": {"extends": "unlabeled", **overrides},
    }
    return Planner(Config({"recipes": recipes}))


def plan_experiment(name="mine", **overrides):
    return create_planner(**overrides).get_experiment(name, "en")


def list_rows(*paths):
    absolute_paths = [str(Path(path).absolute()) for path in paths]
    return UnlabeledListing.from_paths(absolute_paths, ManifestOptions(needs_text=False)).rows


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pseudo-labels")
    write_corpus(directory)
    return directory


@pytest.fixture
def shared_workdir(corpus_directory):
    """Tests share its store, and leave its data as it is."""
    with chdir(corpus_directory):
        yield corpus_directory


@pytest.fixture
def own_workdir(corpus_directory, workdir):
    shutil.copytree(corpus_directory, workdir, ignore=shutil.ignore_patterns("results"), dirs_exist_ok=True)
    return workdir


@pytest.mark.parametrize(
    ("paths", "expected_ids"),
    [
        (["audio"], ["a", "b"]),
        (["audio/a.wav"], ["a"]),
        (["audio/*"], ["a", "b"]),
        (["audio/**/*.MP3"], ["b"]),
        (["audio", "audio/*.wav", "tables/1.csv"], ["a", "b"]),
        (["audio/a.wav", "other"], ["audio/a.wav", "other/a.wav"]),
        (["tables/*"], ["a", "x", "x-2"]),
        (["kaldi"], ["k"]),
        (["nemo.jsonl"], ["a"]),
    ],
)
def test_every_form_of_path_lists_each_recording_once(workdir, paths, expected_ids):
    files = dict.fromkeys(
        ("audio/a.wav", "audio/sub/b.MP3", "audio/.a.wav", "audio/a.txt", "other/a.wav"), b""
    )
    files |= {
        "tables/1.csv": b"audio\n../audio/a.wav\n",
        "tables/2.tsv": b"id\taudio\tstart\tend\ttext\nx\t../audio/a.wav\t0\t1\tignored\n",
        "tables/3.csv": b"id,audio\nx,../other/a.wav\n",
        "kaldi/wav.scp": b"k audio/a.wav\n",
        "nemo.jsonl": b'{"audio_filepath": "audio/a.wav"}\n',
    }
    write_tree(workdir, files)
    assert [row.id for row in list_rows(*paths)] == expected_ids


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"corpus": {"unlabeled": "raido"}}, "raido, which does not exist"),
        ({"corpus": {"unlabeled": ["radio", "radio/*.flac"]}}, r"\*.flac, which has no recordings"),
        ({"corpus": {"unlabeled": None}, "pseudo_labels": {"keep": 0.5}}, "pseudo_labels.keep has no effect"),
        ({"tasks": {}}, "`tasks` cannot use corpus.unlabeled"),
        (
            {"mix": [{"name": "an4", "reader": "an4", "languages": ["en"], "unlabeled": "radio"}]},
            "`mix` cannot",
        ),
    ],
)
def test_invalid_settings_are_rejected_before_any_job(shared_workdir, overrides, message):
    with pytest.raises(UserError, match=message):
        _ = plan_experiment(**overrides).model.bundle


def test_audio_of_every_split_and_unusable_files_are_left_out_and_reported(shared_workdir):
    experiment = plan_experiment()
    summary = build_stage(experiment, experiment.evaluation.summary)

    rejected = pd.DataFrame(read_tsv_rows(summary / "rejected.tsv")).query("split == 'unlabeled'")
    reasons = rejected.groupby("where")["reason"].agg(list)
    assert [reason.partition(" with ")[2] for reason in reasons["broadcast.mp3"]] == [
        "8 of test",
        "2 of train",
        "6 of valid",
    ]
    assert reasons["copy.wav"][0].endswith("9 of test")
    assert reasons["silent.wav"] == ["the audio is silent"]
    assert reasons["corrupt.mp3"][0].startswith("FFmpeg cannot read corrupt.mp3")

    kept = pd.concat(
        read_table(Path(stage.path, "manifest.parquet")) for stage in experiment.data.unlabeled.manifests
    )
    midpoints = [
        (row.start + row.end) / 2
        for row in kept.sort_values("start").itertuples()
        if row.where == "broadcast.mp3"
    ]
    assert midpoints == pytest.approx(np.mean(join_sentences(BROADCAST_SEEDS)[1][::2], axis=1), abs=0.6)
    rows = read_tsv_rows(summary / "data.tsv")
    assert [row["label_source"] for row in rows] == ["transcribed"] * 3 + ["model-labelled"]
    assert [rows[-1][name] for name in ("split", "utterances", "rejected", "read")] == [
        "unlabeled",
        "5",
        "6",
        "11",
    ]


def test_a_test_segment_too_short_for_a_fingerprint_is_found_by_its_file(own_workdir):
    Path("test.csv").write_text("audio,start,end,text\nradio/2024/new.wav,0.5,0.7,yes\n")
    experiment = plan_experiment(corpus={"unlabeled": "radio/2024"})
    with pytest.raises(UserError, match="no usable speech outside the recipe's splits"):
        build_stage(experiment, experiment.model.later_rounds[0].selection)
    (rejection,) = read_table(Path(experiment.data.unlabeled.manifests[0].path, "rejected.parquet"))["reason"]
    assert rejection.endswith("of test")


def test_rounds_share_round_0_and_everything_that_comes_from_transcripts(shared_workdir):
    search = {"lm": {"ngram": {}}, "decode": {"search": "prefix", "tune": True}}
    baseline, experiment = plan_experiment(corpus={"unlabeled": None}, **search), plan_experiment(**search)
    expected = baseline.model

    assert experiment.model.bundle.inputs["models"][0] == expected.bundle.path
    assert experiment.model.planned_train_stage.path == expected.train.path
    for graph in experiment.model.later_rounds:
        assert (graph.tokenizer.path, graph.lm_text.path) == (expected.tokenizer.path, expected.lm_text.path)
        assert graph.labels.inputs["valid_manifest"] == expected.labels.inputs["valid_manifest"]
    longer = plan_experiment(pseudo_labels={"rounds": 3}, **search)
    assert longer.model.bundle.inputs["models"][:3] == experiment.model.bundle.inputs["models"]


def test_only_the_content_of_the_recordings_and_of_the_test_audio_names_the_rounds(own_workdir):
    expected = plan_experiment().model.bundle.path
    Path("radio").rename("moved")
    Path("test.csv").write_text(Path("test.csv").read_text().rstrip() + " corrected\n")
    experiment = plan_experiment(corpus={"unlabeled": "moved"})
    assert experiment.model.bundle.path == expected

    shutil.copy("clips/0.wav", "moved/silent.wav")
    assert plan_experiment(corpus={"unlabeled": "moved"}).model.bundle.path != expected
    with pytest.raises(SourceChangedError, match="unlabeled has changed"):
        build_stage(experiment, experiment.data.unlabeled.shards[0])


def test_a_round_continues_the_previous_model_on_transcripts_and_its_confident_labels(shared_workdir):
    experiment = plan_experiment(pseudo_labels={"keep": 0.5, "min_transcribed": 0.9})
    graph = experiment.model.later_rounds[0]
    teacher = Bundle.load(build_stage(experiment, *graph.initial_model))
    with patch("voxmake.training.job.load_pretrained_weights", wraps=load_pretrained_weights) as load_weights:
        build_stage(experiment, graph.train)

    examples = read_examples(Path(graph.labels.path, "train"))
    utterances = open_utterances(examples, list(map(Path, graph.train.inputs["train_shards"])))
    is_model_labelled = examples["id"].to_pandas().str.startswith("model-labelled_").to_numpy()
    assert (is_model_labelled.sum(), (~is_model_labelled).sum()) == (3, 6)
    assert list(map(len, utterances.read_waveforms(range(9)))) == utterances.sample_counts.tolist()
    drawn_lengths = utterances.weights * utterances.sample_counts
    assert drawn_lengths[~is_model_labelled].sum() / drawn_lengths.sum() == pytest.approx(0.9)
    assert torch.equal(load_weights.call_args.args[2].model.ctc.weight, teacher.model.ctc.weight)


def test_every_round_is_bundled_with_the_hop_that_round_0_chose(shared_workdir):
    def choose_short_hop(_task, requested, *_):
        return requested.with_overrides({"model": {"frontend": {"hop": 120}}}, ())

    experiment = plan_experiment(adapt=True, train={"minutes": 1})
    graph = experiment.model.later_rounds[0]
    with patch("voxmake.pipeline.stages._budget._choose_config", side_effect=choose_short_hop):
        directories = [build_stage(experiment, stage) for stage in (*graph.initial_model, graph.bundle)]
    assert [Bundle.load(directory).settings.model.frontend.hop for directory in directories] == [120, 120]


def test_a_part_without_recordings_gives_no_labels(shared_workdir):
    experiment = plan_experiment(corpus={"unlabeled": "radio/2024", "unlabeled_parts": 2})
    selection = build_stage(experiment, experiment.model.later_rounds[0].selection)
    assert read_table(selection / "pseudo_labels.parquet")["where"].tolist() == ["new.wav"]


def test_the_published_table_is_marked_and_is_a_valid_training_split(shared_workdir, tmp_path):
    planner, wildcards = create_planner(), SimpleNamespace(recipe="mine", lang="en")
    experiment, targets = planner.get_experiment("mine", "en"), Targets(planner, force_output=print)
    bundle = build_stage(experiment, experiment.model.bundle)
    selections = list(map(Path, targets.request_pseudo_labels(wildcards)["selections"]))

    publish_labels.run(bundle, selections, targets.locate_unlabeled(wildcards), tmp_path / ".origin-labels")
    publish_model.run(
        bundle, targets.describe_model(wildcards), tmp_path / ".origin-model", tmp_path / "model"
    )

    table = read_tsv_rows(tmp_path / "pseudo_labels.tsv")
    assert {row["label_source"] for row in table} == {"model-labelled"}
    rows = sorted(iter_split_rows(tmp_path / "pseudo_labels.tsv"), key=lambda row: row.id)
    assert [row.audio.name for row in rows] == ["broadcast.mp3"] * 4 + ["new.wav"]
    assert [row.text for row in rows] == [row["text"] for row in table]
    assert all(row.audio.exists() and row.text and row.start < row.end for row in rows)
    assert "model-labelled" in (tmp_path / "model/README.md").read_text()
    assert [row["round"] for row in read_tsv_rows(tmp_path / "model/rounds.tsv")] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("error_rates", "expected_round", "expected_note"),
    [
        ([(30, 9), (31, 5), (100, 100)], 0, "no model-labelled speech"),
        ([(30, 9), (9, 5), (9, 6)], 1, "round 1 of pseudo-labelling, which also trained on 2 hours"),
        ([(0, 0), (0, 0), (0, 0)], 2, "round 2"),
    ],
)
def test_the_round_with_the_lowest_validation_error_is_published(
    workdir, error_rates, expected_round, expected_note
):
    rounds = [Path(str(index)) for index in range(3)]
    for directory, (wer, cer) in zip(rounds, error_rates, strict=True):
        files = {"wer.tsv": f"err\n{wer}\n", "cer.tsv": f"err\n{cer}\n", "run.txt": directory.name}
        write_tree(directory, {name: text.encode() for name, text in files.items()})
        write_table(
            pd.DataFrame({"samples": [7200, 9], "is_kept": [True, False]}),
            directory / "pseudo_labels.parquet",
        )
    Path("output").mkdir()

    select_round.run(rounds, rounds, rounds, rounds[1:], 1, Path("output"))

    assert Path("output/run.txt").read_text() == str(expected_round)
    assert expected_note in describe_published_round(Path("output"))[0]


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([0.1, 0.5, 0.9]), st.sampled_from(["", "a"])),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([0.1, 0.5, 1.0]),
)
def test_selection_keeps_just_enough_of_the_most_confident_labels_once(rows, fraction):
    labels = pd.DataFrame(rows, columns=["samples", "confidence", "text"]).assign(digest=range(len(rows)))
    is_kept = select_confident(labels, fraction)
    kept, candidates = labels[is_kept], labels[labels["text"] != ""]

    assert kept.index.isin(candidates.index).all()
    assert kept["samples"].sum() >= fraction * candidates["samples"].sum()
    assert not kept["samples"].sum() - kept["samples"].max() >= fraction * candidates["samples"].sum()
    assert not kept["confidence"].min() < candidates.drop(kept.index)["confidence"].max()
    reversed_with_copies = pd.concat([labels[::-1], labels], ignore_index=True)
    actual = reversed_with_copies["digest"][select_confident(reversed_with_copies, fraction)]
    assert sorted(actual) == kept["digest"].tolist()


def test_model_labelled_audio_is_subsampled_only_beyond_its_fraction():
    assert compute_sampling_weight(1, 6, 0.25) == 0.5
    assert (
        compute_sampling_weight(1, 2, 0.25)
        == compute_sampling_weight(1, 6, 0)
        == compute_sampling_weight(1, 0, 0.25)
        == 1
    )


@pytest.mark.slow
def test_adding_recordings_to_quick_trains_only_the_later_rounds(own_workdir):
    quick = {
        "extends": "quick",
        "languages": ["en"],
        "corpus": BASE_RECIPE["corpus"],
        "train": {"minutes": 0.1},
    }
    recipes = {"base": quick, "mine": {"extends": "base", **UNLABELED, "pseudo_labels": {"rounds": 1}}}
    run_snakemake(own_workdir, "results/base/en/model", recipes=recipes)
    (first_run,) = Path("results/store/runs").glob("[!.]*")

    job_counts = parse_job_counts(run_snakemake(own_workdir, "results/mine/en/report.html", recipes=recipes))

    assert (job_counts["train"], job_counts["segment"], job_counts["pseudo_label"]) == (1, 2, 2)
    rounds = read_tsv_rows(Path("results/mine/en/model/rounds.tsv"))
    assert rounds[0]["run"] == first_run.name
    expected = read_resolved_config(first_run).with_overrides({"train": {"augment": {"speeds": [1.0]}}}, ())
    assert read_resolved_config(Path("results/store/runs", rounds[1]["run"])) == expected
    for name in ("report.html", "data.tsv", "notes.txt", "pseudo_labels.tsv", "model/README.md"):
        assert "model-labelled" in Path("results/mine/en", name).read_text()
    assert "Nothing to be done" in run_snakemake(own_workdir, "results/mine/en/report.html", recipes=recipes)
