"""Feature augmentation: masks, warping, blending, noise and reverberation."""

import torch
from voxmake.config.training import AugmentSettings
from voxmake.data.augment import FeatureAugment


def apply_augmentation(features, lengths, zero=-7.0, **settings):
    torch.manual_seed(0)
    return FeatureAugment(AugmentSettings(**settings))(features, lengths, torch.tensor(zero))


def test_masks_stay_inside_each_utterance_and_below_their_max_width():
    lengths = torch.tensor([200, 100] * 200)
    features = torch.ones(400, 200, 40)
    time_masks = (apply_augmentation(features, lengths, time_masks=1, time_mask_share=0.1)[0] == 0).all(2)
    frequency_masks = (
        apply_augmentation(features, lengths, frequency_masks=1, frequency_mask_bins=8, mask_with="zero")[0]
        == -7
    ).all(1)
    assert set(time_masks[0::2].sum(1).tolist()) == set(range(20))
    assert set(time_masks[1::2].sum(1).tolist()) == set(range(10))
    assert not time_masks[1::2, 100:].any()
    assert set(frequency_masks.sum(1).tolist()) == set(range(8))


def test_time_warp_keeps_order_and_moves_frames_by_at_most_its_window():
    ramp = torch.arange(100.0)[None, :, None].expand(50, 100, 8)
    warped, lengths = apply_augmentation(ramp, torch.full((50,), 100), time_warp=5)
    assert (lengths == 100).all()
    assert (warped.diff(dim=1) > -0.2).all()
    assert 3 < (warped - ramp).abs().max() <= 5


def test_time_stretch_keeps_the_whole_utterance_within_its_bounds():
    ramp = torch.arange(100.0)[None, :, None].expand(50, 100, 8)
    stretched, lengths = apply_augmentation(ramp, torch.full((50,), 100), time_stretch=0.2)
    assert 80 <= lengths.min() < 90 < 110 < lengths.max() <= 120
    assert (stretched[range(50), lengths - 1] > 98.5).all()


def test_contrast_scales_each_utterance_within_its_bounds():
    features = torch.randn(200, 10, 4)
    scales = (apply_augmentation(features, torch.full((200,), 10), contrast=0.2)[0] / features).flatten(1)
    torch.testing.assert_close(scales, scales[:, :1].expand_as(scales))
    assert 0.8 <= scales.min() < 0.82 and 1.18 < scales.max() <= 1.2


def test_blending_mixes_a_bounded_fraction_of_another_utterance_and_none_of_its_padding():
    lengths = torch.tensor([30, 7] * 100)
    features = torch.zeros(200, 30, 4)
    features[1::2, :7], features[1::2, 7:] = 1.0, torch.nan
    fractions = apply_augmentation(features, lengths, blend=0.3)[0][0::2].flatten(1)
    assert (fractions == fractions[:, :1]).all()
    assert 0 <= fractions.min() < 0.03 and 0.27 < fractions.max() <= 0.3


def apply_reverb_and_noise(log_mels, lengths, **settings):
    torch.manual_seed(0)
    return FeatureAugment(AugmentSettings(**settings)).add_reverb_and_noise(log_mels, lengths)


def test_noise_is_5_to_25_db_below_the_speech_and_absent_from_padding():
    lengths = torch.tensor([40, 25] * 200)
    is_valid = (torch.arange(40) < lengths[:, None])[..., None]
    clean = torch.randn(400, 40, 8, dtype=torch.float64) * is_valid
    noisy = apply_reverb_and_noise(clean, lengths, noise=0.5)
    added = (noisy.exp() - clean.exp()).sum((1, 2)) / (clean.exp() * is_valid).sum((1, 2))
    decibels = 10 * added[added > 1e-9].log10()
    assert 160 < len(decibels) < 240 and -25.01 < decibels.min() < -24 and -6 < decibels.max() < -4.99
    assert not noisy[1::2, 25:].any()


def test_reverberation_is_causal_and_decays_by_60_db_within_80_frames():
    impulse = torch.full((100, 200, 2), -80.0).index_fill(1, torch.tensor(20), 0.0)
    response = apply_reverb_and_noise(impulse, torch.full((100,), 200), reverberation=1)
    assert (response[:, :20] < -78).all()
    decay_frame_counts = 13.8155 / (response[:, 21, 0] - response[:, 22, 0])
    assert 9.9 < decay_frame_counts.min() < 14 and 76 < decay_frame_counts.max() < 80.1
    decibels = 10 * (response[..., 0].exp().sum(1) - 1).log10()
    assert decibels.min() > -12.1 and decibels.max() < 3.1
