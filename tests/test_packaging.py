"""The built wheel, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from support import ROOT
from support.browser import check_experiment, open_page
from support.corpus import make_kathbath_files, write_tree
from support.fork_server import make_fork_server_env
from support.stages import TINY_RECIPE, read_tsv_rows
from support.workflow import parse_job_counts

pytestmark = pytest.mark.xdist_group("wheel")

PARENT_SNAKEFILE = """\
import voxmake

rule all:
    input: "mine.txt"

module speech:
    snakefile: voxmake.SNAKEFILE
    config: config["speech"]

use rule * from speech as speech_*

onstart:
    speech.onstart()

rule mine:
    input: "results/tiny/hindi/test/wer.tsv"
    output: "mine.txt"
    shell: "cp {input} {output}"
"""


@pytest.fixture(scope="module")
def run_installed(tmp_path_factory):
    """Return a function that runs a program in an environment with the wheel and this one's dependencies."""
    directory = tmp_path_factory.mktemp("wheel")
    match_generated = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")

    def list_ignored(parent, names):
        # Only the top-level `results` is output. The library has a package of that name.
        return match_generated(parent, names) | ({"results"} if Path(parent) == ROOT else set())

    source = shutil.copytree(ROOT, directory / "source", symlinks=True, ignore=list_ignored)
    python, pip = directory / "env/bin/python", [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", directory, source], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "env"], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *directory.glob("*.whl")], check=True)
    (next(directory.glob("env/lib/*/site-packages")) / "rest.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    def run_program(working_directory, program, *arguments, env=None):
        command = [python.with_name(program)] if program == "voxmake" else [python, "-m", program]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment |= env or {}
        result = subprocess.run(
            [*command, *arguments], cwd=working_directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert str(ROOT / "rules") not in result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_program


@pytest.mark.slow
def test_the_demo_learns_in_a_new_working_directory(tmp_path, run_installed):
    run_installed(tmp_path, "voxmake", "init", "asr")
    run_installed(tmp_path / "asr", "snakemake", "--cores", "1")
    rows = read_tsv_rows(tmp_path / "asr/results/demo/urdu/wer.tsv")
    error_rates = {row["testset"]: float(row["err"]) for row in rows}
    assert list(error_rates) == ["test", "test_known", "test_known_noisy", "test_noisy"]
    assert error_rates["test_known"] <= 15


def test_the_default_target_is_the_demo_and_is_labelled_synthetic(tmp_path, run_installed):
    short_demo = {
        "corpus": {"synthesis": {"train": 60, "valid": 10, "test": 10}},
        "train": {"epochs": 3},
    }
    (tmp_path / "short.yaml").write_text(yaml.safe_dump({"recipes": {"demo": short_demo}}))
    run_installed(tmp_path, "voxmake", "init", "asr")
    arguments = "--cores", "1", "--configfile", "../short.yaml"
    output = run_installed(tmp_path / "asr", "snakemake", *arguments, env=make_fork_server_env())
    directory = tmp_path / "asr/results/demo/urdu"
    for text in (
        output,
        *((directory / name).read_text() for name in ("notes.txt", "test/errors.txt", "model/README.md")),
    ):
        assert "synthetic speech" in text.lower()
    with open_page(directory / "report.html") as page:
        assert "Synthetic speech" in page.text_content(".warning") and not page.locator(".external").count()
        check_experiment(page, directory)


def test_a_working_directory_has_local_recipes_and_the_slurm_profile(tmp_path, run_installed):
    run_installed(tmp_path, "voxmake", "init", ".")
    (tmp_path / "config/recipes/mine.yaml").write_text("extends: demo\ncorpus: {test_sets: [test]}")
    job_counts = parse_job_counts(
        run_installed(tmp_path, "snakemake", "-n", "--profile", "slurm", "results/mine/urdu/wer.tsv")
    )
    assert (job_counts["train"], job_counts["decode"]) == (1, 1)


def test_another_snakefile_can_use_the_workflow_as_a_module(tmp_path, run_installed):
    """Without the fork server, so that a whole pipeline also runs with a new interpreter for each job."""
    write_tree(tmp_path / "corpus", make_kathbath_files())
    config = {"other": 1, "speech": {"sources": {"kathbath": "corpus"}, "recipes": {"tiny": TINY_RECIPE}}}
    Path(tmp_path, "config.yaml").write_text(yaml.safe_dump(config))
    Path(tmp_path, "Snakefile").write_text(PARENT_SNAKEFILE)
    assert "speech_train" in parse_job_counts(
        run_installed(tmp_path, "snakemake", "--cores", "1", "--configfile", "config.yaml")
    )
    assert read_tsv_rows(tmp_path / "mine.txt")[0]["sentences"] == "2"
    assert (tmp_path / "results/tiny/hindi/training/metrics.tsv").exists()


def test_init_overwrites_nothing(tmp_path, voxmake_command):
    (tmp_path / "Snakefile").write_text("mine")
    assert "Snakefile exists" in voxmake_command("init", tmp_path, fails=True)[1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
