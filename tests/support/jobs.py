"""Runs planned stages as their rules do, in this process."""

import logging
from pathlib import Path

from voxmake.pipeline.planning.names import SOURCE_INPUT
from voxmake.pipeline.stages.__main__ import main


def run_job(stage, *flags):
    """Run one stage from its command line, and return the exit status."""
    argv = [stage.rule_name, "--settings", stage.serialize_settings(), "--output-directory", stage.path]
    for name, paths in stage.inputs.items():
        if name != SOURCE_INPUT:
            argv += [f"--{name.replace('_', '-')}", *paths]
    logger = logging.getLogger("voxmake")
    state = logger.handlers, logger.level, logger.propagate, logging.raiseExceptions
    try:
        return main([*argv, *map(str, flags)])
    finally:
        logger.handlers, level, logger.propagate, logging.raiseExceptions = state
        logger.setLevel(level)


def list_stored_outputs(rule_name):
    """List a rule's finished and temporary outputs."""
    return [path for path in Path("results/store", rule_name).glob("*") if path.name != ".locks"]
