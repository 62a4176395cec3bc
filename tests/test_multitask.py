"""The multitask model: its size, its training, and its windows."""

import json

import numpy as np
import pytest
import soundfile
import torch
import voxmake
from hypothesis import given
from hypothesis import strategies as st
from support.bundles import save_random_bundle
from support.inference import CPU
from support.models import SAMPLE_RATE, make_noise
from support.multitask import make_multitask_bundle, make_multitask_tone_dataset
from support.training import MUON, StopAtStep, assert_same_weights, record_gradients
from voxmake.config.loading import Config
from voxmake.config.training import AugmentSettings, TrainSettings
from voxmake.data.batching import RankBatch, sample_by_weight
from voxmake.data.multitask_dataset import create_multitask_split
from voxmake.inference.recognizer import Recognizer
from voxmake.models.nn.asr_model import AsrModel
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.optimizer import compute_lr_factor
from voxmake.training.speech_data import create_speech_data
from voxmake.training.state import TrainerState
from voxmake.training.trainer import Trainer
from voxmake.utils.errors import UserError

FRAME_SAMPLES = 1280
FRAME_S = FRAME_SAMPLES / SAMPLE_RATE
OWSM_RECIPE = Config({}).get_recipe("owsm-ctc", "multi")


def make_multitask_trainer(directory, bundle, utterance_count=8, **overrides):
    settings = TrainSettings(**{"epochs": 2, "batch_s": 8, "optimizer": MUON, **overrides})
    train_set, valid_set = (
        make_multitask_tone_dataset(utterance_count),
        make_multitask_tone_dataset(4, seed=1),
    )
    data = create_speech_data(bundle.model, train_set, valid_set, settings)
    return Trainer(bundle.model, data, settings, CheckpointManager(directory))


def test_owsm_ctc_has_the_published_parameter_count():
    with torch.device("meta"):
        model = AsrModel(OWSM_RECIPE.model, OWSM_RECIPE.tokens.size)
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_005_050_706


@pytest.mark.parametrize(
    ("step", "learning_rate"),
    [(15000, 2.5e-5), (30000, 5e-5), (45000, 1.25e-4), (60000, 2e-4), (240000, 1e-4)],
)
def test_owsm_ctc_has_the_published_piecewise_schedule(step, learning_rate):
    optimizer = OWSM_RECIPE.train.optimizer
    assert optimizer.lr * compute_lr_factor(optimizer, step, 0.0) == pytest.approx(learning_rate)


def test_activation_checkpointing_changes_no_gradient(tmp_path):
    expected, actual = (
        record_gradients(
            make_multitask_trainer(
                tmp_path / str(is_enabled), make_multitask_bundle(), 2, activation_checkpointing=is_enabled
            )
        )
        for is_enabled in (False, True)
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    overrides = {"epoch_steps": 3, "epochs": 3, "augment": {"fill_window": 0.5, "speeds": [0.9, 1.1]}}
    uninterrupted = make_multitask_trainer(
        tmp_path / "uninterrupted", make_multitask_bundle(), 4, **overrides
    )
    assert uninterrupted.train().step == 9
    for stop_step in (4, 100):
        resumed = make_multitask_trainer(tmp_path / "resumed", make_multitask_bundle(), 4, **overrides)
        resumed.train(StopAtStep(resumed, stop_step))
    assert_same_weights(uninterrupted.model, resumed.model)


def test_fixed_length_epochs_use_every_example_before_repeating_one(tmp_path):
    trainer = make_multitask_trainer(tmp_path, make_multitask_bundle(), 10, epoch_steps=2, epochs=5)
    plans = trainer.sampler.iter_plans(TrainerState())
    indices = [index for plan in plans if plan.split == "train" for index in plan.rank_batches[0].indices]
    assert sorted(indices[:10]) == sorted(indices[10:]) == list(range(10))
    assert indices[:10] != indices[10:]


def test_an_example_is_sampled_as_often_as_its_weight():
    weights = np.repeat(np.float32([0.25, 1, 2.5]), 4000)
    indices = sample_by_weight(weights, np.random.default_rng(0))
    counts = np.bincount(indices, minlength=len(weights)).reshape(3, -1)
    assert counts.mean(1) == pytest.approx([0.25, 1, 2.5], abs=0.03)
    assert [set(row) for row in counts] == [{0, 1}, {1}, {2, 3}]


def test_training_drops_half_of_the_prompts_and_input_languages_and_keeps_the_labels():
    utterances = make_multitask_tone_dataset(400)
    split = create_multitask_split(utterances, make_multitask_bundle().settings.model, AugmentSettings(), 0)
    original, augmented = (split.read_batch(RankBatch(np.arange(1, 400), 399, 0, step)) for step in (None, 0))
    no_language, no_text = utterances.multitask.no_language_token, utterances.multitask.no_text_token

    assert not (original.prefix == no_language).any()
    assert (original.prompts[:, 0] != no_text).all()
    assert 0.4 < (augmented.prefix[:, 0] == no_language).float().mean() < 0.6
    assert 0.4 < (augmented.prompts[:, 0] == no_text).float().mean() < 0.6
    assert torch.equal(augmented.labels, original.labels)
    leading_silence_samples = (augmented.audio != 0).float().argmax(1)
    assert leading_silence_samples.max() > 2.5 * SAMPLE_RATE
    assert torch.allclose(augmented.audio.sum(1), original.audio.sum(1), atol=1e-3)


def test_a_filled_window_concatenates_the_audio_and_labels_of_utterances_of_one_task():
    utterances = make_multitask_tone_dataset(20)
    waveforms = utterances.read_waveforms(range(20))
    augment = AugmentSettings(fill_window=1, leading_silence_s=0)
    split = create_multitask_split(utterances, make_multitask_bundle().settings.model, augment, 0)
    batch = split.read_batch(RankBatch(np.array([3]), 1, 0, 5))
    remainder, rows = batch.audio[0].numpy(), []
    while remainder.any():
        row = next(
            row
            for row, waveform in enumerate(waveforms)
            if np.array_equal(waveform, remainder[: len(waveform)])
        )
        rows.append(row)
        remainder = remainder[utterances.sample_counts[row] :]

    assert rows[0] == 3 and len(rows) > 2 and all(row % 2 for row in rows)
    for actual, token_lists in (
        (batch.labels, utterances.labels),
        (batch.transcripts, utterances.multitask.transcripts),
    ):
        assert actual[0].tolist() == token_lists[3][:2] + [
            token for row in rows for token in token_lists[row][2:]
        ]


def make_stub_recognizer(bundle):
    """Its model emits, for each frame, the token that `encode_tokens_as_audio` wrote there."""
    vocabulary_size = len(bundle.tokenizer)

    def encode(audio, lengths, task_prompts, intermediate_hook):
        tokens = (audio[:, FRAME_SAMPLES // 2 :: FRAME_SAMPLES][:, :-1] * 1000).round().long()
        path = torch.cat((task_prompts.prefix, tokens), dim=1)
        return 20.0 * torch.nn.functional.one_hot(path, vocabulary_size), torch.full_like(
            lengths, path.size(1)
        )

    bundle.model.encode, bundle.model.ctc.forward = encode, lambda logits: logits
    return Recognizer(bundle, CPU)


def encode_tokens_as_audio(duration_s, token_by_frame):
    waveform = np.zeros(round(duration_s * SAMPLE_RATE), np.float32)
    for frame, token in token_by_frame.items():
        waveform[frame * FRAME_SAMPLES : (frame + 1) * FRAME_SAMPLES] = token / 1000
    return waveform


@pytest.mark.parametrize("search", ["greedy", "prefix"])
def test_every_word_appears_once_across_windows(search):
    words = [f"w{number}" for number in range(100)]
    recognizer = make_stub_recognizer(make_multitask_bundle(words, window_s=30))
    waveforms, start_frame_lists = [], []
    for duration_s in (29.9, 30.0, 30.1, 95):
        # One word a second, of three frames, so those at 22, 44, 66 and 88 s cross a window boundary.
        start_frames = [max(0, int(12.5 * second) - 1) for second in range(int(duration_s - 0.3) + 1)]
        token_by_frame = {
            start + offset: 2 + index for index, start in enumerate(start_frames) for offset in range(3)
        }
        waveforms.append(encode_tokens_as_audio(duration_s, token_by_frame))
        start_frame_lists.append(start_frames)

    transcripts = recognizer.transcribe(waveforms, search=search, lang="eng")

    for transcript, start_frames in zip(transcripts, start_frame_lists, strict=True):
        assert (
            transcript.text.split() == [word.text for word in transcript.words] == words[: len(start_frames)]
        )
        expected_starts = [FRAME_S * frame for frame in start_frames]
        assert [word.start for word in transcript.words] == pytest.approx(expected_starts, abs=FRAME_S)


@given(
    path=st.lists(st.sampled_from([0, 0, 2, 2, 3]), min_size=51, max_size=300),
    context_frames=st.integers(1, 20),
)
def test_windows_give_the_best_path_of_the_whole_recording(path, context_frames):
    recognizer = make_stub_recognizer(make_multitask_bundle())
    waveform = encode_tokens_as_audio(FRAME_S * len(path), dict(enumerate(path)))
    transcript = recognizer.transcribe(waveform, context_s=FRAME_S * context_frames)
    expected = [token for frame, token in enumerate(path) if token and path[frame - 1 : frame] != [token]]
    assert transcript.text.split() == ["ab"[token - 2] for token in expected]


def test_results_do_not_depend_on_which_recordings_share_a_batch():
    recognizer, waveforms = Recognizer(make_multitask_bundle(), CPU), make_noise(0.01, 9, 2, 4, 13)
    batched, unbatched = (
        recognizer.transcribe(waveforms, prompt="a b", batch_s=batch_s) for batch_s in (1000, 1)
    )
    for actual, expected in zip(batched, unbatched, strict=True):
        assert actual.text == expected.text
        assert actual.languages == pytest.approx(expected.languages, abs=1e-4)


@pytest.fixture(scope="module")
def trained_model_path(tmp_path_factory):
    """A bundle that is trained to transcribe and to translate tones."""
    directory = tmp_path_factory.mktemp("trained")
    bundle = make_multitask_bundle(window_s=1.2, width=32, dropout=0, attention_dropout=0)
    bundle.model.normalize.mean -= 8
    bundle.model.normalize.std *= 8
    bundle.model.ctc.weight.data /= 6
    make_multitask_trainer(
        directory / "run", bundle, 160, epochs=10, batch_s=13, optimizer=MUON | {"lr": 0.002}
    ).train()
    bundle.save(directory)
    return directory


@pytest.mark.xdist_group("multitask")
def test_the_task_selects_the_output_while_the_lower_block_transcribes(
    trained_model_path, tmp_path, voxmake_command
):
    test_set, recognizer = make_multitask_tone_dataset(20, seed=2), voxmake.load(trained_model_path)
    waveforms = test_set.read_waveforms(range(20))
    references = [
        " ".join("abcd"[token - 2] for token in tokens[2:]) for tokens in test_set.multitask.transcripts
    ]
    translated_references = [text.translate(str.maketrans("abcd", "dcba")) for text in references]

    translations = recognizer.transcribe(waveforms, task="st_de", lang="en", layers=True)
    for transcripts, expected in (
        (recognizer.transcribe(waveforms), references),
        (translations, translated_references),
    ):
        assert np.mean(np.array([transcript.text for transcript in transcripts]) == expected) >= 0.8
    lower_block_texts = np.array([translation.layers[1] for translation in translations])
    assert np.mean(lower_block_texts == references) > np.mean(lower_block_texts == translated_references)
    assert recognizer.identify(waveforms[0]) == pytest.approx({"eng": 1, "deu": 0}, abs=0.05)

    soundfile.write(tmp_path / "one.wav", waveforms[0], SAMPLE_RATE)
    command = "transcribe", trained_model_path, tmp_path / "one.wav"
    assert (
        voxmake_command(*command, "--lang", "<eng>", "--task", "st_deu") == f"one\t{translations[0].text}\n"
    )
    language_lines = voxmake_command(*command, "--task", "lid", "--nbest", 2).splitlines()
    assert [line.split("\t")[1] for line in language_lines] == ["eng", "deu"]
    output = json.loads(voxmake_command(*command, "--format", "json", "--layers", "--prompt", "a b"))
    assert (output["language"], list(output["layers"])) == ("eng", ["1", "2"])


def test_options_that_the_model_does_not_support_are_rejected(tmp_path):
    recognizer, (waveform,) = Recognizer(make_multitask_bundle(), CPU), make_noise(1)
    for options, message in (
        ({"lang": "enh"}, "Unknown language 'enh'. Did you mean 'eng'"),
        ({"task": "st_fra"}, "The choices are: asr, st_deu"),
        ({"prompt": "a " * 1001}, "Shorten it"),
        ({"context_s": 2}, "leaves nothing of the model's 4 s window"),
    ):
        with pytest.raises(UserError, match=message):
            recognizer.transcribe(waveform, **options)
    with pytest.raises(UserError, match="not a multitask model"):
        voxmake.load(save_random_bundle(tmp_path / "single-task")).transcribe(waveform, task="st_deu")
