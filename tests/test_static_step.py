"""The logic of the static training step, on a CPU. tests/test_gpu.py replays it as CUDA graphs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import make_tone_dataset
from support.multitask import make_multitask_bundle, make_multitask_tone_dataset
from support.training import (
    MUON,
    collate_utterances,
    make_deterministic_lm,
    make_deterministic_model,
    make_text_dataset,
    read_batch,
)
from torch._subclasses import FakeTensorMode
from voxmake.config.training import AugmentSettings, TrainSettings
from voxmake.data.augment import FeatureAugment
from voxmake.data.lm_dataset import TEXT_MODALITY, create_text_split
from voxmake.data.multitask_dataset import create_multitask_split
from voxmake.data.speech_dataset import create_audio_modality
from voxmake.models.nn.layers import Dropout
from voxmake.models.nn.lm import LanguageModel
from voxmake.training import head_losses
from voxmake.training.distributed import DistributedContext
from voxmake.training.shape_buckets import round_up_to_bucket
from voxmake.training.static_step import StaticStep
from voxmake.training.step import TrainStep
from voxmake.utils.errors import UserError
from voxmake.utils.fast_gpu import uses_fast_paths

# A count that no bucket holds exactly.
ROW_COUNT = 5


def make_model_and_batch(model_type):
    """A model without dropout, the same on every call."""
    torch.manual_seed(0)
    if model_type == "multitask":
        model = make_multitask_bundle(window_s=1.6, dropout=0, attention_dropout=0).model
        for module in model.modules():
            if isinstance(module, Dropout):
                module.p = 0
        split = create_multitask_split(
            make_multitask_tone_dataset(ROW_COUNT), model.settings, AugmentSettings(), seed=0
        )
        return model, read_batch(split)
    utterances = make_tone_dataset(ROW_COUNT)
    if model_type == "language_model":
        return make_deterministic_lm(), read_batch(create_text_split(make_text_dataset(utterances.labels)))
    return make_deterministic_model(model_type), collate_utterances(utterances)


def make_updater(model, is_static, **settings):
    modality = TEXT_MODALITY if isinstance(model, LanguageModel) else create_audio_modality(model.sample_rate)
    updater = TrainStep(model.train(), modality, TrainSettings(**settings), DistributedContext())
    if is_static:
        updater.static_step = StaticStep(updater.loss_module, updater.optimizer)
    return updater


@given(size=st.integers(0, 10**7), grid=st.sampled_from([1, 2, 4, 8]))
def test_a_bucket_holds_its_size_with_bounded_padding(size, grid):
    bucket = round_up_to_bucket(size, grid)
    assert size <= bucket <= size * (1 + 1 / grid)
    assert round_up_to_bucket(bucket, grid) == bucket


def test_each_doubling_has_as_many_buckets_as_the_grid():
    assert len({round_up_to_bucket(size, 8) for size in range(1025, 2049)}) == 8


@pytest.mark.parametrize("model_type", ["e_branchformer", "conformer", "multitask", "language_model"])
def test_bucketed_steps_equal_plain_steps(model_type):
    results = []
    for is_static in (False, True):
        model, batch = make_model_and_batch(model_type)
        # A large epsilon keeps Adam from amplifying the rounding of gradients that are zero in theory.
        updater = make_updater(model, is_static, optimizer=MUON | {"eps": 1e-2})
        updates = [updater.update([batch, batch], 2 * ROW_COUNT, step, 0.5).wait() for step in (1, 2)]
        results.append(([update.loss_sum for update in updates], model.state_dict()))
    assert updater.static_step.buckets.pad_batch(batch).row_count > ROW_COUNT
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


def test_half_precision_copies_give_the_gradient_of_autocast():
    model, batch = make_model_and_batch("e_branchformer")
    updater = make_updater(model, is_static=False)
    updater.loss_module.precision = torch.bfloat16
    step = StaticStep(updater.loss_module, updater.optimizer)
    step.accumulate_gradients(batch, 1.0)
    updater.loss_module(step.buckets.pad_batch(batch)).losses.sum().backward()
    for parameter, gradient in step.gradients.items():
        torch.testing.assert_close(gradient, parameter.grad)


@pytest.mark.parametrize("model_type", ["e_branchformer", "conformer", "multitask", "language_model"])
def test_a_step_has_no_host_synchronization_or_data_dependent_shape(model_type, monkeypatch):
    # Fake tensors have no values, so reading one raises. PyTorch's CTC loss reads its lengths.
    monkeypatch.setattr(head_losses, "compute_ctc_losses", lambda logits, *_: logits.sum((1, 2)))
    for module in ("augment", "resampling"):  # They take a GPU's branches.
        monkeypatch.setattr(f"voxmake.data.{module}.is_eager_on_cpu", lambda _: False)
    model, batch = make_model_and_batch(model_type)
    augment = {"time_warp": 2, "time_masks": 1, "frequency_masks": 1, "blend": 0.1, "noise": 0.5, "gain": 0.1}
    step = make_updater(model, is_static=True, optimizer=MUON, augment=augment).static_step
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        losses = step.accumulate_gradients(batch.map_tensors(mode.from_tensor), 1.0)
        is_finite = step.step_optimizer(0.5, losses.sum())
    assert (losses.shape, is_finite.shape) == ((ROW_COUNT,), ())


def test_padding_rows_are_never_blended_into_an_utterance():
    features = torch.cat((torch.zeros(3, 10, 4), torch.full((2, 10, 4), 100.0)))
    lengths = torch.tensor([10, 8, 9, 1, 1])
    augmented, _ = FeatureAugment(AugmentSettings(blend=0.5))(features, lengths, torch.zeros(4))
    assert not augmented[:3].any()


def test_hashed_dropout_masks_are_unbiased_and_independent():
    torch.manual_seed(0)
    dropout = Dropout(0.1)
    dropout.uses_hashed_mask = True
    first, second = (dropout(torch.ones(1000, 256)) for _ in range(2))
    assert first.mean() == pytest.approx(1, abs=0.003)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert abs(torch.corrcoef(torch.stack((first.flatten(), other.flatten())))[0, 1]) < 0.01


def test_fast_paths_need_a_gpu_and_an_explicit_opt_in(monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    monkeypatch.delenv("VOXMAKE_FAST_GPU", raising=False)
    assert not uses_fast_paths(gpu)
    monkeypatch.setenv("VOXMAKE_FAST_GPU", "1")
    assert uses_fast_paths(gpu) and not uses_fast_paths(cpu)
    monkeypatch.setenv("VOXMAKE_FAST_GPU", "yes")
    with pytest.raises(UserError, match="VOXMAKE_FAST_GPU is 'yes'"):
        uses_fast_paths(gpu)
