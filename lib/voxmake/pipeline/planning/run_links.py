"""The links to a training stage's run directory, whose name only the stage's job can compute.

An experiment's `training` points at the stage's run link, which the job points at the run directory.
"""

from contextlib import suppress
from pathlib import Path

from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.stage import get_log_path
from voxmake.training.run_files import RUN_NAME_FILE
from voxmake.utils.files import create_symlink

RUNS_DIRECTORY = Path(STORE, "runs")
TRAINING_LINK = "training"
# Older stores have each run link beside the job's log, with this suffix.
LEGACY_SUFFIX = ".run"


def get_run_link_path(stage_path: str) -> Path:
    return Path(STORE, "run_links", stage_path.removeprefix(f"{STORE}/"))


def find_run_directory(stage_path: str) -> Path | None:
    """Return None unless the stage is a training that has started."""
    run_name_path = Path(stage_path, RUN_NAME_FILE)
    if run_name_path.is_file():
        return RUNS_DIRECTORY / run_name_path.read_text()
    links = get_run_link_path(stage_path), get_log_path(stage_path, LEGACY_SUFFIX)
    return next((RUNS_DIRECTORY / link.readlink().name for link in links if link.is_symlink()), None)


def create_training_link(experiment_directory: Path, stage_path: str) -> None:
    run_link = get_run_link_path(stage_path)
    if not run_link.is_symlink() and (run_directory := find_run_directory(stage_path)):
        create_symlink(run_link, run_directory)
    create_symlink(experiment_directory / TRAINING_LINK, run_link)


def upgrade_training_link(experiment_directory: Path) -> None:
    """Replace a `training` link that leads through the logs, which users may delete."""
    link = experiment_directory / TRAINING_LINK
    if link.is_symlink() and (target := link.readlink()).suffix == LEGACY_SUFFIX:
        with suppress(OSError):  # A dry run also works in a read-only directory.
            create_training_link(experiment_directory, f"{STORE}/{target.parent.name}/{target.stem}")
