"""Self-supervised front ends, and transformers' CTC models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import voxmake
from safetensors.torch import load_file
from support import require_dependency
from support.an4 import read_an4_test_set
from support.corpus import make_kathbath_files, write_tree
from support.models import SAMPLE_RATE, TINY_MODEL, make_noise, make_tiny_model, make_tone_dataset
from support.stages import build_stage, plan_experiment, read_tsv_rows
from support.training import collate_utterances
from support.upstreams import LARGE_VARIANT, save_tiny_upstream
from support.workflow import load_epoch_weights
from voxmake.config.model import ModelSettings
from voxmake.config.training import TrainSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.models.bundle import Bundle
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.importers.loading import load_bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.training.loss import AsrLoss
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")

MODEL_VARIANTS = [
    ("wav2vec2", {}),
    ("wav2vec2", LARGE_VARIANT),
    ("hubert", LARGE_VARIANT),
    ("hubert", {"feat_proj_layer_norm": False}),
    ("wavlm", {}),
    ("wavlm", LARGE_VARIANT),
    ("unispeech-sat", {}),
    ("unispeech", LARGE_VARIANT),
]


def pad_waveforms(waveforms):
    return UtteranceSet.from_arrays(waveforms).read_padded(range(len(waveforms)))


def transcribe_with_transformers(model_name, waveforms):
    from transformers import AutoModelForCTC, Wav2Vec2Processor

    processor = Wav2Vec2Processor.from_pretrained(model_name)
    model = AutoModelForCTC.from_pretrained(model_name)
    transcripts = []
    for waveform in waveforms:
        inputs = processor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_values
        with torch.no_grad():
            best_path = model(inputs).logits[0].argmax(-1)
        transcripts.append(" ".join(processor.decode(best_path).split()))
    return transcripts


@pytest.mark.parametrize(("model_type", "overrides"), MODEL_VARIANTS)
def test_a_frozen_upstream_matches_transformers_on_each_unpadded_waveform(tmp_path, model_type, overrides):
    from transformers import AutoFeatureExtractor, AutoModel

    info, upstream = read_upstream(
        save_tiny_upstream(tmp_path, model_type, standardizes=bool(overrides), **overrides), None, None
    )
    model = AsrModel(ModelSettings(**TINY_MODEL, upstream={"fetched": info}, normalize="none"), 8)
    model.load_upstream(upstream.state_dict())
    waveforms = make_noise(0.7, 1.4, 0.01)
    states, repeated_states = (model.train().upstream(*pad_waveforms(waveforms)) for _ in range(2))
    assert torch.equal(states, repeated_states)
    assert states.isfinite().all()
    unpadded_inputs = AutoFeatureExtractor.from_pretrained(tmp_path)(
        waveforms[0], sampling_rate=SAMPLE_RATE, return_tensors="pt"
    )
    expected = AutoModel.from_pretrained(tmp_path)(unpadded_inputs.input_values, output_hidden_states=True)
    expected_states = torch.stack([*expected.hidden_states[:3], expected.last_hidden_state], dim=2)
    torch.testing.assert_close(states[0, :34], expected_states[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("model_type", "overrides"), MODEL_VARIANTS[::2])
def test_an_imported_ctc_model_matches_the_transcripts_of_transformers(
    tmp_path, voxmake_command, model_type, overrides
):
    source = save_tiny_upstream(tmp_path / "source", model_type, with_head=True, **overrides)
    waveforms = make_noise(0.3, 1, 2)
    voxmake_command("import", source, tmp_path / "imported")
    transcripts = voxmake.load(tmp_path / "imported", "cpu").transcribe(waveforms, vad=False)
    expected = [
        " ".join(transcript.replace("[UNK]", " ⁇ ").split())
        for transcript in transcribe_with_transformers(source, waveforms)
    ]
    assert [transcript.text for transcript in transcripts] == expected
    assert len(expected[2]) > 20
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "imported").iterdir())


def test_wav2vec2_base_960h_matches_the_transcripts_of_transformers(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    name, waveforms = "facebook/wav2vec2-base-960h", list(read_an4_test_set()[0].values())[:6]
    try:
        recognizer = voxmake.load(name, "cpu")
    except UserError as error:
        require_dependency(False, f"the Hugging Face Hub ({error})")
    assert list(map(str, recognizer.transcribe(waveforms))) == transcribe_with_transformers(name, waveforms)
    assert recognizer.bundle.settings.model.upstream.fetched.hub_id.startswith(f"{name}@")


@pytest.mark.parametrize(
    ("file_name", "overrides", "message"),
    [
        ("config.json", {"model_type": "bert"}, "model_type.*bert"),
        ("config.json", {"add_adapter": True}, "does not implement: add_adapter"),
        ("config.json", {"num_hidden_layers": 4}, "lack wav2vec2.encoder.layers.3"),
        ("vocab.json", {"eng": {"a": 1}}, "does not map each token to an id"),
    ],
)
def test_an_unsupported_transformers_model_is_rejected_with_the_reason(
    tmp_path, file_name, overrides, message
):
    path = save_tiny_upstream(tmp_path, with_head=True) / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(UserError, match=message):
        load_bundle(tmp_path)


@pytest.mark.parametrize("model_type", ["wav2vec2", "wavlm"])
def test_activation_checkpointing_recomputes_finetuned_layers_with_the_same_gradients(tmp_path, model_type):
    info, upstream = read_upstream(save_tiny_upstream(tmp_path, model_type), None, None)

    def run_backward(activation_checkpointing):
        model = make_tiny_model(block="upstream", upstream={"fetched": info}, normalize="none", decoder=None)
        model.load_upstream(upstream.state_dict())
        calls = []
        for layer in model.get_layers(include_pretrained=True):
            layer.feed_forward.register_forward_pre_hook(lambda module, _: calls.append(module))
        loss_module = AsrLoss(model.train(), TrainSettings(activation_checkpointing=activation_checkpointing))
        loss_module(collate_utterances(make_tone_dataset(2))).losses.sum().backward()
        return len(calls), [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    (call_count, expected), (checkpointed_call_count, actual) = run_backward(False), run_backward(True)
    assert (call_count, checkpointed_call_count) == (3, 6)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.fixture
def corpus(workdir):
    return write_tree(workdir / "corpus", make_kathbath_files())


def plan_upstream_experiment(corpus, name="hubert", **train):
    model_settings = {"upstream": {"name": name, "layers": 2, "features": 12}, "normalize": "utterance"}
    augment = {"speeds": [0.9, 1.1], "time_mask_frames": 3}
    return plan_experiment(
        corpus, model=model_settings | {"encoder": {"subsampling": 2}}, train={"augment": augment, **train}
    )


def test_cached_hidden_states_give_the_same_weights_and_the_bundle_includes_the_upstream(corpus, workdir):
    save_tiny_upstream(workdir / "hubert", "hubert")
    weights = []
    for cache_gb in (1e-6, 1):
        for stage_name in ("runs", "train"):
            shutil.rmtree(f"results/store/{stage_name}", ignore_errors=True)
        experiment = plan_upstream_experiment(corpus, cache_gb=cache_gb)
        build_stage(experiment, experiment.model.train)
        weights.append(load_epoch_weights(workdir))
        assert bool(list(Path(experiment.model.features[0].path).glob("*.bin"))) == (cache_gb == 1)
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    checkpoint = load_file(next(workdir.glob("results/store/runs/*/epoch-*")))
    assert "frontend.weights" in checkpoint
    assert not any(name.startswith("upstream") for name in checkpoint)

    directory = build_stage(experiment, experiment.model.bundle)
    shutil.copytree("hubert", "moved")
    assert (
        plan_upstream_experiment(corpus, "moved", cache_gb=7).model.bundle.path
        == experiment.model.bundle.path
    )
    _, original = read_upstream(workdir / "hubert", None, 2)
    shutil.rmtree("hubert")
    model = Bundle.load(directory).model
    torch.testing.assert_close(model.upstream.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert model.frontend.weights.count_nonzero() == 3
    score_directory = build_stage(experiment, experiment.evaluation.plan_score("test"))
    assert read_tsv_rows(score_directory / "wer.tsv")[0]["sentences"] == "2"

    finetuning = plan_experiment(corpus, model={"from": str(directory)})
    finetuned_model = Bundle.load(build_stage(finetuning, finetuning.model.bundle)).model
    torch.testing.assert_close(finetuned_model.upstream.state_dict(), original.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("with_head", [True, False])
def test_finetuning_a_transformers_model_updates_all_but_its_convolutions(corpus, workdir, with_head):
    source = save_tiny_upstream(workdir / "source", with_head=with_head)
    encoder_settings = {
        "upstream": {"name": "source"},
        "encoder": {"block": "upstream"},
        "normalize": "none",
        "decoder": None,
    }
    experiment = plan_experiment(
        corpus,
        model={"from": "source"} if with_head else encoder_settings,
        tokens={"type": "char"},
        train={"criterion": "loss", "epochs": 4, "optimizer": {"warmup_steps": 1, "lr": 0.01}},
        decode={"search": "greedy"},
    )
    before = read_upstream(source, None, None)[1].state_dict()
    after = Bundle.load(build_stage(experiment, experiment.model.bundle)).model.state_dict()
    unchanged_names = {name for name in before if torch.allclose(before[name], after[name])}
    assert unchanged_names == {name for name in before if name.startswith("frontend.convs")}
    epochs = read_tsv_rows(build_stage(experiment, experiment.model.train) / "epochs.tsv")
    assert float(epochs[-1]["valid_loss"]) < 0.5 * float(epochs[0]["train_loss"])
