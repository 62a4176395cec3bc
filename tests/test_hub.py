"""Downloading a checkpoint from a mock Hub, scoring it, and pushing it back as a bundle."""

import os
import shutil
import subprocess
import sys

import pytest
from support.an4 import get_espnet_model_path
from support.corpus import make_kathbath_files, write_tree
from support.fork_server import make_fork_server_env
from support.hub import serve_hub
from support.stages import read_tsv_rows
from support.workflow import parse_job_counts, run_snakemake
from voxmake.cli.push import collect_files_to_push

pytestmark = pytest.mark.xdist_group("hub")

REPOSITORY_ID = "viks66/asr_train_asr_raw_hindi_bpe500"
MODEL = "results/kathbath-pretrained/hindi/model"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    source = get_espnet_model_path("conformer")
    files = {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    with serve_hub(tmp_path_factory.mktemp("hf_home")) as server:
        server.repositories[REPOSITORY_ID] = {"private": False, "files": files | {"run_me.py": b"raise"}}
        yield server


@pytest.fixture(scope="module")
def scored_run(tmp_path_factory, hub):
    directory = tmp_path_factory.mktemp("scored")
    test_only = {name: content for name, content in make_kathbath_files().items() if "/test/" in name}
    config = {
        "sources": {"kathbath": str(write_tree(directory / "corpus", test_only))},
        "recipes": {"kathbath-pretrained": {"corpus": {"test_sets": ["test"]}}},
    }
    return directory, run_snakemake(
        directory, "results/kathbath-pretrained/hindi/wer.tsv", env=hub.env, **config
    )


def run_voxmake(hub, directory, *arguments, exit_code=0, **env):
    command = [sys.executable, "-m", "voxmake", *arguments]
    environment = {**os.environ, **make_fork_server_env(os.getenv("PYTHONPATH")), **hub.env, **env}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == exit_code, process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout + process.stderr


def test_published_checkpoint_is_scored_without_the_training_set(hub, scored_run):
    directory, output = scored_run
    assert {"pretrained", "decode"} <= set(parse_job_counts(output))
    assert not {"train", "tokenizer"} & set(parse_job_counts(output))
    assert read_tsv_rows(directory / MODEL / "../wer.tsv")[0]["sentences"] == "2"
    assert "run_me.py" not in hub.fetched_files


def test_pushed_bundle_is_private_has_scores_and_loads(hub, scored_run):
    directory, _ = scored_run
    (directory / MODEL / "my notes.txt").write_text("not for the Hub")
    assert f"{hub.url}/me/model" in run_voxmake(hub, directory, "push", MODEL, "me/model")
    pushed = hub.repositories["me/model"]
    assert pushed["private"]
    assert set(pushed["files"]) == {"README.md", "settings.json", "tokenizer.model", "model.safetensors"}
    card = pushed["files"]["README.md"].decode()
    assert f"| test | 2 | {read_tsv_rows(directory / MODEL / '../wer.tsv')[0]['err']} |" in card
    assert "beam: 20" in card
    assert REPOSITORY_ID in card
    for private_text in (str(directory), "है"):
        assert not any(private_text.encode() in content for content in pushed["files"].values())

    audio_path = "corpus/kb_data_clean_m4a/hindi/test/audio/100-0-f.m4a"
    expected = (directory / MODEL / "../test/hyp.txt").read_text().splitlines()[0]
    # The audio is a tone, in which no speech would be detected.
    arguments = "transcribe", "me/model", audio_path, "--no-vad"
    assert (
        run_voxmake(hub, directory, *arguments, HF_HUB_DISABLE_PROGRESS_BARS="1").split() == expected.split()
    )


def test_card_omits_scores_of_different_search_settings(scored_run, tmp_path):
    model = shutil.copytree((scored_run[0] / MODEL).parent, tmp_path / "hindi") / "model"
    assert b"## Scores" in collect_files_to_push(model)["README.md"]
    (model / "settings.json").write_text(
        (model / "settings.json").read_text().replace('"beam": 20', '"beam": 5')
    )
    assert b"## Scores" not in collect_files_to_push(model)["README.md"]


def test_public_repository_bad_token_and_missing_model_are_reported(hub, scored_run):
    directory, _ = scored_run
    hub.repositories["me/open"] = {"private": False, "files": {}}
    assert "exists and is public" in run_voxmake(hub, directory, "push", MODEL, "me/open", exit_code=1)
    assert not hub.repositories["me/open"]["files"]
    assert "hf auth login" in run_voxmake(
        hub, directory, "push", MODEL, "me/new", exit_code=1, HF_TOKEN="hf_wrong"
    )
    assert "could not be fetched" in run_voxmake(hub, directory, "import", "me/missing", "out", exit_code=1)
    assert not (directory / "out").exists()
