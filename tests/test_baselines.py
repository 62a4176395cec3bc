"""Hashes and stored settings depend on the baselines, and not on defaults or Python names."""

import dataclasses
import json
import shutil

import pytest
from pydantic import Field, create_model
from support.snapshots import RELEASED_DIRECTORY
from support.snapshots.baselines import list_hashed_classes
from voxmake.config.base import Settings, compute_hash
from voxmake.config.baselines import BASELINES, NO_BASELINE
from voxmake.config.bundle import BundleSettings
from voxmake.config.data import TokenSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import LmTrainSettings, NgramSettings
from voxmake.config.model import EncoderSettings, ModelSettings, PretrainedSettings
from voxmake.config.resolved import read_resolved_config
from voxmake.config.training import TrainSettings
from voxmake.pipeline.planning.stage import Store
from voxmake.pipeline.planning.stage_spec import HashKey
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS
from voxmake.pipeline.stages._arguments import call_stage


@pytest.fixture
def change_default():
    """Return a function that changes a field's default for the duration of the test."""
    originals = []

    def set_default(settings_class, name, value):
        settings_class.model_fields[name].default = value
        # A class's validator contains those of its nested classes.
        for dependent in (settings_class, ModelSettings, BundleSettings):
            dependent.model_rebuild(force=True)

    def change(settings_class, name, value):
        originals.append((settings_class, name, settings_class.model_fields[name].default))
        set_default(settings_class, name, value)

    yield change
    for original in reversed(originals):
        set_default(*original)


def test_every_hashed_setting_has_a_baseline_entry():
    classes = list_hashed_classes()
    missing = [
        f"{settings_class.__name__}.{key}"
        for settings_class in classes
        for name, key in settings_class.get_serialized_names().items()
        if name not in settings_class.HASH_EXCLUDED and key not in BASELINES.get(settings_class.__name__, {})
    ]
    assert missing == [], "Add these to config/baselines.py, or to `HASH_EXCLUDED` if they change no result."
    assert {settings_class.__name__ for settings_class in classes} == BASELINES.keys()


def test_only_required_settings_lack_a_baseline_value():
    for settings_class in list_hashed_classes():
        section = BASELINES.get(settings_class.__name__, {})
        for name, key in settings_class.get_serialized_names().items():
            if section.get(key) is NO_BASELINE:
                assert settings_class.model_fields[name].is_required(), f"{settings_class.__name__}.{key}"


def test_a_changed_default_changes_the_hash_only_for_those_who_get_the_new_value(change_default):
    released_hash, wider_hash = compute_hash(DecodeSettings()), compute_hash(DecodeSettings(beam=40))
    change_default(DecodeSettings, "beam", 40)
    assert compute_hash(DecodeSettings(beam=20)) == released_hash
    assert compute_hash(DecodeSettings()) == wider_hash != released_hash


def test_a_changed_nested_default_changes_the_hash(change_default):
    released_hash = compute_hash(ModelSettings(encoder={}))
    change_default(EncoderSettings, "blocks", 6)
    assert compute_hash(ModelSettings(encoder={})) != released_hash
    assert compute_hash(ModelSettings(encoder={"blocks": 12})) == released_hash


def test_a_changed_default_does_not_reach_language_model_training(change_default):
    expected = LmTrainSettings().to_train_settings()
    change_default(TrainSettings, "criterion", "latest")
    assert TrainSettings().criterion == "latest"
    assert LmTrainSettings().to_train_settings() == expected


def test_an_arpa_file_is_accepted_after_the_default_order_changes(change_default):
    stored = NgramSettings(arpa="words.arpa").to_stored()
    change_default(NgramSettings, "order", 4)
    assert NgramSettings(arpa="words.arpa").order == 4
    assert NgramSettings.from_stored(stored).order == 3


def test_a_command_line_keeps_its_meaning_when_a_default_changes(change_default):
    expected = {
        "decode": DecodeSettings(ctc_weight=0.5, batch_s=7),
        "model": ModelSettings(decoder=None),
        "start": PretrainedSettings(source="bundle"),
    }
    arguments = json.loads(json.dumps(expected, default=Settings.to_stored))
    change_default(DecodeSettings, "beam", 40)
    change_default(EncoderSettings, "blocks", 6)
    actual = {}

    def run(
        decode: DecodeSettings,
        model: ModelSettings | PretrainedSettings,
        start: ModelSettings | PretrainedSettings,
    ):
        actual.update(decode=decode, model=model, start=start)

    call_stage(run, arguments)
    assert actual == expected


def test_a_key_that_stored_settings_lack_takes_its_baseline(change_default, tmp_path):
    for name in ("bundle/settings.json", "run/chosen.json"):
        path = shutil.copy(RELEASED_DIRECTORY / name, tmp_path)
        values = json.loads((RELEASED_DIRECTORY / name).read_text())
        del values["model"]["encoder"]["positions"]
        (tmp_path / path).write_text(json.dumps(values))
    change_default(EncoderSettings, "positions", "absolute")
    assert ModelSettings(encoder={}).encoder.positions == "absolute"
    assert BundleSettings.read(tmp_path).model.encoder.positions == "latest"
    assert read_resolved_config(tmp_path).model.encoder.positions == "latest"


def test_a_renamed_field_keeps_its_key_and_hash():
    renamed_class = create_model(
        "TokenSettings", __base__=Settings, vocabulary_size=(int, Field(default=1000, alias="size"))
    )
    for size in (500, 1000):
        renamed = renamed_class.model_validate({"size": size})
        assert (
            renamed == renamed_class(vocabulary_size=size) == renamed_class.from_stored(renamed.to_stored())
        )
        assert renamed.model_dump() == {"size": size}
        assert compute_hash(renamed) == compute_hash(TokenSettings(size=size))


def test_renamed_and_added_stage_parameters_keep_the_hash(monkeypatch):
    store = Store()
    manifest = store.add("index", "corpus", {"archive_name": "corpus.tar"}, {})
    arguments = {"tokens": TokenSettings(), "has_tags": False}
    expected = store.add("tokenizer", "corpus", arguments, {"manifest": manifest}).path
    spec = dataclasses.replace(
        STAGE_SPECS["tokenizer"],
        arguments={"token_settings": HashKey("tokens"), "seed": HashKey(baseline=0)},
        inputs={"train_manifest": HashKey("manifest"), "extra_text": HashKey(baseline=[])},
    )
    monkeypatch.setitem(STAGE_SPECS, "tokenizer", spec)

    def plan_tokenizer(seed, extra_text):
        arguments = {"token_settings": TokenSettings(), "seed": seed}
        inputs = {"train_manifest": manifest, "extra_text": extra_text}
        return store.add("tokenizer", "corpus", arguments, inputs).path

    assert plan_tokenizer(0, []) == expected
    assert len({expected, plan_tokenizer(1, []), plan_tokenizer(0, [manifest])}) == 3


def test_a_stage_parameter_without_a_hash_key_is_rejected():
    with pytest.raises(ValueError, match="StageSpec has"):
        Store().add("index", "corpus", {"archive_name": "corpus.tar", "strict": True}, {})
