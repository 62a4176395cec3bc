"""Times each rule, command and Python call at two sizes, with baselines, and prints a Markdown table.

It needs GNU time. Debian's sctk, irstlm, sentencepiece and curl provide the other baselines.
"""

import argparse
import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

from measurement import HEADER, format_rows

# Each is a module here, whose `measure_all` writes to the current directory.
GROUPS = ("startup", "audio_rules", "text_rules", "custom_corpus", "scoring", "models", "inference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.getenv("VOXMAKE_DATA", "."),
        help="The directory with an4.tar.gz and espnet-an4/. Default: $VOXMAKE_DATA, or else `.`",
    )
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    arguments = parser.parse_args()
    data_directory = arguments.data.resolve()
    benchmarks = Path(__file__).resolve().parents[1]
    # The other benchmarks generate the corpora. tests/support has the tiny models and the loopback servers.
    sys.path += [str(benchmarks), str(benchmarks.with_name("tests"))]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    os.environ.update(
        PATH=search_path, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )
    print(HEADER, flush=True)
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
            measurements = importlib.import_module(name).measure_all(data_directory)
            print(*format_rows(measurements), sep="\n", flush=True)


if __name__ == "__main__":
    main()
