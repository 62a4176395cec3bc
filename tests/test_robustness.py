"""What makes a new model insensitive to silence and other sounds: the speech mean, and the composites."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.bundles import get_tone_words, save_random_bundle
from support.corpus import encode_wav, write_tree
from support.models import SAMPLE_RATE, make_noise, make_tiny_model, make_tone_dataset
from support.stages import build_stage
from support.training import AUGMENT, StopAtStep, assert_same_weights, make_trainer
from voxmake.config.data import TokenSettings
from voxmake.config.loading import Config
from voxmake.config.training import AugmentSettings
from voxmake.data.augment import FeatureAugment
from voxmake.data.composite_utterances import add_composites
from voxmake.data.non_speech import synthesize_non_speech
from voxmake.data.utterances import UtteranceSet
from voxmake.models.bundle import Bundle
from voxmake.pipeline.planning.planner import Planner
from voxmake.pipeline.stages import _budget
from voxmake.text.tokenizer import Tokenizer
from voxmake.training import auto_config
from voxmake.utils.errors import UserError

SPEECH_MEAN = {"normalize": "utterance", "normalize_over": "speech"}
COMPOSITES = {"gaps": 0.5, "non_speech": 0.25}


def normalize_waveforms(waveforms, **model_settings):
    """Return the normalized features of each waveform, from one batch."""
    model = make_tiny_model(**model_settings)
    features, lengths = model.frontend(
        *UtteranceSet.from_arrays(waveforms).read_padded(range(len(waveforms)))
    )
    normalized, _ = model.normalize(features, lengths)
    return [row[:length] for row, length in zip(normalized, lengths, strict=True)]


def make_utterance():
    """Two tones, with 0.35 s of their own noise floor on each side."""
    (tones,), margin = make_tone_dataset(1).read_waveforms([0]), make_noise(0.35)[0] / 10
    return np.concatenate([margin, tones, margin])


def measure_feature_shift(padding, **model_settings):
    """Return the largest change of the inner features of an utterance, when `padding` surrounds it."""
    utterance = make_utterance()
    plain, padded = normalize_waveforms(
        [utterance, np.concatenate([padding, utterance, padding])], **model_settings
    )
    offset = len(padding) // 160
    return (padded[offset : offset + len(plain)] - plain)[3:-3].abs().max()


@pytest.mark.parametrize("duration_s", [0.4, 5])
@pytest.mark.parametrize("noise_gain", [0, 1e-3, 0.02])
def test_padding_moves_the_utterance_mean_and_not_the_speech_mean(duration_s, noise_gain):
    padding = make_noise(duration_s, seed=1)[0] * noise_gain
    assert measure_feature_shift(padding, normalize="utterance") > 1
    assert measure_feature_shift(padding, **SPEECH_MEAN) < 0.05


def test_a_loud_click_does_not_displace_the_speech_from_the_speech_mean():
    padding = np.zeros(SAMPLE_RATE, np.float32)
    padding[8000:8080] = 100 * make_noise(0.005)[0]
    assert measure_feature_shift(padding, **SPEECH_MEAN) < 1


def test_the_speech_mean_removes_the_gain():
    utterance = make_utterance()
    loud, quiet = normalize_waveforms([utterance, utterance / 30], **SPEECH_MEAN)
    torch.testing.assert_close(quiet, loud, atol=1e-2, rtol=0)


def test_the_speech_mean_does_not_depend_on_the_batch():
    waveforms = [make_utterance(), *make_noise(2, 0.01, 0.08, 0.1), np.zeros(4000, np.float32)]
    batched = normalize_waveforms([*waveforms, np.zeros(0, np.float32)], **SPEECH_MEAN)
    assert all(features.isfinite().all() for features in batched)
    for waveform, actual in zip(waveforms, batched, strict=False):
        torch.testing.assert_close(
            actual, normalize_waveforms([waveform], **SPEECH_MEAN)[0], atol=1e-4, rtol=0
        )


def test_espnet_export_refuses_the_speech_mean(tmp_path, voxmake_command):
    directory = save_random_bundle(tmp_path / "model", **SPEECH_MEAN)
    assert "normalize_over" in voxmake_command("export", directory, tmp_path / "pack.zip", fails=True)[1]
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.slow
def test_onnx_output_matches_pytorch_with_the_speech_mean(tmp_path, voxmake_command):
    directory = save_random_bundle(tmp_path / "model", block="gated_conv", **SPEECH_MEAN)
    voxmake_command("export", directory, tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    waveforms = [np.pad(make_utterance(), 3 * SAMPLE_RATE), make_utterance(), *make_noise(0.07)]
    audio, lengths = UtteranceSet.from_arrays(waveforms).read_padded(range(3))
    actual, _ = session.run(None, {"audio": audio.numpy(), "lengths": lengths.numpy()})
    model = Bundle.load(directory).model.eval()
    encoded, encoder_lengths = model.encode(audio, lengths)
    expected = model.compute_ctc_log_probs(encoded).detach()
    for row, length in enumerate(encoder_lengths):
        np.testing.assert_allclose(actual[row, :length], expected[row, :length], atol=2e-2)


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 70_000), st.sampled_from([8000, 16000]))
def test_non_speech_has_the_requested_length_and_level(seed, sample_count, sample_rate):
    sound = synthesize_non_speech(
        4 * sample_rate + sample_count, sample_rate, -20, np.random.default_rng(seed)
    )
    assert (sound.dtype, len(sound)) == (np.float32, 4 * sample_rate + sample_count)
    assert np.sqrt(np.square(sound[: 4 * sample_rate]).mean()) == pytest.approx(0.1, rel=1e-3)


def test_a_composite_has_the_audio_and_labels_of_its_members_in_order():
    waveforms = [
        make_noise(duration_s, seed=seed)[0] for seed, duration_s in enumerate((0.1, 0.2, 0.25, 0.6))
    ]
    labels_by_id = {"a": [2], "b": [3, 3], "c": [4], "d": [5, 2]}
    source = UtteranceSet.from_arrays(waveforms, list(labels_by_id.values()), list(labels_by_id))
    extended = add_composites(
        replace(source, word_separator=[6]), AugmentSettings(**COMPOSITES), SAMPLE_RATE, 0
    )
    indices, member_counts = range(0, len(extended), 3), set()
    for index, waveform in zip(indices, extended.read_waveforms(indices), strict=True):
        members = [name for name in extended.ids[index].split("+") if name in labels_by_id]
        member_counts.add(len(members))
        expected_labels = [token for name in members for token in (*labels_by_id[name], 6)][:-1]
        assert extended.labels[index] == expected_labels
        assert (len(waveform), len(expected_labels)) == (
            extended.sample_counts[index],
            extended.label_counts[index],
        )
        position = 0
        for name in members:
            member = waveforms["abcd".index(name)]
            size = 2 ** len(waveform).bit_length()
            spectrum = np.fft.rfft(waveform[position:], size) * np.fft.rfft(member, size).conj()
            correlation = np.fft.irfft(spectrum, size) / np.square(member).sum()
            assert correlation.max() > 0.6
            position += np.argmax(correlation > 0.6) + len(member)
    assert member_counts == {0, 1, 2, 3}


def test_composites_are_drawn_at_the_requested_rates_within_the_batch_cost(tmp_path):
    trainer = make_trainer(tmp_path, augment=COMPOSITES, batch_s=10)
    dataset, rng = trainer.data.train.dataset, np.random.default_rng(0)
    batches = [batch for _ in range(100) for (batch,) in trainer.sampler.plan_iteration(rng)]
    assert max(len(batch) * dataset.lengths[batch].max() for batch in batches) <= 10 * SAMPLE_RATE
    indices = np.concatenate(batches)
    is_non_speech = dataset.utterances.label_counts[indices] == 0
    assert np.bincount(indices)[:16].tolist() == [100] * 16
    assert is_non_speech.sum() / 1600 == pytest.approx(COMPOSITES["non_speech"], rel=0.15)
    assert ((indices >= 16) & ~is_non_speech).sum() / 1600 == pytest.approx(COMPOSITES["gaps"], rel=0.15)
    assert (dataset.source_count, len(trainer.data.valid.dataset.lengths)) == (16, 6)


@pytest.mark.parametrize("token_type", ["char", "word", "unigram", "bpe"])
def test_joined_labels_are_those_of_the_joined_text(token_type):
    tokenizer = Tokenizer.train(["do re", "re mi do"], TokenSettings(type=token_type, size=14))
    first, second, expected = tokenizer.encode(["do re", "mi", "do re mi"])
    assert first + tokenizer.word_separator + second == expected


def test_no_speech_is_mixed_into_a_non_speech_row():
    augment = FeatureAugment(AugmentSettings(blend=0.5, noise=1), is_non_speech=torch.tensor([False, True]))
    lengths, noise = torch.tensor([30, 30]), torch.randn(30, 8)

    def augment_beside(neighbor, seed):
        torch.manual_seed(seed)
        features = augment.add_reverb_and_noise(torch.stack([neighbor, noise]), lengths)
        return augment(features, lengths, torch.zeros(8))[0][1]

    for seed in range(12):
        assert torch.equal(augment_beside(torch.randn(30, 8), seed), augment_beside(torch.zeros(30, 8), seed))


def test_a_run_with_composites_resumes_bit_for_bit(tmp_path):
    def create_trainer(name):
        augment = AUGMENT | COMPOSITES | {"blend": 0.3}
        return make_trainer(tmp_path / name, make_tiny_model(**SPEECH_MEAN), augment=augment, max_steps=4)

    uninterrupted, interrupted, resumed = map(create_trainer, ("uninterrupted", "resumed", "resumed"))
    uninterrupted.train()
    interrupted.train(StopAtStep(interrupted, 2))
    assert resumed.train().bad_steps == 0
    assert_same_weights(resumed.model, uninterrupted.model)


def get_recipe(**settings):
    return Config({"recipes": {"mine": settings}}).get_recipe("mine", settings.get("languages", ["und"])[0])


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ({"extends": "kathbath", "model": {"normalize_over": "speech"}}, "needs normalize: utterance"),
        ({"extends": "an4-wav2vec2", "model": {"normalize_over": "speech"}}, "a null upstream"),
        ({"extends": "an4-wav2vec2", "train": {"augment": {"gaps": 0.1}}}, "frozen model.upstream"),
        ({"extends": "an4-owsm", "train": {"augment": {"non_speech": 0.1}}}, "multitask model"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(recipe, expected):
    with pytest.raises(UserError, match=expected):
        get_recipe(**recipe)


@pytest.mark.parametrize("is_from_earlier_release", [False, True])
def test_a_quick_bundle_has_the_normalization_that_its_run_chose(
    workdir, monkeypatch, is_from_earlier_release
):
    utterances = make_tone_dataset(8)
    files = {
        f"{index}.wav": encode_wav(samples)
        for index, samples in enumerate(utterances.read_waveforms(range(8)))
    }
    rows = [
        f"{name},{' '.join(get_tone_words(labels))}"
        for name, labels in zip(files, utterances.labels, strict=True)
    ]
    write_tree(workdir, files | {"train.csv": "\n".join(["audio,text", *rows]).encode()})
    monkeypatch.setattr(_budget, "_measure_candidate", lambda *_: (1000.0, 45.0))
    recipe = {"extends": "quick", "corpus": {"splits": {"train": "train.csv"}}, "train": {"batch_s": 2}}
    experiment = Planner(Config({"recipes": {"mine": recipe}})).get_experiment("mine", "und")
    if is_from_earlier_release:
        with monkeypatch.context() as patch:
            patch.setattr(auto_config, "choose_features", lambda requested, *_: requested)
            build_stage(experiment, experiment.model.train)
        (path,) = workdir.glob("results/store/runs/*/chosen.json")
        chosen = json.loads(path.read_text())
        del chosen["model"]["normalize_over"], chosen["train"]["augment"]["gaps"]
        path.write_text(json.dumps(chosen))

    bundle = Bundle.load(build_stage(experiment, experiment.model.bundle))
    assert bundle.settings.model.normalize_over == ("all" if is_from_earlier_release else "speech")
