"""Inputs change at random moments of a run. One more run must give the results of a fresh directory."""

import os
import random
import shutil
import subprocess
import time
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import pytest
from support.bundles import save_random_bundle
from support.changing_inputs import CORPUS, SPLITS, choose_change, read_files, write_inputs
from support.stages import TINY_RECIPE, build_stage
from support.workflow import run_snakemake, start_snakemake
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError

LM = {"ngram": {"order": 2}, "text": ["text/extra.txt"]}
SCORING_RECIPE = {
    "extends": "an4-base",
    "corpus": CORPUS | {"splits": SPLITS},
    "model": {"from": "../pretrained"},
    "train": None,
    "lm": LM,
    "decode": {"search": "prefix", "beam": 2, "tune": False},
}


def build_published_stages():
    """Plan and run the stages that publishing copies. Return their files."""
    experiment = Planner(Config({"recipes": {"mine": SCORING_RECIPE}})).get_experiment("mine", "en")
    stages = experiment.evaluation.summary, experiment.model.bundle, experiment.evaluation.plan_score("test")
    return {stage.rule_name: read_files(build_stage(experiment, stage)) for stage in stages}


def run_with_callback(callback):
    """Build in the working directory, and call `callback` before each read of an input and each FFmpeg."""
    is_in_callback = False

    def wrap(function, is_relevant):
        def wrapper(*arguments, **keywords):
            nonlocal is_in_callback
            if not is_in_callback and is_relevant(arguments[0]):
                is_in_callback = True
                callback()
                is_in_callback = False
            return function(*arguments, **keywords)

        return wrapper

    def is_input(path):
        return os.path.relpath(path).startswith(("data/", "text/"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", wrap(Path.open, is_input))
        patch.setattr(subprocess.Popen, "__init__", wrap(subprocess.Popen.__init__, bool))
        patch.setattr(subprocess.Popen, "communicate", wrap(subprocess.Popen.communicate, bool))
        return build_published_stages()


@pytest.fixture(scope="module")
def undisturbed_run(tmp_path_factory):
    """The parent of all working directories, and the results and read count of a run with no change."""
    root, reads = tmp_path_factory.mktemp("changing"), []
    save_random_bundle(root / "pretrained")
    with chdir(write_inputs(root / "undisturbed")):
        results = run_with_callback(lambda: reads.append(None))
    return root, results, len(reads)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 16))]
)
def test_a_change_during_a_run_leaves_no_trace_in_the_next_run(undisturbed_run, seed):
    root, expected, read_count = undisturbed_run
    rng, directory = random.Random(seed), write_inputs(root / f"seed-{seed}")
    change = choose_change(directory, rng)
    start = rng.randrange(read_count)
    end = start + rng.choice([1, 2, 5, read_count])
    read_indices = iter(range(100 * read_count))

    with chdir(directory):
        with ExitStack() as active_change:

            def apply_change():
                read_index = next(read_indices)
                if read_index == start:
                    active_change.enter_context(change)
                elif read_index == end:
                    active_change.close()

            with suppress(UserError):
                run_with_callback(apply_change)
        assert build_published_stages() == expected


def read_published_files(directory):
    """Omit the record of the Snakemake process, and `epochs.tsv`, which has durations."""
    files = read_files(directory / "results/mine")
    return {
        name: content for name, content in files.items() if not name.endswith((".plan.json", "epochs.tsv"))
    }


@pytest.mark.slow
def test_changes_during_snakemake_runs_leave_no_trace_in_the_published_files(tmp_path):
    recipe = TINY_RECIPE | {
        "extends": "an4-base",
        "allow_unused": ["model.encoder"],  # Its blocks have no attention.
        "languages": ["en"],
        "corpus": SCORING_RECIPE["corpus"],
        "lm": LM,
    }
    recipe["decode"] = SCORING_RECIPE["decode"]
    target, config = "results/mine/wer.tsv", {"recipes": {"mine": recipe}}
    rng, directory = random.Random(0), write_inputs(tmp_path / "disturbed")

    def wait_for_jobs(process, job_count):
        """Return at a random moment after `job_count` jobs have started, or once Snakemake has exited."""
        output_path = directory / "snakemake.out"
        while process.poll() is None and output_path.read_text().count("jobid:") < job_count:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.5))

    for run_index in range(2):
        with start_snakemake(directory, target, "--keep-going", **config) as process:
            wait_for_jobs(process, job_count := 1)
            for _ in range(12):
                with choose_change(directory, rng):
                    wait_for_jobs(process, job_count := job_count + rng.randint(0, 2))
            if run_index == 1:  # This edit is never undone.
                table = directory / SPLITS["test"]
                table.write_text(table.read_text().replace("a b", "b b"))
            process.wait()
    run_snakemake(directory, target, **config)
    fresh = shutil.copytree(directory, tmp_path / "fresh", ignore=shutil.ignore_patterns("results", ".*"))
    run_snakemake(fresh, target, **config)
    expected = read_published_files(fresh)
    assert {"wer.tsv", "en/test/ref.txt", "en/model/model.safetensors"} <= expected.keys()
    assert read_published_files(directory) == expected
