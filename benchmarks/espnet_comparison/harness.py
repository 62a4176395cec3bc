"""Times one task in voxmake and in ESPnet, and formats the comparison."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from voxmake.models.bundle import Bundle
from voxmake.models.importers.espnet.convert import write_pack

PEER_SCRIPTS = Path(__file__).with_name("peer")
TABLE_HEADER = "| Task | voxmake, s | ESPnet, s | Ratio | Outputs | Note |\n" + "| --- " * 6 + "|"


class Timing(NamedTuple):
    seconds: float
    output: Any = None


class Comparison(NamedTuple):
    task: str
    voxmake_seconds: Sequence[float] = ()
    espnet_seconds: Sequence[float] = ()
    outputs: str = ""  # how the outputs of the two compare
    note: str = ""

    def format_row(self) -> str:
        if not self.voxmake_seconds:
            return f"| {self.task} | | | not measured | | {self.note} |"
        pairs = zip(self.voxmake_seconds, self.espnet_seconds, strict=True)
        ratios = [espnet_s / voxmake_s for voxmake_s, espnet_s in pairs]
        medians = [
            f"{statistics.median(seconds):.3g}" for seconds in (self.voxmake_seconds, self.espnet_seconds)
        ]
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"| {' | '.join((self.task, *medians, ratio, self.outputs, self.note))} |"


def time_function(function: Callable[[], Any]) -> Timing:
    started = time.perf_counter()
    output = function()
    return Timing(time.perf_counter() - started, output)


@dataclass(frozen=True)
class Benchmark:
    espnet_python: Path
    data_directory: Path  # holds an4.tar.gz and espnet-an4/
    temp_directory: Path
    thread_count: int
    repeat_count: int

    @property
    def environment(self) -> dict[str, str]:
        return os.environ | {"OMP_NUM_THREADS": str(self.thread_count)}

    def compare_timings(
        self,
        task: str,
        time_voxmake: Callable[[], Timing],
        time_espnet: Callable[[], Timing],
        compare_outputs: Callable[[Any, Any], str],
        note: str = "",
    ) -> Comparison:
        """The two alternate, so that a change in the machine's load affects both."""
        print(f"{task}...", file=sys.stderr, flush=True)
        pairs = [(time_voxmake(), time_espnet()) for _ in range(self.repeat_count)]
        seconds = ([timing.seconds for timing in timings] for timings in zip(*pairs, strict=True))
        return Comparison(task, *seconds, compare_outputs(*(timing.output for timing in pairs[-1])), note)

    def export_to_espnet(self, bundle: Bundle, name: str) -> Path:
        """Write `bundle` as an ESPnet pack, and return its directory."""
        write_pack(bundle, self.temp_directory / name)
        return self.temp_directory / name

    @contextmanager
    def start_peer(self, script: str, directory: Path | None = None) -> Iterator[Callable[..., Timing]]:
        """Yield a function that calls those of peer/`script`.py in ESPnet's process, and times them there."""
        connection, peer_connection = Pipe()

        def call_peer(function: str, *arguments: Any) -> Timing:
            connection.send((function, arguments))
            return Timing(*connection.recv())

        with (
            subprocess.Popen(
                [self.espnet_python, PEER_SCRIPTS / "serve.py", script, str(peer_connection.fileno())],
                pass_fds=[peer_connection.fileno()],
                cwd=directory or self.temp_directory,
                env=self.environment,
                stdout=sys.stderr,
            ),
            connection,
        ):
            peer_connection.close()
            yield call_peer
