"""Whisper's encoder, w2v-BERT and Parakeet as upstreams, against transformers."""

import numpy as np
import pytest
import torch
from support import require_dependency
from support.an4 import read_an4_test_set
from support.models import SAMPLE_RATE, TINY_MODEL, make_noise, make_tiny_model
from support.upstreams import TINY_FAMILIES, save_tiny_family
from voxmake.config.bundle import BundleSettings
from voxmake.config.model import Framing, ModelSettings
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.precision import autocast, prepare_model
from voxmake.models.bundle import Bundle
from voxmake.models.exporters.onnx import write_onnx
from voxmake.models.importers.huggingface import read_upstream
from voxmake.models.importers.loading import open_model
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.utils.errors import UserError

pytestmark = pytest.mark.xdist_group("transformers")

WINDOW_SAMPLES = 30 * SAMPLE_RATE


@pytest.fixture(scope="module", params=TINY_FAMILIES)
def family(request, tmp_path_factory):
    """The directory of a tiny model, the model, and its feature extractor."""
    directory = tmp_path_factory.mktemp(request.param)
    return directory, *save_tiny_family(directory, request.param)


def pad_waveforms(waveforms):
    return UtteranceSet.from_arrays(waveforms).read_padded(range(len(waveforms)))


@torch.no_grad()
def encode_with_transformers(model, extractor, waveform):
    """Return the hidden states (T, layers + 1, hidden_size) of the valid frames."""
    if model.config.model_type == "whisper":
        inputs = extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt", padding="longest")
        # transformers accepts only the length for which the encoder has positions.
        frame_count = inputs.input_features.size(2) // 2
        encoder = model.model.encoder
        shortened = type(encoder)(
            type(model.config)(**model.config.to_dict() | {"max_source_positions": frame_count})
        )
        positions = encoder.embed_positions.weight[:frame_count]
        shortened.load_state_dict(encoder.state_dict() | {"embed_positions.weight": positions})
        outputs = shortened.eval()(**inputs, output_hidden_states=True)
    else:
        inputs = extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        is_parakeet = model.config.model_type == "parakeet_ctc"
        outputs = (model.encoder if is_parakeet else model)(**inputs, output_hidden_states=True)
        frame_count = (outputs if is_parakeet else inputs).attention_mask.sum()
    return torch.stack(outputs.hidden_states, dim=2)[0, :frame_count]


def test_each_row_of_a_batch_has_the_hidden_states_that_transformers_gives_it_alone(family):
    directory, model, extractor = family
    _, upstream = read_upstream(directory, None, None)
    waveforms = make_noise(0.641, 1.405, 0.26, 0.001)
    audio, lengths = pad_waveforms(waveforms)
    states = upstream.eval()(audio, lengths)
    assert states.isfinite().all()
    for row, waveform in zip(states, waveforms[:3], strict=False):
        expected = encode_with_transformers(model, extractor, waveform)
        repeats_last_frame = model.config.model_type == "wav2vec2-bert"
        assert len(expected) + repeats_last_frame == upstream.framing.count_feature_frames(len(waveform))
        assert not repeats_last_frame or torch.equal(row[len(expected), -1], row[len(expected) - 1, -1])
        torch.testing.assert_close(row[: len(expected)], expected, atol=2e-3, rtol=1e-4)


def test_only_the_lowest_layers_are_loaded_and_only_the_summed_ones_are_output(family):
    directory = family[0]
    (_, whole), (info, lowest) = (read_upstream(directory, None, layer_count) for layer_count in (None, 2))
    assert not any(".layers.2." in name for name in lowest.encoder.state_dict())
    upstream_settings = {"fetched": info, "summed_layers": 2}
    model = AsrModel(ModelSettings(**TINY_MODEL, upstream=upstream_settings, normalize="none"), 8)
    model.load_upstream(lowest.state_dict())
    inputs = pad_waveforms(make_noise(0.5))
    states = model.upstream(*inputs)
    assert states.size(2) == 2
    torch.testing.assert_close(states[:, :, 0], whole.eval()(*inputs)[:, :, 1])


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_model_has_the_planned_frames_and_the_same_output_in_any_batch(family, is_frozen):
    info, upstream = read_upstream(family[0], None, None)
    encoder = TINY_MODEL["encoder"] | {"subsampling": 2} if is_frozen else {"block": "upstream"}
    encoder |= {"dropout": 0, "attention_dropout": 0}
    settings = ModelSettings(upstream={"fetched": info}, encoder=encoder, normalize="none", decoder=None)
    model = AsrModel(settings, 8).train(not is_frozen)
    model.load_upstream(upstream.state_dict())
    waveforms = make_noise(*np.random.default_rng(0).uniform(0.2, 1, 4), 0.03, 0.02, 0.001)
    encoded, lengths = model.encode(*pad_waveforms(waveforms))
    assert settings.framing.samples_per_frame == (640 if is_frozen else 320)
    planned_framing = Framing.from_upstream(None, settings.framing.subsampling)
    for row, length, waveform in zip(encoded, lengths, waveforms, strict=True):
        assert length == max(0, settings.framing.count_encoder_frames(len(waveform)))
        assert length >= planned_framing.count_encoder_frames(len(waveform))
        alone, _ = model.encode(*pad_waveforms([waveform]))
        torch.testing.assert_close(row[:length], alone[0, :length], atol=1e-3, rtol=1e-4)


def create_finetuned_model(directory):
    info, upstream = read_upstream(directory, None, 1)
    model = make_tiny_model(block="upstream", upstream={"fetched": info}, normalize="none", decoder=None)
    model.load_upstream(upstream.state_dict())
    return model


@torch.no_grad()
def test_half_precision_stays_close_to_float32(family):
    model, inputs, cpu = (
        create_finetuned_model(family[0]),
        pad_waveforms(make_noise(0.5, 0.3)),
        torch.device("cpu"),
    )
    with autocast(cpu, "bf16"):
        actual, _ = prepare_model(model, cpu, "bf16").encode(*inputs)
    assert (actual[0] - model.encode(*inputs)[0][0]).abs().mean() < 0.05


def export_onnx(directory, family_name):
    save_tiny_family(directory, family_name)
    model, tokenizer = create_finetuned_model(directory), Tokenizer.from_vocabulary("abcde", "char")
    write_onnx(
        Bundle(BundleSettings(text={}, model=model.settings), tokenizer, model), directory / "model.onnx"
    )
    return model


@pytest.mark.parametrize("family_name", ["w2v-bert", "parakeet"])
def test_a_family_that_pytorch_cannot_export_to_onnx_is_rejected(tmp_path, family_name):
    with pytest.raises(UserError, match="Use --format transformers"):
        export_onnx(tmp_path, family_name)


@pytest.mark.slow
def test_the_onnx_output_of_whispers_encoder_matches_pytorch(tmp_path):
    import onnxruntime

    model = export_onnx(tmp_path, "whisper")
    audio, lengths = pad_waveforms(make_noise(3.1, 0.7))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    log_probs, frame_counts = session.run(None, {"audio": audio.numpy(), "lengths": lengths.numpy()})
    expected = model.compute_ctc_log_probs(model.encode(audio, lengths)[0]).detach()
    for row, frame_count in enumerate(frame_counts):
        np.testing.assert_allclose(log_probs[row, :frame_count], expected[row, :frame_count], atol=0.02)


def test_digital_silence_gives_finite_hidden_states_that_no_batch_changes(family):
    upstream = read_upstream(family[0], None, None)[1].eval()
    silence = np.zeros(SAMPLE_RATE // 3, np.float32)
    alone = upstream(*pad_waveforms([silence]))[0]
    torch.testing.assert_close(upstream(*pad_waveforms([silence, *make_noise(1)]))[0, : len(alone)], alone)


def test_the_encoder_of_a_parakeet_transducer_is_an_upstream(tmp_path):
    from transformers import ParakeetForTDT, ParakeetTDTConfig

    encoder_config = dict(TINY_FAMILIES["parakeet"][2]["encoder_config"])
    config = ParakeetTDTConfig(
        encoder_config=encoder_config, vocab_size=5, blank_token_id=4, decoder_hidden_size=4
    )
    model = ParakeetForTDT(config)
    model.save_pretrained(tmp_path)
    actual = read_upstream(tmp_path, None, None)[1].encoder.stack.layers.state_dict()
    torch.testing.assert_close(actual, model.encoder.layers.state_dict(), atol=0, rtol=0)


def test_whisper_encodes_audio_beyond_its_positions_in_separate_windows(tmp_path):
    save_tiny_family(tmp_path, "whisper", max_source_positions=20)
    encoder = read_upstream(tmp_path, None, None)[1].encoder.eval()
    features = torch.randn(2, 50, 16)
    encoded, _ = encoder(features, torch.tensor([50, 15]))
    windows = [encoder(window, torch.tensor([window.size(1)]))[0] for window in features[:1].split(20, dim=1)]
    torch.testing.assert_close(encoded[:1], torch.cat(windows, dim=1), atol=1e-4, rtol=1e-4)
    assert encoded.isfinite().all()


def assert_padded_whisper_matches(directory, model, extractor, waveform):
    inputs = extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    with torch.no_grad():
        expected = model.get_encoder()(**inputs).last_hidden_state
    padded = np.pad(waveform, (0, WINDOW_SAMPLES - len(waveform)))
    states = read_upstream(directory, None, None)[1].eval()(*pad_waveforms([padded]))
    torch.testing.assert_close(states[:, :, -1], expected, atol=2e-3, rtol=1e-4)


def test_whisper_with_128_mel_bins_matches_transformers_on_a_full_window(tmp_path):
    model, extractor = save_tiny_family(tmp_path, "whisper", num_mel_bins=128)
    assert_padded_whisper_matches(tmp_path, model, extractor, *make_noise(30))


def test_whisper_tiny_matches_transformers_on_speech_that_is_padded_to_30_seconds(monkeypatch):
    from transformers import WhisperFeatureExtractor, WhisperModel

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    waveform = next(iter(read_an4_test_set()[0].values()))
    try:
        with open_model("openai/whisper-tiny", is_upstream=True) as (directory, _):
            model = WhisperModel.from_pretrained(directory)
    except UserError as error:
        require_dependency(False, f"the Hugging Face Hub ({error})")
    assert_padded_whisper_matches(
        directory, model, WhisperFeatureExtractor.from_pretrained(directory), waveform
    )
