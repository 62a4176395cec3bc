"""Times a dry run of all 12 Kathbath languages, with no data, against that of an empty Snakefile."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SNAKEFILE = Path(__file__).resolve().parents[1] / "workflow/Snakefile"


def time_dry_run(directory: str, *arguments: str | Path) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "snakemake", "-n", *arguments], cwd=directory, check=True, capture_output=True
    )
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "Snakefile").touch()
        pairs = [
            (
                time_dry_run(directory),
                time_dry_run(directory, "results/kathbath/wer.tsv", "--snakefile", SNAKEFILE),
            )
            for _ in range(repeats)
        ]
    empty_s, full_s = (statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = [voxmake_s / baseline_s for baseline_s, voxmake_s in pairs]
    print(f"empty Snakefile {empty_s:.2f} s, 12 languages {full_s:.2f} s")
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
