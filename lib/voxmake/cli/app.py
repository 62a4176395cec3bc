"""The `voxmake` command."""

import sys
from collections.abc import Callable

import typer

from voxmake.cli.commands.align import align
from voxmake.cli.commands.benchmark import benchmark
from voxmake.cli.commands.init import run_init
from voxmake.cli.commands.maintenance import run_clean, run_doctor, run_status
from voxmake.cli.commands.models import run_export, run_import, run_push
from voxmake.cli.commands.phonemize import run_phonemize
from voxmake.cli.commands.scores import run_compare, run_score
from voxmake.cli.commands.transcribe import transcribe
from voxmake.utils.errors import UserError
from voxmake.utils.logs import start_logging

app = typer.Typer(
    help="""Tools for the voxmake pipeline. To train and score a model, run `snakemake` on a results path.

    Example: snakemake results/an4/en/wer.tsv && voxmake transcribe results/an4/en/model talk.m4a
    """,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
# By public name, in the order of --help.
COMMANDS: dict[str, Callable[..., None]] = {
    "transcribe": transcribe,
    "align": align,
    "score": run_score,
    "compare": run_compare,
    "phonemize": run_phonemize,
    "import": run_import,
    "export": run_export,
    "push": run_push,
    "init": run_init,
    "doctor": run_doctor,
    "benchmark": benchmark,
    "status": run_status,
    "clean": run_clean,
}
for command_name, command in COMMANDS.items():
    app.command(command_name)(command)


def main() -> None:
    start_logging()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app(prog_name="voxmake")
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
