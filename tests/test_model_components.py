"""The registries of components, and what a model tells the training code about its components."""

import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from support.bundles import save_random_bundle
from support.models import make_tiny_model, make_tone_dataset
from support.multitask import make_multitask_bundle
from support.toy_block import ToyBlock
from support.training import collate_utterances
from voxmake.config.encoder_blocks import ENCODER_BLOCKS, EncoderBlockSpec
from voxmake.config.model import EncoderSettings
from voxmake.config.training import OptimizerSettings, TrainSettings
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.registry import HEADS
from voxmake.training.head_losses import HEAD_LOSSES
from voxmake.training.loss import AsrLoss
from voxmake.training.optimizer import Optimizer

VALIDATE_TOY_BLOCK = """
import sys
from voxmake.config.encoder_blocks import ENCODER_BLOCKS, EncoderBlockSpec
from voxmake.config.model import ModelSettings

ENCODER_BLOCKS["toy"] = EncoderBlockSpec("support.toy_block:ToyBlock")
print(ModelSettings(encoder={"block": "toy"}).encoder.block, "torch" in sys.modules)
"""


@pytest.fixture
def toy_block(monkeypatch):
    monkeypatch.setitem(ENCODER_BLOCKS, "toy", EncoderBlockSpec("support.toy_block:ToyBlock"))


def test_settings_accept_a_registered_block_without_importing_torch():
    output = subprocess.check_output([sys.executable, "-c", VALIDATE_TOY_BLOCK], text=True)
    assert output.split() == ["toy", "False"]


def test_settings_reject_an_unregistered_block_and_suggest_the_nearest():
    with pytest.raises(ValidationError, match=r"Unknown block 'conformr'\. Did you mean 'conformer'"):
        EncoderSettings(block="conformr")


@pytest.mark.usefixtures("toy_block")
def test_a_registered_block_is_trained_by_muon():
    model = make_tiny_model(block="toy", decoder=None).train()
    weights = [block.projection.weight for block in model.encoder.blocks]
    initial_weights = [weight.detach().clone() for weight in weights]
    optimizer = Optimizer(model, OptimizerSettings(type="muon"))
    _, muon = optimizer.optimizers
    assert set(muon.param_groups[0]["params"]) == set(weights)

    loss = AsrLoss(model, TrainSettings())(collate_utterances(make_tone_dataset(2))).losses.sum()
    loss.backward()
    optimizer.step(1.0, loss)
    assert not any(map(torch.equal, weights, initial_weights))


@pytest.mark.usefixtures("toy_block")
def test_a_bundle_with_a_registered_block_loads(tmp_path):
    model = Bundle.load(save_random_bundle(tmp_path / "model", block="toy")).model
    assert [type(block) for block in model.encoder.blocks] == [ToyBlock, ToyBlock]


def test_every_head_has_a_loss():
    assert HEAD_LOSSES.keys() == HEADS.keys()


@pytest.mark.parametrize("make_model", [make_tiny_model, lambda: make_multitask_bundle().model])
def test_a_model_reports_every_parameter_that_depends_on_the_vocabulary_size(make_model):
    model = make_model()
    larger_model = AsrModel(model.settings, model.eos_id + 2)
    expected = {
        (parameter, dim)
        for parameter, larger in zip(model.parameters(), larger_model.parameters(), strict=True)
        for dim in range(parameter.dim())
        if parameter.size(dim) != larger.size(dim)
    }
    assert {(item.parameter, item.token_dim) for item in model.get_token_parameters()} == expected


def test_a_model_lists_the_layers_of_all_components_in_parameter_order():
    hybrid, multitask = make_tiny_model(), make_multitask_bundle().model
    assert hybrid.get_layers(include_pretrained=False) == [*hybrid.encoder.blocks, *hybrid.decoder.blocks]
    assert multitask.get_layers(include_pretrained=False) == [
        *multitask.encoder.blocks,
        *multitask.cues.blocks,
    ]
