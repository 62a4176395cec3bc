"""Fine-tuning Whisper with its own decoder, and its export to transformers."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import voxmake
from support.models import make_tone_dataset
from support.snapshots.corpus import write_user_corpus
from support.stages import build_stage
from support.training import StopAtStep, assert_same_weights, make_trainer, read_batch
from support.whisper import (
    CONTEXT_SIZE,
    SAMPLE_RATE,
    generate_with_transformers,
    plan_whisper_experiment,
    save_tiny_whisper,
)
from voxmake.config.model import PretrainedSettings
from voxmake.config.resolved import ResolvedConfig
from voxmake.config.training import AugmentSettings, TrainSettings
from voxmake.data.augment import FeatureAugment
from voxmake.data.labels import find_too_long_for_whisper
from voxmake.data.whisper_dataset import WindowAugment
from voxmake.models.bundle import Bundle
from voxmake.models.importers.loading import load_bundle
from voxmake.training.auto_config import adapt_config
from voxmake.training.auto_model import CorpusProfile
from voxmake.training.finetune import select_trained_parameters
from voxmake.training.loss import AsrLoss
from voxmake.training.speech_data import create_speech_data

pytestmark = pytest.mark.xdist_group("transformers")

IGNORED_LABEL = -100


@pytest.mark.parametrize("language", ["de", None])
def test_the_loss_and_its_gradient_are_those_of_transformers(tiny_whisper, language):
    import transformers

    bundle, utterances = load_bundle(tiny_whisper), make_tone_dataset(2)
    model = (bundle.with_default_language(language) if language else bundle).model.train()
    settings = TrainSettings(activation_checkpointing=True)
    batch = read_batch(create_speech_data(model, utterances, utterances, settings).train, empty_rows=1)

    losses = AsrLoss(model, settings)(batch).losses
    losses.sum().backward()

    reference = transformers.WhisperForConditionalGeneration.from_pretrained(tiny_whisper)
    extractor, generation = transformers.WhisperFeatureExtractor(), reference.generation_config
    expected = []
    for waveform, labels in zip(utterances.read_waveforms([0, 1]), utterances.labels, strict=True):
        features = extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        prefix = [
            generation.decoder_start_token_id,
            generation.lang_to_id[f"<|{language}|>"]
            if language
            else reference.detect_language(features).item(),
            generation.task_to_id["transcribe"],
            generation.no_timestamps_token_id,
        ]
        targets = torch.tensor([[*[IGNORED_LABEL] * 3, *labels, generation.eos_token_id]])
        output = reference(features, decoder_input_ids=torch.tensor([[*prefix, *labels]]), labels=targets)
        expected.append(output.loss * (len(labels) + 1))
    sum(expected).backward()
    assert losses.tolist() == pytest.approx([*torch.stack(expected).tolist(), 0], rel=1e-3)
    for actual_layer, expected_layer in (
        (model.whisper.layers[0], reference.model.decoder.layers[0]),
        (model.encoder.get_layers()[0], reference.model.encoder.layers[0]),
    ):
        gradient = expected_layer.fc1.weight.grad
        assert torch.dist(actual_layer.fc1.weight.grad, gradient) < 0.01 * gradient.norm()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resumed_run_ends_with_the_same_weights(tiny_whisper, tmp_path, lora):
    augment = {"speeds": [0.9, 1.1], "time_stretch": 0.1, "time_masks": 1}
    options = {"epochs": 1, "batch_s": 30, "max_steps": 2, "augment": augment, "lora": lora}

    def create_trainer(name):
        model = load_bundle(tiny_whisper).model
        torch.manual_seed(0)
        select_trained_parameters(model, TrainSettings(**options))
        return make_trainer(
            tmp_path / name, model, make_tone_dataset(2), valid=make_tone_dataset(1), **options
        )

    uninterrupted, interrupted, resumed = map(create_trainer, ("whole", "parts", "parts"))
    uninterrupted.train()
    interrupted.train(StopAtStep(interrupted, 1))
    resumed.train()

    assert_same_weights(resumed.model, uninterrupted.model)
    original = load_bundle(tiny_whisper).model.whisper
    assert not torch.equal(resumed.model.whisper.layers[0].fc1.weight, original.layers[0].fc1.weight)
    assert torch.equal(resumed.model.whisper.embed_tokens.weight, original.embed_tokens.weight) == bool(lora)


def test_augmentation_leaves_the_silence_of_a_window():
    torch.manual_seed(0)
    speech_lengths, window_lengths = torch.tensor([40, 20] * 4), torch.full((8,), 100)
    features = torch.where(torch.arange(100) < speech_lengths[:, None], 1.0, -1.0)[..., None].expand(
        -1, -1, 4
    )
    settings = AugmentSettings(time_stretch=0.3, time_masks=2, time_mask_frames=9)

    augmented, lengths = WindowAugment(FeatureAugment(settings), speech_lengths)(
        features, window_lengths, torch.zeros(4)
    )

    is_silence = augmented[..., 0] == -1
    assert torch.equal(lengths, window_lengths) and (augmented == 0).any()
    assert torch.equal(is_silence, is_silence.sort().values)
    stretches = (~is_silence).sum(1) / speech_lengths
    assert 0.7 <= stretches.min() < 1 < stretches.max() <= 1.3


def test_an_utterance_that_exceeds_the_window_or_the_context_is_rejected(tiny_whisper):
    rows = {"fits": (26, CONTEXT_SIZE - 4), "slow": (28, 1), "wordy": (1, CONTEXT_SIZE - 3)}
    manifest = pa.Table.from_pylist(
        [
            {"id": name, "where": "", "samples": duration_s * SAMPLE_RATE, "labels": [5] * label_count}
            for name, (duration_s, label_count) in rows.items()
        ]
    )
    rejections = find_too_long_for_whisper(manifest, load_bundle(tiny_whisper).settings.model, 0.9, 0.0)
    assert [(item.id, item.reason.split(",")[0]) for item in rejections] == [
        ("slow", "it lasts up to 31.1 s in training"),
        ("wordy", "its text has 93 tokens"),
    ]


@pytest.mark.parametrize(("utterance_count", "epoch_count"), [(1000, 1), (50, 20)])
def test_quick_validates_whisper_once_unless_it_repeats_the_corpus(
    tiny_whisper, utterance_count, epoch_count
):
    model = PretrainedSettings(source="whisper").apply_to(load_bundle(tiny_whisper).settings.model)
    sample_counts = np.full(utterance_count, 3 * SAMPLE_RATE)
    corpus = CorpusProfile(3 * utterance_count, sample_counts, np.full(utterance_count, 9))
    requested = ResolvedConfig(model=model, train=TrainSettings(minutes=10))

    train = adapt_config(requested, (), corpus, True, lambda *_: (1.0, 30.0)).train

    assert (train.epochs, train.batch_s) == (epoch_count, 30)
    assert train.optimizer.lr < 3e-4


def test_an_english_only_model_is_exported_unchanged(tmp_path, voxmake_command):
    source = save_tiny_whisper(tmp_path / "source", mel_count=128, is_multilingual=False)
    waveforms = make_tone_dataset(1).read_waveforms([0])

    voxmake_command("export", source, tmp_path / "exported", "--format", "transformers")

    actual, expected = (
        generate_with_transformers(directory, waveforms, max_new_tokens=12)
        for directory in (tmp_path / "exported", source)
    )
    assert actual == expected != [""]
    assert_same_weights(load_bundle(tmp_path / "exported").model, load_bundle(source).model)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 8}])
def test_a_recipe_fine_tunes_whisper_and_transformers_loads_the_result(workdir, voxmake_command, lora):
    write_user_corpus()
    Path("train.csv").write_text("audio,text\n" + "".join(f"train-{index}.wav,a: ŋ\n" for index in range(4)))
    source = save_tiny_whisper(workdir / "whisper", init_std=0.2)
    train = {"epochs": 1, "epoch_steps": 60, "max_steps": 60, "batch_s": 30, "minutes": 60, "lora": lora}
    train["optimizer"] = {"lr": 0.02, "warmup_steps": 5}
    experiment = plan_whisper_experiment(source, train=train)("changed", "urdu")

    scores = build_stage(experiment, experiment.evaluation.plan_score("test"))
    voxmake_command("export", experiment.model.bundle.path, "exported", "--format", "transformers")

    # The original model suppresses `:`, and has never seen the second letter.
    assert {line.split(" ", 1)[1] for line in (scores / "hyp.txt").read_text().splitlines()} == {"a: ŋ"}
    waveforms = make_tone_dataset(1).read_waveforms([0])
    (transcript,) = voxmake.load(experiment.model.bundle.path, "cpu").transcribe(waveforms, vad=False)
    assert generate_with_transformers("exported", waveforms) == [transcript.text]
    trained = Bundle.load(Path(experiment.model.bundle.path)).settings.model.whisper
    assert load_bundle("exported").settings.model.whisper == trained.model_copy(
        update={"is_finetuned": False}
    )
