"""Planning, checking and building the manifest of a custom corpus from benchmarks/tables.py."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tables
from jobs import CONFIG_FILE, SNAKEMAKE, measure_stage, write_config
from measurement import Measurement
from processes import measure_command
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.utils.tables import read_table, write_table

ROW_COUNTS = (3_000, 30_000)


def measure_all(data_directory: Path) -> Iterator[Measurement]:
    for row_count in ROW_COUNTS:
        directory = Path(str(row_count))
        directory.mkdir()
        with contextlib.chdir(directory):
            yield from _measure_size(row_count)


def _measure_size(row_count: int) -> Iterator[Measurement]:
    tables.write_input_manifest(row_count)
    write_config(recipes={"custom": {"extends": "quick", "corpus": {"splits": {"train": "train.csv"}}}})
    for name in ("first plan", "next plan"):
        usage = measure_command(*SNAKEMAKE, "-n", "results/custom/wer.tsv")
        yield Measurement(f"`snakemake -n`, a table's {name}", row_count, "rows", usage)
    # It exits with an error if a requirement is missing on this machine.
    usage = measure_command("voxmake", "doctor", "custom", "--configfile", CONFIG_FILE, may_fail=True)
    yield Measurement("`voxmake doctor`", row_count, "rows", usage)
    split = {"source": Path("train.csv").resolve(), "reader": "listed", "language": "en", "split": "train"}
    settings = {"index": [], "shards": ["."], "text": {}, "durations": {}, "sample_rate": tables.SAMPLE_RATE}
    yield Measurement(
        "Rule `manifest`, a table", row_count, "rows", measure_stage("manifest", split | settings)
    )
    table = read_table(Path("manifest", MANIFEST_FILE))
    is_test = table.index % 10 == 0
    for name, subset in {"train": table[~is_test], "test": table[is_test]}.items():
        Path(name).mkdir()
        write_table(subset, Path(name, MANIFEST_FILE))
    splits = {
        "train_manifests": ["train"],
        "train_shards": ["."],
        "valid_manifests": [],
        "test_manifest": "test",
        "test_shards": ["."],
    }
    usage = measure_stage("check", splits | {"test_set": "test", "joins_segments": False})
    yield Measurement("Rule `check`", row_count, "rows", usage)
