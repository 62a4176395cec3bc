"""Each CPU kernel against the PyTorch layer that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from voxmake.config.model import MIN_SUBSAMPLING_FRAMES, EncoderSettings
from voxmake.data import resampling
from voxmake.models.nn import cpu_kernels, depthwise_cpu
from voxmake.models.nn.attention import EncoderMasks
from voxmake.models.nn.blocks import DepthwiseConv
from voxmake.models.nn.layers import Dropout, Linear, optimize_for_cpu
from voxmake.models.nn.subsampling import Subsampling
from voxmake.training import ctc_cpu
from voxmake.training.head_losses import compute_ctc_losses

subsampling_factors = st.sampled_from([2, 4, 8])


def assert_close_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient),
        torch.autograd.grad(expected, inputs, output_gradient),
    )


def make_subsampling(factor):
    torch.manual_seed(0)
    settings = EncoderSettings(width=6, subsampling=factor, subsampling_channels=(3, 5))
    return Subsampling(20, settings).double()


@given(factor=subsampling_factors, extra_frame_count=st.integers(0, 40))
def test_subsampling_by_matmul_matches_the_convolutions(factor, extra_frame_count):
    subsampling = make_subsampling(factor)
    frame_count = MIN_SUBSAMPLING_FRAMES[factor] + extra_frame_count
    features = torch.randn(2, frame_count, 20, dtype=torch.float64, requires_grad=True)
    expected = subsampling(features)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_kernels, "HAS_AVX512", False)
        patch.setattr(cpu_kernels, "MIN_MATMUL_CHANNELS", 0)
        patch.setattr(cpu_kernels, "PATCH_CHUNK_SIZE", 7)
        assert_close_with_gradients(subsampling(features), expected, [features, *subsampling.parameters()])


@given(factor=subsampling_factors, silence_starts=st.lists(st.integers(0, 90), min_size=1, max_size=3))
def test_subsampling_trailing_silence_once_matches_subsampling_all_frames(factor, silence_starts):
    subsampling = make_subsampling(factor)
    features = torch.randn(len(silence_starts), 90, 20, dtype=torch.float64)
    for row, silence_start in zip(features, silence_starts, strict=True):
        row[silence_start:] = torch.randn(20)
    torch.testing.assert_close(subsampling.subsample_windows(features), subsampling(features))


@pytest.mark.parametrize("is_training", [False, True])
def test_depthwise_convolution_matches_conv1d_in_both_image_layouts(is_training):
    conv = DepthwiseConv(4, 5).double().train(is_training)
    x = torch.randn(2, 9, 4, dtype=torch.float64, requires_grad=True)
    actual = conv.convolve_frames(x, EncoderMasks(None, None, None, None, is_unpadded=True))
    assert_close_with_gradients(actual, conv(x.mT).mT, [x, *conv.parameters()])


@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    kernel_size=st.sampled_from([1, 3, 7, 31]),
    channel_count=st.integers(1, 20),
)
def test_numba_depthwise_convolution_matches_conv1d(lengths, kernel_size, channel_count):
    torch.manual_seed(0)
    conv, lengths = DepthwiseConv(channel_count, kernel_size), torch.tensor(lengths)
    x = torch.randn(len(lengths), channel_count, 12, requires_grad=True)
    expected = conv(x * (torch.arange(12) < lengths[:, None, None])).mT
    actual = depthwise_cpu.convolve_depthwise(x.mT, conv.weight, conv.bias, lengths)
    assert_close_with_gradients(actual, expected, [x, *conv.parameters()])


@pytest.mark.parametrize("has_avx512", [False, True])
def test_linear_layer_matches_pytorch_with_and_without_onednn(monkeypatch, has_avx512):
    monkeypatch.setattr(cpu_kernels, "HAS_AVX512", has_avx512)
    monkeypatch.setattr(cpu_kernels, "MIN_ONEDNN_MULTIPLICATIONS", 0)
    linear, x = Linear(8, 6), torch.randn(2, 5, 8, requires_grad=True)
    assert_close_with_gradients(linear(x), F.linear(x, linear.weight, linear.bias), [x, *linear.parameters()])


def test_optimize_for_cpu_replaces_linear_layers_but_keeps_parameters_and_random_state():
    model = nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.ReLU(), nn.Linear(3, 2, bias=False))).eval()
    parameters, random_state = list(model.named_parameters()), torch.get_rng_state()
    optimize_for_cpu(model)
    assert type(model[0]) is type(model[1][1]) is Linear
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == [
        (name, id(parameter)) for name, parameter in parameters
    ]
    assert not any(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("probability", [0.02, 0.1, 0.5, 0.9])
def test_dropout_drops_elements_independently_and_preserves_the_mean(probability):
    torch.manual_seed(0)
    dropout, ones = Dropout(probability), torch.ones(1001, 1003)
    output = dropout(ones).flatten()
    # Four adjacent elements share one 64-bit random number.
    is_dropped = (output[:-3] == 0).view(-1, 4).float()
    assert is_dropped.mean(0).tolist() == pytest.approx([probability] * 4, abs=0.004)
    assert (is_dropped.T.corrcoef() - torch.eye(4)).abs().max() < 0.01
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    assert dropout.eval()(ones) is ones


@pytest.mark.parametrize("seed", range(20))
def test_the_numba_ctc_loss_and_its_gradient_match_pytorch(seed):
    torch.manual_seed(seed)
    logits = (torch.randn(4, 40, 4) * (1 + seed % 5)).requires_grad_()
    labels = torch.randint(1, 4, (4, 12))
    lengths, label_lengths = torch.tensor([40, 24, 31, 1]), torch.tensor([12, seed % 13, 1, 0])
    log_probs, weights = logits.log_softmax(-1), torch.rand(4)

    actual = ctc_cpu.compute_ctc_losses(log_probs, labels, lengths, label_lengths)
    expected = F.ctc_loss(
        log_probs.double().transpose(0, 1), labels, lengths, label_lengths, reduction="none"
    )

    torch.testing.assert_close(actual, expected.float())
    gradients = [
        torch.autograd.grad((losses * weights).sum(), logits, retain_graph=True)
        for losses in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("blank_logit", [0, 3, 5, 6, 7, 8, 20, 1000])
def test_the_ctc_loss_is_exact_where_probabilities_underflow(blank_logit):
    torch.manual_seed(0)
    logits, labels = torch.randn(1, 400, 30), torch.randint(1, 30, (1, 150))
    logits[:, :200, 1] += blank_logit
    logits[..., 0] += blank_logit
    sizes = torch.tensor([400]), torch.tensor([150])

    expected = F.ctc_loss(logits.double().log_softmax(-1).transpose(0, 1), labels, *sizes, reduction="none")
    torch.testing.assert_close(
        compute_ctc_losses(logits, labels, *sizes), expected.float(), rtol=1e-5, atol=0
    )
    assert compute_ctc_losses(logits, labels, torch.tensor([100]), sizes[1]).isinf()


def test_resampling_one_axis_at_a_time_matches_grid_sample(monkeypatch):
    torch.manual_seed(0)
    arguments = torch.randn(3, 20, 9), 23 * torch.rand(3, 25), 11 * torch.rand(3, 9)
    actual = resampling.resample_features(*arguments)
    monkeypatch.setattr(resampling, "is_eager_on_cpu", lambda _: False)
    torch.testing.assert_close(actual, resampling.resample_features(*arguments), rtol=0, atol=2e-5)
