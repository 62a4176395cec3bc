"""Runs under `train.minutes` that differ only in `train.seed`."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.snapshots.corpus import TABLE_CORPUS, write_user_corpus
from support.stages import build_stage
from voxmake.config.loading import Config
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.stages import _budget, train
from voxmake.training.state import TrainerState


class TrainingReached(Exception):
    """Its argument is the `TrainingJob`."""


@pytest.fixture
def plan_job(workdir, monkeypatch):
    """Plans a recipe, and returns a function that runs its train stage up to the first step.

    Each measurement finds the machine slower than the previous one did.
    """
    write_user_corpus()
    step_durations_s = itertools.count(1)

    def measure(*_):
        time.sleep(0.2)
        return next(step_durations_s), 10

    def stop_before_training(job, *_):
        raise TrainingReached(job)

    def plan(parent, **settings):
        corpus = TABLE_CORPUS | {"train_parts": 1}
        recipe = {
            "extends": parent,
            "languages": ["und"],
            "corpus": corpus,
            "train": {"minutes": 5, **settings},
        }
        experiment = Planner(Config({"recipes": {"mine": recipe}})).get_experiment("mine", "und")
        for path in itertools.chain(*experiment.model.train.inputs.values()):
            build_stage(experiment, experiment.store.stages[path])

        def resolve():
            with pytest.raises(TrainingReached) as reached:
                build_stage(experiment, experiment.model.train)
            return reached.value.args[0]

        return resolve

    monkeypatch.setattr(_budget, "_measure_candidate", measure)
    monkeypatch.setattr(train, "train_until_finished", stop_before_training)
    return plan


@pytest.mark.parametrize("parent", ["quick", "an4-base"])
def test_replicates_take_equal_steps_and_settings(plan_job, parent):
    concurrent = [plan_job(parent), plan_job(parent, seed=1)]
    with ThreadPoolExecutor() as executor:
        jobs = list(executor.map(lambda resolve: resolve(), concurrent))
    jobs.append(plan_job(parent, seed=2)())

    assert [job.train.seed for job in jobs] == [0, 1, 2]
    assert len({job.run_directory for job in jobs}) == 3
    assert [job.train.minutes for job in jobs[1:]] == [None, None]  # They skip no step.
    common = {"seed": 0, "minutes": None}
    assert len({(job.task.model, job.train.model_copy(update=common)) for job in jobs}) == 1
    other = plan_job(parent, seed=1, keep_best=6)()
    assert other.train.max_steps < jobs[0].train.max_steps


def test_a_later_replicate_omits_the_steps_that_the_first_run_skipped(plan_job):
    first = plan_job("quick")()
    assert first.train.minutes == 5
    _budget.store_step_count(
        first.run_directory, TrainerState(step=first.train.max_steps, skipped_step_count=7)
    )
    assert plan_job("quick", seed=1)().train.max_steps == first.train.max_steps - 7
