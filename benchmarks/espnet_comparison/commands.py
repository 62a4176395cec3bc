"""Times whole commands, from their start."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import Benchmark, Timing

SCRIPTS_DIRECTORY = Path(sys.executable).parent
POLL_INTERVAL_S = 0.05
COMPILE_SCRIPT = """
import compileall, importlib.util, sys
compileall.compile_dir(importlib.util.find_spec(sys.argv[1]).submodule_search_locations[0], quiet=2)
"""


def compile_bytecode(benchmark: Benchmark) -> None:
    """pip leaves bytecode, and a checkout or an unzipped wheel may have none."""
    for python, package in ((sys.executable, "voxmake"), (benchmark.espnet_python, "espnet2")):
        subprocess.run([python, "-W", "ignore", "-c", COMPILE_SCRIPT, package], check=True)


def time_until_first_line(benchmark: Benchmark, command: Sequence[object], directory: Path) -> Timing:
    started = time.perf_counter()
    with _start_command(benchmark, command, directory) as process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise _create_failure_error(benchmark, command)
        return Timing(time.perf_counter() - started, line.strip())


def time_until_exit(benchmark: Benchmark, command: Sequence[object], directory: Path) -> Timing:
    """The output is its lines. A command that prints none has failed."""
    started = time.perf_counter()
    with _start_command(benchmark, command, directory) as process:
        if not (lines := process.communicate()[0].splitlines()):
            raise _create_failure_error(benchmark, command)
        return Timing(time.perf_counter() - started, lines)


def time_until_condition(
    benchmark: Benchmark, command: Sequence[object], directory: Path, condition: Callable[[], bool]
) -> float:
    started = time.perf_counter()
    with _start_command(benchmark, command, directory) as process:
        while not condition():
            if process.poll() is not None:
                raise _create_failure_error(benchmark, command)
            time.sleep(POLL_INTERVAL_S)
        return time.perf_counter() - started


@contextmanager
def _start_command(
    benchmark: Benchmark, command: Sequence[object], directory: Path
) -> Iterator[subprocess.Popen[str]]:
    """Its process group is killed at the end, so that it cannot slow the next timing."""
    with (
        (benchmark.temp_directory / "stderr").open("w") as stderr,
        subprocess.Popen(
            [*map(str, command)],
            cwd=directory,
            env=benchmark.environment | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="utf-8",
            process_group=0,
        ) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _create_failure_error(benchmark: Benchmark, command: Sequence[object]) -> RuntimeError:
    return RuntimeError(f"{command} failed:\n{(benchmark.temp_directory / 'stderr').read_text()[-3000:]}")
