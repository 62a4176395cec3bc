"""Start-up time, and the commands that it dominates."""

from collections.abc import Iterator
from pathlib import Path

from jobs import SNAKEMAKE, write_config
from measurement import Measurement
from processes import measure_command


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    yield Measurement(
        "`voxmake --help`",
        1,
        "call",
        measure_command("voxmake", "--help"),
        {"python": measure_command("python", "-c", "")},
    )
    yield Measurement("`voxmake init`", 1, "directory", measure_command("voxmake", "init", "work"))
    write_config()
    Path("empty.smk").touch()
    for language_count, target in ((1, "kathbath/urdu"), (12, "kathbath")):
        baselines = {"an empty Snakefile": measure_command("snakemake", "-n", "--snakefile", "empty.smk")}
        usage = measure_command(*SNAKEMAKE, "-n", f"results/{target}/wer.tsv")
        yield Measurement("`snakemake -n`, Kathbath", language_count, "languages", usage, baselines)
