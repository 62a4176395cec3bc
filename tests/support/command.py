"""Runs the `voxmake` command in this process."""

import logging
import sys

import pytest
from voxmake.cli.app import main


@pytest.fixture
def voxmake_command(capsys, monkeypatch):
    """A function that runs the command, checks its exit status, and returns its standard output.

    With `fails`, it returns (standard output, standard error and exit message). Its attribute `errors`
    holds the standard error of the last call.
    """
    logger = logging.getLogger("voxmake")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*arguments, fails=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["voxmake", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        run.errors = stderr
        assert bool(exit_info.value.code) == fails, f"{stderr}{exit_info.value.code}"
        return (stdout, f"{stderr}{exit_info.value.code}") if fails else stdout

    return run
