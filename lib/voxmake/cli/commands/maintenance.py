"""`voxmake doctor`, `status` and `clean`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from voxmake.cli.commands.arguments import Directory


def run_doctor(
    targets: Annotated[
        list[str] | None, Argument(help="Recipes, recipe/language pairs or Snakemake targets. Default: demo.")
    ] = None,
    config_files: Annotated[
        list[Path] | None,
        Option("--configfile", exists=True, dir_okay=False, help="A config file, as for snakemake."),
    ] = None,
    directory: Directory = Path(),
) -> None:
    """Check sources, disk, programs, GPUs and SLURM, and show how to fix each error.

    Example: voxmake doctor kathbath/urdu --configfile site.yaml
    """
    from voxmake.cli.doctor.checks import run_checks
    from voxmake.config.loading import Config

    config = Config.from_files(config_files or [])
    os.chdir(directory)
    has_errors = False
    for finding in run_checks(config, targets or ["demo"]):
        print(f"{finding.severity:6} {finding.topic:10} {finding.message}", flush=True)
        has_errors |= finding.severity == "FAULT"
    raise typer.Exit(1 if has_errors else 0)


def run_status(
    experiments: Annotated[
        list[str] | None, Argument(help="Recipes, or recipe/language pairs. Default: all.")
    ] = None,
    directory: Directory = Path(),
) -> None:
    """Show what is done, running, queued or failed, and how long each training has left.

    Example: voxmake status kathbath
    """
    from voxmake.cli.status import format_status

    os.chdir(directory)
    print(*format_status(experiments or []), sep="\n")


def run_clean(
    models: Annotated[
        list[str] | None,
        Argument(help="Trained models to delete as well, by the paths that this command lists."),
    ] = None,
    delete: Annotated[
        bool, Option("--delete", help="Delete the entries. Without this flag, nothing is changed.")
    ] = False,
    directory: Directory = Path(),
) -> None:
    """Show the store entries that no result or job needs, and with --delete remove them.

    Example: voxmake clean --delete
    """
    from voxmake.cli.clean import CleanupPlan

    os.chdir(directory)
    plan = CleanupPlan.from_store(models or [])
    if delete:
        plan.delete_entries()
    print(*plan.format_summary(delete), sep="\n")
