"""`voxmake doctor`."""

import shutil
from types import SimpleNamespace

import pytest
import yaml
from support.corpus import make_kathbath_archives, make_kathbath_files, write_tree
from support.server import serve_files
from typer.testing import CliRunner
from voxmake.cli.app import app


@pytest.fixture
def run_doctor(workdir, monkeypatch):
    """Run the command as on a machine with no GPU driver and no SLURM, and return its error lines."""
    which = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name: None if name in ("sbatch", "nvidia-smi") else which(name)
    )

    def run(*targets, **config):
        (workdir / "site.yaml").write_text(yaml.safe_dump(config))
        result = CliRunner().invoke(
            app, ["doctor", *targets, "--configfile", "site.yaml"], catch_exceptions=False
        )
        errors = [line for line in result.stdout.splitlines() if line.startswith("FAULT")]
        assert result.exit_code == bool(errors)
        return "\n".join(errors)

    return run


def test_valid_setup_has_no_errors(run_doctor, workdir):
    source = write_tree(workdir / "corpus", make_kathbath_files())
    assert not run_doctor()
    assert not run_doctor("results/kathbath/hindi/wer.tsv", sources={"kathbath": str(source)})


def test_one_run_reports_every_error_with_its_fix(run_doctor, monkeypatch):
    monkeypatch.setenv("PATH", "")
    errors = run_doctor("an4", "demo", sources={"an4": "missing.tar.gz"}, cluster={"account": "speech"})
    for expected_hint in (
        "Set it to the corpus's location",
        "install ffmpeg",
        "install espeak-ng",
        "Use a login node",
    ):
        assert expected_hint in errors


def test_insufficient_disk_and_unreachable_url_are_reported(run_doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with serve_files(
        make_kathbath_archives(make_kathbath_files()) | {"clean/valid_audio.tar": 403}
    ) as server:
        errors = run_doctor("kathbath/hindi", sources={"kathbath": server.url})
    assert "valid_audio.tar cannot be fetched (403)" in errors
    assert "1.0 GB free, and about 4.2 GB needed" in errors


def test_custom_corpus_without_its_source_is_reported(run_doctor):
    assert "owsm-ctc/multi: The corpus owsm has no source" in run_doctor("owsm-ctc")
