"""The whole pipeline, through Snakemake, as a user runs it."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support.corpus import make_kathbath_archives, make_kathbath_files, make_m4a, write_tree
from support.server import serve_files
from support.stages import TINY_RECIPE, read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake
from voxmake.models.bundle import Bundle

# A group is scheduled early. As the last single tests, these would leave one worker idle.
pytestmark = pytest.mark.xdist_group("workflow")

TEST_SETS = ["test", "test_known", "test_known_noisy", "test_noisy"]
PUBLISHING_RULES = {"publish_model", "publish_test_set", "join_test_sets"}


def test_kathbath_builds_from_a_server_with_the_published_model(tmp_path):
    recipes = {"kathbath": {"train": {"max_steps": 2, "batch_s": 16}, "corpus": {"train_parts": 2}}}
    with serve_files(make_kathbath_archives(make_kathbath_files(["hindi", "urdu"]))) as server:
        config = {"sources": {"kathbath": server.url}, "recipes": recipes}
        run_snakemake(tmp_path, "results/kathbath/urdu/wer.tsv", "--cores", "1", **config)
        hindi_job_counts = parse_job_counts(
            run_snakemake(tmp_path, "-n", "results/kathbath/hindi/wer.tsv", **config)
        )
    experiment_directory = tmp_path / "results/kathbath/urdu"
    assert sorted(path for path, _ in server.requests) == sorted(server.files)
    assert "train" in hindi_job_counts
    assert not {"download", "index"} & set(hindi_job_counts)
    for metric in ("wer", "cer", "ter"):
        assert [
            (row["testset"], row["sentences"])
            for row in read_tsv_rows(experiment_directory / f"{metric}.tsv")
        ] == [(name, "2") for name in TEST_SETS]
    assert not list(tmp_path.glob("results/store/convert/*/*.wav"))

    bundle = Bundle.load(shutil.copytree(experiment_directory / "model", tmp_path / "elsewhere"))
    parameter_count = sum(parameter.numel() for parameter in bundle.model.parameters())
    assert parameter_count + 770 * (500 - len(bundle.tokenizer)) == 35_006_952
    assert bundle.settings.decode.beam == 20

    (download_directory,) = tmp_path.glob("results/store/download/*")
    config["sources"]["kathbath"] = str(download_directory.rename(tmp_path / "kept"))
    assert "Nothing to be done" in run_snakemake(tmp_path, "-n", "results/kathbath/urdu/wer.tsv", **config)


def test_only_the_rules_that_a_change_affects_are_rerun(tmp_path):
    files = make_kathbath_files()
    source = write_tree(tmp_path / "a corpus", make_kathbath_archives(files))
    experiment_directory = tmp_path / "results/tiny/hindi"

    def run_recipe(*flags, beam=2, test_sets=("test",), **options):
        recipe = {
            **TINY_RECIPE,
            "decode": {"beam": beam},
            "corpus": {"train_parts": 1, "test_sets": list(test_sets)},
        }
        config = {"sources": {"kathbath": str(source)}, "recipes": {"tiny": recipe}}
        output = run_snakemake(tmp_path, "results/tiny/wer.tsv", *flags, **options, **config)
        return set(parse_job_counts(output)) - {"join_languages"}

    def read_published_beam():
        return json.loads((experiment_directory / "model/settings.json").read_text())["decode"]["beam"]

    assert "train" in run_recipe()
    (weights_path,) = tmp_path.glob("results/store/runs/*/epoch-2.safetensors")
    weights_mtime_ns = weights_path.stat().st_mtime_ns
    assert next(iter(read_tsv_rows(experiment_directory.parent / "wer.tsv")[0].items())) == ("lang", "hindi")
    assert run_recipe("-n") == set()
    assert run_recipe(beam=3) == {"decode", "score"} | PUBLISHING_RULES
    assert read_published_beam() == 3

    # Reverting a setting does not depend on Snakemake's metadata.
    shutil.rmtree(tmp_path / ".snakemake")
    assert run_recipe() == PUBLISHING_RULES
    assert read_published_beam() == 2

    for archive in source.rglob("*.tar"):
        archive.touch()
    source = source.rename(tmp_path / "moved")
    assert run_recipe("-n") == run_recipe("-n", "--workflow-profile", "none") == set()
    assert "train" not in run_recipe("-n", test_sets=["test", "test_noisy"])

    assert "train" in run_recipe("--forcerun", "train")
    assert weights_path.stat().st_mtime_ns == weights_mtime_ns

    write_tree(
        source,
        make_kathbath_archives(files | {"kb_data_clean_m4a/hindi/train/audio/100-0-f.m4a": make_m4a(0.7)}),
    )
    assert {"convert", "train", "decode"} | PUBLISHING_RULES <= run_recipe("-n")


def test_a_rerun_job_does_not_hide_the_unfinished_jobs_after_it(tmp_path):
    # Snakemake forces a job in the same way if it was killed just after the job had finished.
    config = {
        "sources": {"kathbath": str(write_tree(tmp_path / "corpus", make_kathbath_files()))},
        "recipes": {"tiny": TINY_RECIPE},
    }
    target = "results/tiny/hindi/model"
    run_snakemake(tmp_path, target, "--until", "manifest", **config)
    job_counts = parse_job_counts(run_snakemake(tmp_path, target, "-n", "--forcerun", "manifest", **config))
    assert {"manifest", "train", "publish_model"} <= job_counts.keys()


def test_a_failed_job_reports_its_error_and_leaves_no_output(workdir, voxmake_command):
    files = make_kathbath_files() | {"kb_data_clean_m4a/hindi/train/transcription_n2w.txt": b"\xff"}
    config = {
        "sources": {"kathbath": str(write_tree(workdir / "corpus", files))},
        "recipes": {"tiny": TINY_RECIPE},
    }
    output = run_snakemake(workdir, "results/tiny/hindi/model", succeeds=False, **config)
    for report in (output.rpartition("Error in rule")[2], voxmake_command("status")):
        assert re.search(r"manifest failed.*\n +\S+, line 1, is not UTF-8. Save the file as UTF-8", report)
    assert "Traceback" not in output
    assert not list(workdir.glob("results/store/manifest/*train*"))


def test_a_dry_run_shows_all_languages_with_no_data_and_no_torch(tmp_path):
    output = run_snakemake(
        tmp_path,
        "-n",
        "results/kathbath/wer.tsv",
        uses_fork_server=False,
        env={"PYTHONPROFILEIMPORTTIME": "1"},
    )
    job_counts = parse_job_counts(output)
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert (job_counts["download"], job_counts["train"], job_counts["decode"], job_counts["score"]) == (
        8,
        12,
        48,
        48,
    )
    assert "voxmake" in imported
    assert "torch" not in imported
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("flag", ["--dag", "--rulegraph"])
def test_graphs_need_no_data(tmp_path, flag):
    graph = run_snakemake(tmp_path, "results/kathbath/urdu/wer.tsv", flag)
    assert {"download", "convert", "shard", "train", "decode", "score"} <= set(
        re.findall(r'label = "(\w+)', graph)
    )


@pytest.mark.parametrize(
    ("target", "nearest"),
    [
        ("kathbat/urdu/wer.tsv", "kathbath"),
        ("kathbath/urdo/wer.tsv", "urdu"),
        ("kathbath/urdu/tets/wer.tsv", "test"),
    ],
)
def test_a_misspelt_target_suggests_the_nearest_name(tmp_path, target, nearest):
    output = run_snakemake(tmp_path, "-n", f"results/{target}", succeeds=False)
    assert f"Did you mean '{nearest}'?" in output
    assert "Traceback" not in output


def test_a_missing_program_is_named_before_any_job(tmp_path):
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "espeak-ng":
            (bin_directory / program.name).symlink_to(program)
    output = run_snakemake(tmp_path, succeeds=False, env={"PATH": str(bin_directory)})
    assert re.search("apt-get install .*espeak-ng", output)
    assert not list(tmp_path.glob("results/store/*/*"))
