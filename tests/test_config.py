"""Loading, merging and validating recipes."""

import copy

import pytest
from voxmake.config.loading import Config
from voxmake.config.merge import merge_nested
from voxmake.config.yaml_file import read_yaml
from voxmake.pipeline.planning.planner import Planner
from voxmake.utils.errors import UserError


def load_config(**site_config):
    return Planner(Config(site_config)).config


def test_a_nested_merge_keeps_sibling_and_protected_keys_and_does_not_modify_its_base():
    base = {"train": {"seed": 1, "optimizer": {"lr": 1, "eps": 1}}, "lm": None, "tokens": {"size": 1}}
    original = copy.deepcopy(base)
    overrides = {"train": {"optimizer": {"lr": 2, "eps": 2}}, "lm": {"ngram": {}}, "tokens": None}
    merged = merge_nested(base, overrides, protected_keys={"train.optimizer.lr"})
    assert merged == {
        "train": {"seed": 1, "optimizer": {"lr": 1, "eps": 2}},
        "lm": {"ngram": {}},
        "tokens": None,
    }
    assert base == original


def test_an_override_reaches_the_recipes_that_extend_it():
    config = load_config(recipes={"kathbath": {"decode": {"ctc_weight": 0.5}}, "mine": {"extends": "demo"}})
    decode = config.get_recipe("mine", "urdu").decode
    assert (decode.ctc_weight, decode.beam) == (0.5, 5)


def test_kathbath_has_the_published_tokens_for_each_language():
    tokens = {language: recipe.tokens for language, recipe in load_config().recipes["kathbath"].items()}
    assert len(tokens) == 12
    assert {language for language, settings in tokens.items() if settings.type == "char"} == {
        "bengali",
        "gujarati",
    }
    assert {language: settings.size for language, settings in tokens.items() if settings.size != 500} == {
        "sanskrit": 200
    }


def test_a_later_layer_overrides_an_earlier_layers_by_language():
    config = load_config(recipes={"kathbath": {"tokens": {"size": 99}}})
    assert config.get_recipe("kathbath", "sanskrit").tokens.size == 99


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        (
            {"kathbath": {"decode": {"bean": 3}}},
            "Recipe kathbath, decode: Unknown key 'bean'. Did you mean 'beam'",
        ),
        (
            {"an4": {"model": {"encoder": {"Width": 3}}}},
            "model.encoder: Unknown key 'Width'. Did you mean 'width'",
        ),
        ({"mine": {"extend": "an4"}}, "Unknown key 'extend'. Did you mean 'extends'"),
        ({"katbath": {"decode": {"beam": 3}}}, "Unknown recipe 'katbath'. Did you mean 'kathbath'"),
        ({"mine": {"extends": "an5"}}, "Unknown recipe 'an5'. Did you mean 'an4'"),
        ({"a": {"extends": "b"}, "b": {"extends": "a"}}, "in a cycle: a -> b -> a"),
        ({"kathbath": {"languages": ["urdo"]}}, "Unknown language 'urdo'. Did you mean 'urdu'"),
        ({"kathbath": {"by_language": {"hindy": {}}}}, "Unknown language 'hindy'. Did you mean 'hindi'"),
        ({"kathbath": {"corpus": {"test_sets": ["tset"]}}}, "Unknown test set 'tset'. Did you mean 'test'"),
        ({"kathbath": {"decode": {"beam": 0}}}, "decode.beam: Input should be greater than 0, not 0"),
        ({"kathbath": {"model": {"decoder": None}}}, "Set decode.search to greedy"),
        ({"kathbath": {"train": {"ctc_weight": 1}}}, "set model.decoder to null"),
        ({"kathbath": {"model": {"encoder": {"heads": 3}}}}, "must divide encoder.width"),
        ({"kathbath": {"average": {"best": 11}}}, "raise train.keep_best"),
        ({"store": {"extends": "an4"}}, "cannot be named 'store'"),
        ({"../up": {"extends": "an4"}}, "should match pattern"),
    ],
)
def test_an_invalid_recipe_is_rejected_with_a_hint(recipes, message):
    with pytest.raises(UserError, match=message):
        load_config(recipes=recipes)


@pytest.mark.parametrize(
    ("site_config", "message"),
    [({"source": {}}, "Did you mean 'sources'"), ({"sources": {"kathbat": "x"}}, "Did you mean 'kathbath'")],
)
def test_an_unknown_site_key_is_rejected(site_config, message):
    with pytest.raises(UserError, match=message):
        load_config(**site_config)


def test_a_duplicate_yaml_key_is_rejected(tmp_path):
    (tmp_path / "c.yaml").write_text("train:\n  epochs: 1\ntrain:\n  seed: 2\n")
    with pytest.raises(UserError, match=r"(?s)'train' appears twice.*line 3"):
        read_yaml(tmp_path / "c.yaml")
