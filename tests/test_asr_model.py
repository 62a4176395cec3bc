"""The model's size, its log-mel features, and its independence of padding."""

import pytest
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st
from support.models import make_noise, make_tiny_model
from voxmake.config.loading import Config
from voxmake.config.model import FrontendSettings
from voxmake.data.statistics import compute_feature_statistics
from voxmake.data.utterances import UtteranceSet
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.frontend import LogMel


def pad_waveforms(waveforms):
    return UtteranceSet.from_arrays([waveform.numpy() for waveform in waveforms]).read_padded(
        range(len(waveforms))
    )


def compute_torchaudio_log_mel(audio):
    mel = torchaudio.transforms.MelSpectrogram(
        16000, 512, 400, 160, n_mels=80, norm="slaney", mel_scale="slaney"
    )
    return mel(torch.as_tensor(audio)).clamp(min=1e-10).log().T


def test_the_kathbath_model_has_the_published_size():
    settings = Config({}).get_recipe("kathbath", "urdu").model
    assert sum(parameter.numel() for parameter in AsrModel(settings, 500).parameters()) == 35_006_952


@given(sample_counts=st.lists(st.integers(257, 3000), min_size=1, max_size=4))
def test_batched_log_mel_matches_torchaudio_for_each_waveform(sample_counts):
    waveforms = [torch.randn(length, generator=torch.manual_seed(length)) for length in sample_counts]
    features, feature_lengths = LogMel(FrontendSettings())(*pad_waveforms(waveforms))
    for waveform, padded, frame_count in zip(waveforms, features, feature_lengths, strict=True):
        torch.testing.assert_close(
            padded[:frame_count], compute_torchaudio_log_mel(waveform), atol=5e-4, rtol=0
        )
        assert not padded[frame_count:].any()


def test_feature_statistics_are_computed_over_all_frames():
    waveforms = make_noise(0.3, 1.0, 0.5)
    frames = torch.cat([compute_torchaudio_log_mel(waveform) for waveform in waveforms])
    statistics = compute_feature_statistics(UtteranceSet.from_arrays(waveforms), FrontendSettings())
    torch.testing.assert_close(statistics, {"mean": frames.mean(0), "std": frames.std(0, correction=0)})


@pytest.mark.parametrize("block", ["e_branchformer", "gated_conv", "separable_conv", "context_conv"])
def test_padding_does_not_affect_the_encoder_output(block):
    encoder = make_tiny_model(block=block).encoder
    features = torch.randn(2, 363, 20)
    single_output, single_lengths = encoder(features[:1, :288], torch.tensor([288]))
    batch_output, batch_lengths = encoder(features, torch.tensor([288, 363]))
    assert single_lengths[0] == batch_lengths[0] == single_output.size(1) == 71
    torch.testing.assert_close(batch_output[0, :71], single_output[0], atol=1e-4, rtol=0)


@given(
    sample_counts=st.lists(st.integers(1, 6000), min_size=2, max_size=4),
    normalize=st.sampled_from(["global", "utterance"]),
)
def test_an_utterance_has_the_same_encoding_in_any_batch(sample_counts, normalize):
    model = make_tiny_model(normalize=normalize)
    waveforms = [torch.randn(length) for length in sample_counts]
    batch_output, encoder_lengths = model.encode(*pad_waveforms(waveforms))
    assert batch_output.isfinite().all()
    for waveform, padded, frame_count in zip(waveforms, batch_output, encoder_lengths, strict=True):
        assert frame_count == max(model.settings.framing.count_encoder_frames(len(waveform)), 0)
        torch.testing.assert_close(
            padded[:frame_count],
            model.encode(*pad_waveforms([waveform]))[0][0, :frame_count],
            atol=1e-4,
            rtol=0,
        )
