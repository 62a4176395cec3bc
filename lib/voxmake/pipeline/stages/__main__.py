"""Runs one stage.

    python -m voxmake.pipeline.stages NAME --settings JSON --INPUT PATH... --output-directory PATH --log PATH

A stage is a module with a function `run`. Its arguments come from the JSON and from the flags, and are
converted to the types that it declares.
"""

import argparse
import inspect
import json
import logging
import pkgutil
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from voxmake.pipeline import stages
from voxmake.pipeline.planning.job_events import JobEventHandler
from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.stages._runner import run_stage
from voxmake.utils.errors import StoppedError, UserError
from voxmake.utils.logs import add_log_file, start_logging
from voxmake.utils.startup import import_and_freeze_gc

log = logging.getLogger("voxmake")

FULL_DISK_PATTERN = re.compile("No space left on device|Disk quota exceeded")


def main(argv: list[str]) -> int:
    """Return the exit status."""
    run, flags = _parse_command_line(argv)
    start_logging()
    try:
        _add_log_handlers(flags.pop("log"))
        run_stage(run, flags.pop("settings") | flags)
    except UserError as error:
        log.error(error)
        return 1
    except KeyboardInterrupt:
        log.error(StoppedError("Interrupted."))
        return 130
    except Exception as error:
        if message := _describe_system_error(error):
            log.error("%s", message)
            log.debug("Traceback:", exc_info=True)
        else:
            log.exception("The stage crashed.")
        return 1
    return 0


def _add_log_handlers(log_paths: list[Path]) -> None:
    # On a full disk, each handler would print a traceback for each message.
    logging.raiseExceptions = False
    if log_paths:
        log.addHandler(JobEventHandler(log_paths[0]))
    for path in log_paths:
        add_log_file(path)


def _describe_system_error(error: Exception) -> str | None:
    """Return None unless the machine has caused `error`, so that its traceback is of no use."""
    # Libraries raise their own types, and PyTorch's has the OSError as its context.
    for cause in (error, error.__context__):
        if match := FULL_DISK_PATTERN.search(str(cause)):
            return (
                f"{match[0]}. Free some space in {Path.cwd() / STORE} or in {tempfile.gettempdir()}, "
                "for example with `voxmake clean`, then run the same command again."
            )
    if isinstance(error, MemoryError):
        return "The job ran out of memory. Give it more, then run the same command again."
    return str(error) if isinstance(error, OSError) else None


def _parse_command_line(argv: list[str]) -> tuple[Callable[..., None], dict[str, Any]]:
    """Import the stage that `argv[0]` names, and return its `run` function and the flags' values."""
    stage_names = [module.name for module in pkgutil.iter_modules(stages.__path__) if module.name[0] != "_"]
    parser = argparse.ArgumentParser(
        "python -m voxmake.pipeline.stages", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("stage", choices=stage_names)
    run = import_and_freeze_gc(f"voxmake.pipeline.stages.{parser.parse_args(argv[:1]).stage}").run
    parser.description = run.__doc__
    parser.add_argument("--settings", type=json.loads, default={}, help="arguments as one JSON object")
    parser.add_argument("--log", type=Path, nargs="*", default=[], help="files that receive every message")
    for name, parameter in inspect.signature(run).parameters.items():
        nargs = "*" if parameter.annotation == list[Path] else None
        parser.add_argument(f"--{name.replace('_', '-')}", nargs=nargs, default=argparse.SUPPRESS)
    flags = vars(parser.parse_args(argv))
    del flags["stage"]
    return run, flags


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
