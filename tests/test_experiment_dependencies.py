"""Recipes that read the results of other experiments, and the links from results to training runs."""

import shutil
from base64 import urlsafe_b64encode
from pathlib import Path

import pytest
from support.bundles import save_random_bundle
from support.changing_inputs import CORPUS, SPLITS, write_inputs
from support.corpus import write_tree
from support.stages import TINY_RECIPE, build_stage
from support.workflow import parse_job_counts, run_snakemake
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.run_links import create_training_link, upgrade_training_link
from voxmake.pipeline.planning.run_record import list_dependencies, list_input_paths
from voxmake.utils.errors import UserError
from voxmake.utils.files import create_symlink

RECIPE = TINY_RECIPE | {
    "decode": {"search": "prefix", "beam": 2},
    "extends": "an4-base",
    "allow_unused": ["model.encoder"],  # Its blocks have no attention.
    "languages": ["en"],
    "corpus": CORPUS | {"splits": SPLITS},
}


@pytest.fixture(autouse=True)
def inputs(workdir):
    write_inputs(workdir)


def make_recipes(a=(), **b):
    b_recipe = {"extends": "a", "model": {"from": "results/a/en/model"}, "tokens": None}
    return {"a": RECIPE | dict(a), "b": b_recipe | b}


def plan_both(a=(), **b):
    planner = Planner(Config({"recipes": make_recipes(a, **b)}))
    return planner.get_experiment("a", "en"), planner.get_experiment("b", "en")


def list_stage_dependencies(experiment, stage):
    inputs = {path: list_input_paths(stage) for path, stage in experiment.store.stages.items()}
    return list_dependencies([stage.path], inputs)


@pytest.mark.parametrize("path", ["results/a/en/model", "./results/a/en/", "{}/results/a/en/model/by-loss"])
def test_a_model_follows_the_experiment_that_it_starts_from(workdir, path):
    model = {"from": path.format(workdir)}
    a, b = plan_both(model=model)
    assert a.model.bundle.path in list_stage_dependencies(b, b.model.bundle)
    assert plan_both({"average": {"best": 1}}, model=model)[1].model.train.path != b.model.train.path
    assert (
        plan_both({"decode": {"search": "prefix", "beam": 5}}, model=model)[1].model.train.path
        == b.model.train.path
    )


def test_a_language_model_follows_the_experiment_that_makes_its_files():
    a, b = plan_both(
        {"lm": {"ngram": {}}},
        model={"from": str(save_random_bundle(Path("pretrained")))},
        lm={
            "text": ["text/extra.txt", "results/a/en/test/ref.txt"],
            "ngram": {"arpa": "results/a/en/model/ngram.arpa"},
            "transformer": {},
        },
    )
    score, (ngram,) = a.evaluation.plan_score("test"), b.model.ngram
    assert {score.path, a.model.bundle.path} <= set(list_stage_dependencies(b, ngram))
    assert b.model.lm_text.settings["lm"].text == ("text/extra.txt", f"{score.path}/ref.txt")
    assert ngram.settings["ngram"].arpa == f"{a.model.bundle.path}/ngram.arpa"


@pytest.mark.parametrize(
    "a",
    [{"model": {"from": "results/b/en/model"}}, {"lm": {"ngram": {}, "text": ["results/b/en/test/hyp.txt"]}}],
)
def test_a_cycle_is_refused(a):
    with pytest.raises(
        UserError, match=r"made from each other: results/a/en/model -> results/b/en/\S+ -> results/a"
    ):
        _ = plan_both(a)[1].model.bundle


def test_a_model_that_its_recipe_cannot_make_is_read_as_a_directory(workdir, capsys):
    save_random_bundle(Path("results/a/en/model"))
    (copied,) = plan_both()[1].model.pretrained
    assert copied.settings["source"] == str(workdir / "results/a/en/model")
    Path("results/a/en/.origin-model").touch()
    missing_corpus = {"corpus": CORPUS | {"splits": {"train": "deleted.csv"}}}
    assert plan_both(missing_corpus, corpus=RECIPE["corpus"])[1].model.pretrained[0].path == copied.path
    assert "deleted.csv" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_started_from_the_published_directory_is_not_repeated(caplog):
    caplog.set_level("INFO")
    a, _ = plan_both()
    # Without an origin file, the directory is hashed by its content, as every one used to be.
    shutil.copytree(build_stage(a, a.model.bundle), "results/a/en/model")
    _, by_content = plan_both()
    build_stage(by_content, by_content.model.train)
    Path("results/a/en/.origin-model").touch()
    _, by_dependency = plan_both()
    caplog.clear()
    build_stage(by_dependency, by_dependency.model.train)
    assert "already trained" in caplog.text


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_training_link_through_the_logs_is_replaced(workdir, is_finished):
    stage_path, legacy_link = "results/store/train/a-1.5", Path("results/store/logs/train/a-1.5.run")
    write_tree(workdir, {"results/store/runs/a-run/train.log": b"log"})
    create_symlink(legacy_link, Path("results/store/runs/a-run"))
    create_symlink(Path("results/a/en/training"), legacy_link)
    if is_finished:
        write_tree(workdir, {f"{stage_path}/run.txt": b"a-run"})
        legacy_link.unlink()
    upgrade_training_link(Path("results/a/en"))
    shutil.rmtree("results/store/logs")
    create_training_link(Path("results/b/en"), stage_path)
    assert [Path(f"results/{name}/en/training/train.log").read_text() for name in "ab"] == ["log", "log"]


@pytest.mark.slow
def test_snakemake_builds_and_rebuilds_a_chain_of_experiments(workdir):
    def run_recipes(*flags, a=(), **b):
        output = run_snakemake(workdir, "results/b/en/model", *flags, recipes=make_recipes(a, **b))
        return parse_job_counts(output)

    assert run_recipes()["train"] == 2
    shutil.rmtree("results/store/logs")
    assert all(Path(f"results/{name}/en/training/train.log").exists() for name in "ab")
    assert not run_recipes("-n")
    job_counts = run_recipes("-n", a={"average": {"best": 1}})
    assert (job_counts["train"], job_counts["average"], job_counts["publish_model"]) == (1, 2, 2)

    # Finished stages lie between the forced job and the unfinished one.
    assert "publish_model" in run_recipes("-n", "--forcerun", "manifest", average={"best": 1})
    manifest = plan_both()[0].data.plan_split("train").manifest
    marker_name = urlsafe_b64encode(manifest.path.encode()).decode()
    write_tree(workdir, {f".snakemake/incomplete/{marker_name}": b'{"external_jobid": null}'})
    assert {"manifest", "average", "publish_model"} <= run_recipes("-n", average={"best": 1}).keys()
