"""What a push leaves in a repository of a mock Hub, and what planning fetches from one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from support.an4 import EXPERIMENT_DIRECTORY, get_espnet_model_path
from support.hub import serve_hub
from support.stages import plan_experiment
from voxmake.models.importers.hub import download_file, upload_bundle
from voxmake.models.importers.loading import load_bundle, open_model
from voxmake.utils.errors import UserError

BUNDLE = {"settings.json": b"{}", "tokenizer.model": b"tokens", "model.safetensors": b"weights"}
LANGUAGE_MODELS = {"ngram.safetensors": b"phrases", "lm.safetensors": b"lm"}
FAIRSEQ_MODEL = {
    "config.json": b'{"model_type": "wav2vec2"}',
    "vocab.json": b'{"<s>": 0, "<pad>": 1, "A": 2}',
}
WEIGHTS = {"model.safetensors": b"weights", f"{EXPERIMENT_DIRECTORY}/valid.acc.ave.pth": b"weights"}


@pytest.fixture
def hub(workdir, monkeypatch):
    """A mock Hub that this process's client uses."""
    with serve_hub(workdir / "hf_home") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", server.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        yield server


def add_repository(hub, files, is_private=True, **options):
    hub.repositories["me/model"] = {"private": is_private, "files": dict(files), **options}
    return hub.repositories["me/model"]


def test_only_the_chosen_language_adapter_is_downloaded(hub):
    adapters = {f"adapter.{language}.safetensors": b"adapter" for language in ("eng", "hin")}
    add_repository(hub, FAIRSEQ_MODEL | {"model.safetensors": b"weights"} | adapters)
    with open_model("me/model") as (directory, hub_id):
        download_file(hub_id, "adapter.hin.safetensors")
    assert hub.fetched_files & adapters.keys() == {"adapter.hin.safetensors"}
    assert (directory / "adapter.hin.safetensors").is_file()


def plan_pretrained():
    return plan_experiment(".", model={"from": "me/model"}).model.pretrained[0]


def test_public_changes_a_private_repository_only_after_the_upload(hub, caplog):
    repository = add_repository(hub, BUNDLE, rejects_commits=True)
    with pytest.raises(UserError, match="Could not push"):
        upload_bundle("me/model", BUNDLE, is_public=True)
    assert repository["private"]
    repository["rejects_commits"] = False
    upload_bundle("me/model", BUNDLE, is_public=False)
    assert repository["private"]
    upload_bundle("me/model", BUNDLE, is_public=True)
    assert not repository["private"]
    assert "now public" in caplog.text


def test_a_second_push_removes_the_stale_parts_of_the_bundle_and_nothing_else(hub, caplog):
    other_files = {".gitattributes": b"", "LICENSE": b"text", "old/ngram.safetensors": b"kept"}
    repository = add_repository(hub, BUNDLE | LANGUAGE_MODELS | other_files)
    new_bundle = BUNDLE | {"lm.safetensors": b"new lm"}
    upload_bundle("me/model", new_bundle, is_public=False)
    assert repository["files"] == new_bundle | other_files
    assert "Removed ngram.safetensors" in caplog.text and "history" in caplog.text


@pytest.mark.parametrize("weights_name", ["model.safetensors", "pytorch_model.bin", "exp/asr/valid.pth"])
def test_a_push_does_not_overwrite_another_kind_of_model(hub, weights_name):
    files = FAIRSEQ_MODEL | {weights_name: b"other weights"}
    repository = add_repository(hub, files)
    with pytest.raises(UserError, match="not part of a voxmake bundle"):
        upload_bundle("me/model", BUNDLE, is_public=True)
    assert repository == {"private": True, "files": files}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b'{"model_type": "bert"}'}, "me/model has the model_type 'bert'"),
        ({"config.json": b'{"model_type": "wav2vec2", "add_adapter": true}'}, "add_adapter"),
        (
            FAIRSEQ_MODEL
            | {"config.json": b'{"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForPreTraining"]}'},
            "no CTC head",
        ),
        ({f"{EXPERIMENT_DIRECTORY}/config.yaml": b"encoder: rnn"}, "me/model uses .* encoder: 'rnn'"),
        ({"model.nemo": b"weights"}, "holds no model"),
    ],
)
def test_an_unsupported_model_is_rejected_before_its_weights_are_fetched(hub, files, message):
    add_repository(hub, files | WEIGHTS)
    with pytest.raises(UserError, match=message):
        plan_pretrained()
    with pytest.raises(UserError, match=message):
        load_bundle("me/model")
    assert hub.fetched_files <= files.keys() - {"model.nemo"}


def test_an_unsupported_upstream_is_rejected_by_planning_without_torch(hub):
    add_repository(hub, {"config.json": b'{"model_type": "bert"}'} | WEIGHTS)
    model = {"upstream": {"name": "me/model"}, "normalize": "none"}
    config = {"recipes": {"own": {"extends": "an4-base", "model": model}}}
    script = (
        "import json, sys; sys.modules['torch'] = sys.modules['pandas'] = None\n"
        "from voxmake.config.loading import Config\n"
        "from voxmake.pipeline.planning.planner import Planner\n"
        "Planner(Config(json.loads(sys.argv[1]))).get_experiment('own', 'en').model.upstream"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, json.dumps(config)], capture_output=True, text=True
    )
    assert "UserError: me/model has the model_type 'bert'" in process.stderr
    assert hub.fetched_files == {"config.json"}


def test_a_supported_espnet_model_is_planned_from_its_config_alone(hub):
    name = f"{EXPERIMENT_DIRECTORY}/config.yaml"
    meta = {"files": {"asr_model_file": list(WEIGHTS)[1]}, "yaml_files": {"asr_train_config": name}}
    configs = {
        name: (get_espnet_model_path("conformer") / name).read_bytes(),
        "meta.yaml": json.dumps(meta).encode(),
    }
    add_repository(hub, configs | WEIGHTS)
    plan_pretrained()
    assert hub.fetched_files == configs.keys()


def test_planning_offline_gives_the_same_stage(hub, monkeypatch):
    add_repository(hub, FAIRSEQ_MODEL)
    expected_path = plan_pretrained().path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(hub.env["HF_HOME"])
    assert plan_pretrained().path == expected_path


def test_a_stored_model_is_planned_whatever_its_repository_holds_now(hub):
    stage = plan_pretrained()
    Path(stage.path).mkdir(parents=True)
    add_repository(hub, {"config.json": b'{"model_type": "bert"}'})
    assert plan_pretrained().path == stage.path
