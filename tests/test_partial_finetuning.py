"""Fine-tuning the top layers of a pretrained encoder, or low-rank updates of its matrices."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from support.corpus import make_kathbath_files, write_tree
from support.models import make_tiny_model, make_tone_dataset
from support.stages import build_stage, plan_experiment
from support.training import StopAtStep, assert_same_weights, collate_utterances, make_trainer
from support.upstreams import TINY_FAMILIES, save_tiny_family, save_tiny_upstream
from voxmake.config.training import LoraSettings, TrainSettings
from voxmake.models.bundle import Bundle
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.nn.lora import LoraLinear, merge_lora
from voxmake.training.finetune import select_trained_parameters
from voxmake.training.loss import AsrLoss
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")

ADAMW = {"type": "adamw", "lr": 0.01, "warmup_steps": 1}


@pytest.fixture(scope="module", params=[*TINY_FAMILIES, "wavlm", "conformer"])
def pretrained_model(request, tmp_path_factory):
    """A CTC model on each family of upstreams, and one of voxmake's own. Tests must copy it."""
    if request.param == "conformer":
        return make_tiny_model(block="conformer", decoder=None)
    directory = tmp_path_factory.mktemp(request.param)
    (save_tiny_family if request.param in TINY_FAMILIES else save_tiny_upstream)(directory, request.param)
    info, upstream = read_upstream(directory, None, 2)
    model = make_tiny_model(block="upstream", upstream={"fetched": info}, normalize="none", decoder=None)
    model.load_upstream(upstream.state_dict())
    return model


def copy_for_training(model, **settings):
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    select_trained_parameters(model, TrainSettings(**settings))
    return model


def list_changed_names(before, after):
    return [name for name in before if not torch.equal(before[name], after[name])]


def test_a_lora_layer_starts_as_its_base_and_adds_the_scaled_product():
    base, x = torch.nn.Linear(5, 3), torch.randn(4, 5)
    layer = LoraLinear(base, LoraSettings(rank=2, alpha=6))
    assert torch.equal(layer(x), base(x))
    torch.nn.init.normal_(layer.lora_up)
    torch.testing.assert_close(layer(x), base(x) + 3 * x @ layer.lora_down.T @ layer.lora_up.T)


def test_lora_changes_only_linear_layers_resumes_exactly_and_is_merged(tmp_path, pretrained_model):
    def create_trainer(name):
        model = copy_for_training(pretrained_model, lora={"rank": 2})
        utterances = make_tone_dataset(4)
        return make_trainer(tmp_path / name, model, utterances, valid=utterances, batch_s=2, optimizer=ADAMW)

    whole, stopped, resumed = map(create_trainer, ("whole", "resumed", "resumed"))
    whole.train()
    stopped.train(StopAtStep(stopped, 1))
    checkpoint = torch.load(tmp_path / "resumed/step-1.pt")["network"]
    assert not any(".base." in name for name in checkpoint)
    resumed.train()
    assert_same_weights(resumed.model, whole.model)

    merged = copy.deepcopy(pretrained_model)
    merged.load_state_dict(load_file(tmp_path / "whole/epoch-2.safetensors"))
    batch = collate_utterances(make_tone_dataset(2))
    actual, expected = (model.eval().encode(batch.audio, batch.lengths) for model in (merged, whole.model))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for layer, original in zip(
        merged.encoder.get_layers(), pretrained_model.encoder.get_layers(), strict=True
    ):
        linear_names = {name for name, module in layer.named_modules() if isinstance(module, torch.nn.Linear)}
        changed_names = list_changed_names(original.state_dict(), layer.state_dict())
        assert set(changed_names) == {f"{name}.weight" for name in linear_names}
    assert not torch.equal(merged.ctc.weight, pretrained_model.ctc.weight)


@pytest.mark.parametrize("settings", [{"top_layers": 1}, {"top_layers": 1, "lora": {"rank": 2}}])
def test_only_the_top_layers_and_the_head_train(tmp_path, pretrained_model, settings):
    model, utterances = copy_for_training(pretrained_model, **settings), make_tone_dataset(2)
    make_trainer(tmp_path, model, utterances, valid=utterances, optimizer=ADAMW).train()
    changed_names = list_changed_names(pretrained_model.state_dict(), merge_lora(model.state_dict()))
    top_layer = next(
        name for name, module in model.named_modules() if module is model.encoder.get_layers()[1]
    )
    assert all(name.startswith((top_layer, "ctc.", "postencoder.")) for name in changed_names)
    assert any(name.startswith(top_layer) for name in changed_names)


def test_activation_checkpointing_gives_lora_the_same_gradients(pretrained_model):
    def compute_gradients(activation_checkpointing):
        model = copy_for_training(pretrained_model, lora={"rank": 2}).train()
        loss_module = AsrLoss(model, TrainSettings(activation_checkpointing=activation_checkpointing))
        losses = loss_module(collate_utterances(make_tone_dataset(2))).losses
        return torch.autograd.grad(
            losses.sum(), [tensor for tensor in model.parameters() if tensor.requires_grad]
        )

    torch.testing.assert_close(compute_gradients(True), compute_gradients(False), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_layers": 3}, "train.top_layers is 3, but the encoder has 2"),
        ({"lora": {}, "freeze": ["encoder"]}, "leaves train.lora no layer"),
    ],
)
def test_settings_that_the_model_cannot_satisfy_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        copy_for_training(make_tiny_model(decoder=None), **settings)


@pytest.mark.slow
def test_a_recipe_with_lora_gives_a_plain_bundle_and_needs_pretrained_weights(workdir):
    corpus = write_tree(workdir / "corpus", make_kathbath_files())
    train = {"criterion": "loss", "lora": {"rank": 2}, "optimizer": ADAMW}
    with pytest.raises(UserError, match=r"train\.lora needs an encoder with pretrained weights"):
        plan_experiment(corpus, train=train)
    save_tiny_family(workdir / "source", "parakeet")
    model = {
        "upstream": {"name": "source"},
        "encoder": {"block": "upstream"},
        "normalize": "none",
        "decoder": None,
    }
    experiment = plan_experiment(corpus, model=model, train=train, decode={"search": "greedy"})
    after = Bundle.load(build_stage(experiment, experiment.model.bundle)).model.state_dict()
    before = read_upstream(workdir / "source", None, None)[1].state_dict()
    name = "encoder.stack.layers.0.feed_forward1.linear1.weight"
    # The mean of two epochs' updates of rank 2.
    assert 0 < torch.linalg.matrix_rank(after[name] - before[name], atol=1e-5) <= 4
    assert not any("norm" in name for name in list_changed_names(before, after))
