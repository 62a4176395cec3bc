"""Times voxmake beside ESPnet 202611, on the same weights, audio and threads, and prints a table."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

import torch
from harness import TABLE_HEADER, Benchmark
from voxmake.utils.devices import select_device

# Modules of this directory, each with a function `run_comparisons(benchmark)`.
MODULES = (
    "search",
    "startup",
    "preparation",
    "step",
    "epoch",
    "multitask_step",
    "convergence",
    "multitask",
    "alignment",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="One that can import ESPnet.")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.getenv("VOXMAKE_DATA", "."),
        help="The directory with an4.tar.gz and espnet-an4/. Default: $VOXMAKE_DATA, or else `.`",
    )
    parser.add_argument("--only", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    select_device()
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"{instructions}, {arguments.threads} threads, PyTorch {torch.__version__}\n")
    print(TABLE_HEADER, flush=True)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as temp_directory:
            benchmark = Benchmark(
                arguments.python.absolute(),
                arguments.data.resolve(),
                Path(temp_directory),
                arguments.threads,
                arguments.repeats,
            )
            for comparison in importlib.import_module(name).run_comparisons(benchmark):
                print(comparison.format_row(), flush=True)


main()
