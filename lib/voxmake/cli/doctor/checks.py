"""Runs all checks for the requested recipes."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial

from voxmake.cli.doctor import Finding
from voxmake.cli.doctor.cluster import check_cluster
from voxmake.cli.doctor.data import check_disk, check_downloads
from voxmake.cli.doctor.machine import check_gpus, check_programs
from voxmake.config.cluster import ClusterSettings
from voxmake.config.loading import Config
from voxmake.pipeline.planning.experiment import Experiment
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.planning.stage import list_required_programs
from voxmake.pipeline.planning.upstream_chooser import UpstreamChooser, describe_cluster, detect_machine
from voxmake.utils.errors import UserError


def run_checks(config: Config, targets: Sequence[str]) -> Iterator[Finding]:
    """Yield findings as they become available. A target is a recipe, `recipe/language`, or a results path."""
    has_slurm = bool(shutil.which("sbatch"))
    get_machine = partial(describe_cluster, config.cluster) if has_slurm else detect_machine
    planner = Planner(config, UpstreamChooser(get_machine))
    experiments = []
    pairs = dict.fromkeys(pair for target in targets for pair in _parse_target(config, target))
    for recipe_name, language in pairs:
        experiment = planner.get_experiment(recipe_name, language)
        try:
            # Reading these properties plans their stages, and everything that those depend on.
            _ = experiment.evaluation.summary, experiment.model.bundle
            source = experiment.data.plan_split(experiment.data.test_sets[0]).shards[0].source
            if source and source.unavailable_reason:
                raise UserError(source.unavailable_reason)
        except UserError as error:
            yield Finding("FAULT", "source", f"{recipe_name}/{language}: {error}")
        else:
            experiments.append(experiment)
    yield from _report_local_sources(experiments)
    stages = list(planner.store.stages.values())
    download_sizes: dict[str, int] = {}
    yield from check_downloads(stages, download_sizes)
    yield check_disk(experiments, download_sizes)
    yield from check_programs(sorted({"ffmpeg", *list_required_programs(stages)}))
    yield from check_gpus(is_login_node=has_slurm)
    if has_slurm or config.cluster != ClusterSettings():
        yield from check_cluster(config.cluster, experiments)


def _parse_target(config: Config, target: str) -> list[tuple[str, str]]:
    """Return (recipe, language) pairs. A target without a language selects all of the recipe's."""
    recipe_name, *subpath = target.strip("/").removeprefix("results/").split("/")
    has_language = bool(subpath) and "." not in subpath[0]
    languages = subpath[:1] if has_language else config.get_languages(recipe_name)
    return [(recipe_name, language) for language in languages]


def _report_local_sources(experiments: Sequence[Experiment]) -> Iterator[Finding]:
    locations = {experiment.recipe.corpus.name: experiment.data.source.location for experiment in experiments}
    for corpus, location in locations.items():
        if location and "://" not in location:
            yield Finding("ok", "source", f"{corpus} is in {location}")
