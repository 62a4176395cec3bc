"""The model sizes and the levels of regularization among which `auto_config` chooses."""

from typing import Any, NamedTuple

from voxmake.config.merge import NestedDict


class SizePreset(NamedTuple):
    # With less audio, or with fewer iterations over it in the budget, a smaller model is more accurate.
    min_hours: float
    min_iterations: float
    batch_s: float
    encoder: NestedDict
    optimizer: NestedDict


def _describe_encoder(block: str, blocks: int, width: int, units: int, **settings: Any) -> NestedDict:
    """The sizes of every type of block are set, because a recipe may name another type."""
    return {
        "block": block,
        "blocks": blocks,
        "width": width,
        "ffn_units": units,
        "cgmlp_units": units,
    } | settings


def _describe_convolutional(blocks: int, width: int, channel_count: int) -> NestedDict:
    settings = {
        "conv_kernel": 9,
        "cgmlp_kernel": 11,
        "subsampling_channels": [8, channel_count],
        "dropout": 0,
    }
    return _describe_encoder("context_conv", blocks, width, width * 3 // 2, **settings)


def _describe_branchformer(
    blocks: int, width: int, units: int, channels: list[int], **kernels: int
) -> NestedDict:
    return _describe_encoder("e_branchformer", blocks, width, units, subsampling_channels=channels, **kernels)


# For a recipe that trains every weight with Adam or AdamW, and for the weights beside a large model's blocks.
ADAM_LR = 0.003
_MUON = {"type": "muon", "lr": ADAM_LR, "muon_lr": 0.02, "weight_decay": 0.01}
_FAST_MUON = _MUON | {"lr": 0.007, "muon_iterations": 3, "weight_decay": 0.06, "betas": [0.9, 0.99]}
# It is slower than the last preset, but its strided convolutions generalize better from few recordings.
_SMALL_CORPUS_ENCODER = _describe_encoder(
    "gated_conv", 6, 112, 224, conv_kernel=7, cgmlp_kernel=5, subsampling_channels=[8, 24], dropout=0
)
# Costliest first.
SIZE_PRESETS = (
    SizePreset(30, 30, 300, _describe_branchformer(12, 256, 1024, [64, 128], merge_kernel=15), _MUON),
    SizePreset(
        10, 30, 100, _describe_branchformer(8, 144, 384, [16, 48], merge_kernel=7, cgmlp_kernel=15), _MUON
    ),
    SizePreset(3, 20, 120, _describe_convolutional(9, 192, 32), _FAST_MUON),
    SizePreset(1.5, 10, 80, _describe_convolutional(7, 160, 24), _FAST_MUON),
    SizePreset(0, 50, 45, _SMALL_CORPUS_ENCODER, _MUON | {"weight_decay": 0.05}),
    SizePreset(0, 0, 45, _describe_convolutional(5, 128, 16), _FAST_MUON),
)

TIME_MASKS = {"time_masks": 2, "time_mask_share": 0.04}
# Another speaker's vocal tract and microphone, which even one iteration over a few speakers overfits.
_LIGHT_AUGMENTATION = TIME_MASKS | {
    "frequency_warp": 0.07,
    "gain": 0.3,
    "tilt": 0.3,
    "frequency_masks": 1,
    "frequency_mask_bins": 10,
}
_MEDIUM_AUGMENTATION = _LIGHT_AUGMENTATION | {"time_masks": 4, "frequency_masks": 2, "contrast": 0.2}
_HEAVY_AUGMENTATION = _MEDIUM_AUGMENTATION | {"blend": 0.3, "gain": 0.5, "tilt": 0.5, "frequency_masks": 3}
# Strongest first, each with the minimum number of iterations over the corpus that it needs.
AUGMENTATION_PRESETS = ((25, _HEAVY_AUGMENTATION), (8, _MEDIUM_AUGMENTATION), (0, _LIGHT_AUGMENTATION))
