"""Which of a user's settings are rejected as unused, and how a finished training is kept."""

from pathlib import Path
from unittest.mock import patch

import pytest
import soundfile
import voxmake
import yaml
from support.bundles import save_random_bundle
from support.models import SAMPLE_RATE, make_noise
from support.snapshots.corpus import TABLE_CORPUS, write_user_corpus
from support.stages import build_stage
from voxmake.config.loading import Config
from voxmake.config.unused import CUSTOM_READER_NAMES
from voxmake.corpora.readers import CUSTOM_READERS
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError

GREEDY = {"decode": {"search": "greedy"}}
QUICK = {"extends": "quick", "corpus": TABLE_CORPUS}


def plan_experiment(recipe):
    return Planner(Config({"recipes": {"mine": recipe}})).get_experiment("mine", "und")


@pytest.mark.parametrize(
    "recipes",
    [
        # Inherited from voxmake's own layer of the recipe, from a parent, and from the user's parent.
        {"an4": GREEDY | {"lm": {"ngram": None}}},
        {"mine": {"extends": "kathbath", "model": {"encoder": {"block": "conformer"}}}},
        {"kathbath": {"decode": {"beam": 10}}, "mine": GREEDY | {"extends": "kathbath"}},
        # demo.yaml sets cgmlp_units.
        {"kathbath": {"model": {"encoder": {"block": "conformer"}}}},
        # Used by most of the languages, and by a derived recipe.
        {"kathbath": {"tokens": {"size": 99}}},
        {
            "an4-base": {"decode": {"beam": 3}},
            "mine": {"extends": "an4-base", "decode": {"search": "prefix"}},
        },
        # These values describe what happens.
        {"an4-base": {"train": {"ctc_weight": 1}, "decode": {"beam": 1, "lm_weight": 0}}},
        {"kathbath": {"languages": ["urdu"]}},
        {"an4-base": {"decode": {"beam": 3}, "allow_unused": ["decode.beam"]}},
    ],
)
def test_a_setting_is_accepted_if_it_is_inherited_or_takes_effect_somewhere(recipes):
    assert Config({"recipes": recipes}).recipes != Config({}).recipes


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        (
            {"an4-base": {"decode": {"beam": 20}}},
            "Recipe an4-base: decode.beam has no effect, because the search is greedy",
        ),
        # voxmake's an4 extends an4-base, and does use this.
        ({"an4-base": {"decode": {"max_length_ratio": 1}}}, r"allow_unused: \[decode.max_length_ratio\]"),
        (
            {"an4-base": {"train": {"ctc_weight": 0}}},
            "train.ctc_weight has no effect, because the model has no decoder",
        ),
        ({"kathbath": {"by_language": {"bengali": {"tokens": {"size": 9}}}}}, "tokens.size has no effect"),
        (
            {"kathbath": {"languages": ["urdu"], "by_language": {"hindi": {}}}},
            "by_language.hindi has no effect",
        ),
        ({"an4": {"decode": {"context_s": 1}}}, "decode.context_s has no effect"),
        ({"owsm-ctc": {"decode": {"whole_s": 9}}}, "decode.whole_s has no effect"),
        (
            {"an4": {"mix": [{"name": "b", "reader": "an4", "languages": ["en"], "sheets": {"test": "A"}}]}},
            "mix.0.sheets.test has no effect",
        ),
    ],
)
def test_an_unused_setting_is_rejected_with_its_reason(recipes, message):
    with pytest.raises(UserError, match=message):
        Config({"recipes": recipes})


def test_a_recipe_file_is_checked_without_the_overrides_of_the_site(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(yaml.safe_dump({"extends": "kathbath", "decode": {"beam": 3}}))
    assert (
        Config({"recipes": {"mine": GREEDY}}, tmp_path).get_recipe("mine", "urdu").decode.search == "greedy"
    )
    path.write_text(yaml.safe_dump({"extends": "an4-base", "decode": {"beam": 3}}))
    with pytest.raises(UserError, match=r"Recipe mine: decode\.beam has no effect"):
        Config({}, tmp_path)


def test_gpu_settings_are_rejected_on_a_cluster_without_gpus():
    with pytest.raises(
        UserError, match=r"cluster\.gpu_type has no effect, because cluster\.cpu_only is true"
    ):
        Config({"cluster": {"cpu_only": True, "gpu_type": "a100"}})


def test_a_sheet_is_rejected_for_a_split_that_is_not_a_spreadsheet(workdir):
    write_user_corpus()
    with pytest.raises(UserError, match=r"corpus\.sheets names the sheet 'A', but .*test\.csv is not"):
        plan_experiment(QUICK | {"corpus": TABLE_CORPUS | {"sheets": {"test": "A"}}}).data.plan_split("test")


def test_the_rules_know_every_custom_reader():
    assert set(CUSTOM_READER_NAMES) == CUSTOM_READERS.keys()


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (
            {"train": {"label_smoothing": 0.2}},
            "train.label_smoothing has no effect, because the model has no decoder",
        ),
        (
            {"train": None, "decode": {"search": "prefix", "lm_weight": 1}},
            "lm_weight has no effect, because the model has no Transformer",
        ),
    ],
)
def test_a_stage_rejects_a_setting_that_the_pretrained_model_does_not_use(workdir, recipe, message):
    write_user_corpus()
    save_random_bundle(workdir / "ctc", decoder=None)
    experiment = plan_experiment(
        {"languages": ["und"], "corpus": TABLE_CORPUS, "model": {"from": "ctc"}} | GREEDY | recipe
    )
    with pytest.raises(UserError, match=message):
        build_stage(experiment, experiment.evaluation.plan_decoding("test")[0])


def test_the_train_stage_rejects_a_setting_that_the_chosen_model_does_not_use(workdir):
    write_user_corpus()
    experiment = plan_experiment(QUICK | {"model": {"encoder": {"conv_kernel": 3, "merge_kernel": 3}}})
    with (
        patch("voxmake.pipeline.stages._budget._measure_candidate", return_value=(600, 10)),
        pytest.raises(
            UserError,
            match=r"model\.encoder\.merge_kernel has no effect, because model\.encoder\.block is context",
        ),
    ):
        build_stage(experiment, experiment.model.train)


@pytest.mark.parametrize(
    ("optimizer", "is_warned"),
    [
        ({"lr": 0.001}, True),
        ({"lr": 0.001, "muon_lr": 0.01}, False),
        ({"lr": 0.001, "type": "adamw"}, False),
        ({}, False),
    ],
)
def test_planning_warns_that_lr_alone_changes_little_under_muon(workdir, capsys, optimizer, is_warned):
    write_user_corpus()
    _ = plan_experiment(QUICK | {"train": {"optimizer": optimizer}}).model.train
    assert ("follow train.optimizer.muon_lr" in capsys.readouterr().err) == is_warned


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search greedy --beam 5", "beam has no effect, because the search is greedy"),
        ("--length-bonus 1", "length_bonus has no effect, because the search is greedy"),
        ("--search prefix --ctc-weight 0.5", "ctc_weight has no effect, because the search is prefix"),
        (
            "--search prefix --lm-weight 0.5",
            "lm_weight has no effect, because the model has no Transformer LM",
        ),
        ("--search greedy --arpa a.txt", "--arpa has no effect"),
        ("--task lid --beam 5", "--task lid prints no transcript"),
        ("--task lid --format json --nbest 2", "--nbest has no effect"),
    ],
)
def test_transcribe_rejects_a_flag_that_would_have_no_effect(workdir, voxmake_command, flags, message):
    directory = save_random_bundle(workdir / "model", decoder=None)
    soundfile.write("a.wav", make_noise(0.6)[0], SAMPLE_RATE)
    Path("a.txt").touch()
    assert message in voxmake_command("transcribe", directory, "a.wav", *flags.split(), fails=True)[1]


def test_vad_decides_whether_noise_is_transcribed(tmp_path):
    recognizer = voxmake.load(save_random_bundle(tmp_path / "model", decoder=None))
    recognizer.loaded.model.ctc.weight.data *= 0.05  # A confident transcript is kept even without speech.
    texts = [recognizer.transcribe(make_noise(3)[0], vad=vad).text for vad in (True, False)]
    assert texts[0] != texts[1]


def test_align_rejects_a_margin_for_words(workdir, voxmake_command):
    Path("a.txt").touch()
    flags = "--format", "words", "--margin", "1"
    assert "no effect" in voxmake_command("align", "model", "a.txt", "a.txt", *flags, fails=True)[1]
