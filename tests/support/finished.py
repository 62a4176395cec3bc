"""A working directory in which `an4` and `an4-base` have finished a short training."""

import pytest

from support import get_data_path
from support.workflow import run_snakemake

TARGETS = "results/an4/report.html", "results/an4-base/en/wer.tsv"


def make_site_config(**base_train_overrides):
    short_training = {"epochs": 2, "epoch_steps": 4, "batch_s": 10, "optimizer": {"warmup_steps": 10}}
    return {
        "sources": {"an4": str(get_data_path("an4.tar.gz"))},
        "recipes": {
            "an4-base": {"train": short_training | base_train_overrides},
            "an4": {
                "train": short_training | {"epochs": 3, "epoch_steps": 50, "seed": 0},
                "decode": {"length_bonus": 5},  # So few steps would otherwise give empty transcripts.
            },
        },
    }


@pytest.fixture(scope="session")
def finished_workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    run_snakemake(directory, *TARGETS, **make_site_config())
    return directory
