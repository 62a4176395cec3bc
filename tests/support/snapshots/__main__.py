"""Adds new recipes, settings and commands to the snapshots: cd tests && ../run python -m support.snapshots

A recorded value is never overwritten. To accept an intended change, delete the value first.
"""

import argparse
import json
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from support.snapshots import RELEASED_DIRECTORY, read_snapshot
from support.snapshots.baselines import describe_baselines
from support.snapshots.commands import describe_commands
from support.snapshots.corpus import write_user_corpus
from support.snapshots.hashes import (
    RUN_NAME_STAGES,
    compute_run_name,
    compute_stage_hashes,
    list_experiments,
    make_config,
)
from support.snapshots.weights import project_weights, summarize_demo, train_short_demo


def extend_snapshot(name, entries):
    """Write one entry per line, so that a diff names what changed."""
    path = RELEASED_DIRECTORY / f"{name}.json"
    entries = dict(entries)
    for key, recorded in (read_snapshot(name) if path.exists() else {}).items():
        entries[key] = _merge_entry(recorded, entries.get(key, recorded))
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(entries.items())]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def _merge_entry(recorded, current):
    if isinstance(recorded, dict):
        return recorded | {key: value for key, value in current.items() if key not in recorded}
    if isinstance(recorded, list) and isinstance(recorded[0], str):
        return list(dict.fromkeys(recorded + current))
    return recorded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demo-results", type=Path, help="the results directory of `snakemake --cores 1`")
    demo_results = parser.parse_args().demo_results
    if demo_results:
        extend_snapshot("demo", summarize_demo(demo_results))
    extend_snapshot("baselines", describe_baselines())
    extend_snapshot("commands", describe_commands())
    with TemporaryDirectory() as directory, chdir(directory):
        write_user_corpus()
        config = make_config()
        stage_hashes = {name: compute_stage_hashes(config, name) for name in list_experiments(config)}
        extend_snapshot("stage-hashes", stage_hashes)
        extend_snapshot("short-demo-weights", project_weights(train_short_demo()))
        run_names = {" ".join(key): compute_run_name(config, *key) for key in RUN_NAME_STAGES}
        extend_snapshot("run-names", run_names)


if __name__ == "__main__":
    main()
