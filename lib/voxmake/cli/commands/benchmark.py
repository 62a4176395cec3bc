"""`voxmake benchmark`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from voxmake.cli.commands.arguments import Device


def benchmark(
    experiment: Annotated[str, Argument(help="A recipe, or a recipe/language pair.")] = "kathbath/urdu",
    configfile: Annotated[
        list[Path] | None, Option(exists=True, dir_okay=False, help="As for snakemake.")
    ] = None,
    device: Device = None,
    seconds: Annotated[
        float, Option(min=0, max=60, help="How long training warms up, and how long it is then timed.")
    ] = 15.0,
    profile: Annotated[
        Path | None,
        Option(file_okay=False, help="A directory for the traces training.json and decoding.json."),
    ] = None,
) -> None:
    """Measure a recipe's training and decoding speed on this machine, with no corpus.

    Example: voxmake benchmark an4 --profile traces
    """
    from voxmake.config.loading import Config

    config = Config.from_files(configfile or [])
    name, _, language = experiment.partition("/")
    recipe = config.get_recipe(name, language or config.get_languages(name)[0])

    from voxmake.cli.benchmark.report import run_benchmark
    from voxmake.utils.devices import resolve_device

    for label, value in run_benchmark(recipe, resolve_device(device), seconds, profile):
        print(f"{label:28}{value}", flush=True)
