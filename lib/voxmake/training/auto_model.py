"""Chooses a new log-mel model's frame rate, normalization and regularization for a corpus."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.config.merge import NestedDict
from voxmake.config.resolved import ResolvedConfig
from voxmake.data.labels import count_available_frames
from voxmake.training.auto_presets import AUGMENTATION_PRESETS

# In tokens per encoder frame. Below the first, as with word tokens, half of the frames are enough. Above the
# second, fast speech has no frames to spare, and the model deletes tokens.
SPARSE_TOKEN_DENSITY, DENSE_TOKEN_DENSITY = 0.12, 0.35
SHORT_HOP_FRACTION = 0.75
# With fewer iterations over the corpus, the time is better spent on steps than on more frames.
MIN_ITERATIONS_FOR_SHORT_HOP = 10
# With this many iterations, overfitting limits a model more than its training time does.
MIN_OVERFITTING_ITERATIONS = 60
SPEEDS = (0.9, 1.0, 1.1)
# The features of a larger corpus at every speed would not fit in the cache.
MAX_HOURS_FOR_SPEEDS = 2.5


class CorpusProfile(NamedTuple):
    """The arrays have one value for each utterance of the training and validation sets."""

    audio_s: float  # of the training set
    sample_counts: NDArray[np.int64]
    min_frame_counts: NDArray[np.int64]  # the encoder frames that CTC needs for the labels

    def get_token_density(self, config: ResolvedConfig) -> float:
        samples_per_frame = config.model.framing.samples_per_frame
        return float(self.min_frame_counts.sum() * samples_per_frame / self.sample_counts.sum())

    def has_enough_frames(self, config: ResolvedConfig) -> bool:
        augment = config.train.augment
        frame_counts = count_available_frames(
            self.sample_counts, config.model.framing, max(augment.speeds), augment.time_stretch
        )
        return bool((frame_counts >= self.min_frame_counts).all())


def choose_features(
    config: ResolvedConfig, fixed_keys: Collection[str], corpus: CorpusProfile
) -> ResolvedConfig:
    """Choose what does not depend on the budget: the normalization, and a lower frame rate."""
    if config.model.multitask:
        return config
    if config.model.can_normalize_over_speech:
        config = config.with_overrides({"model": {"normalize_over": "speech"}}, fixed_keys)
    if corpus.get_token_density(config) < SPARSE_TOKEN_DENSITY:
        config = _override_if_feasible(config, {"model": {"encoder": {"subsampling": 8}}}, fixed_keys, corpus)
    return config


def choose_regularization(
    config: ResolvedConfig, fixed_keys: Collection[str], corpus: CorpusProfile, iteration_count: float
) -> ResolvedConfig:
    """Choose what depends on `iteration_count`, the iterations over the corpus that fit in the budget."""
    augment = next(preset for minimum, preset in AUGMENTATION_PRESETS if iteration_count >= minimum)
    config = config.with_overrides({"train": {"augment": augment}}, fixed_keys)
    model = config.model
    if model.multitask:
        return config
    # Global statistics have been computed with the recipe's hop.
    is_dense = corpus.get_token_density(config) > DENSE_TOKEN_DENSITY and model.normalize != "global"
    if is_dense and iteration_count >= MIN_ITERATIONS_FOR_SHORT_HOP:
        frontend = {"hop": round(SHORT_HOP_FRACTION * model.frontend.hop)}
        config = _override_if_feasible(config, {"model": {"frontend": frontend}}, fixed_keys, corpus)
    if iteration_count < MIN_OVERFITTING_ITERATIONS:
        return config
    if corpus.audio_s <= 3600 * MAX_HOURS_FOR_SPEEDS:
        config = _override_if_feasible(config, {"train": {"augment": {"speeds": SPEEDS}}}, fixed_keys, corpus)
    if not model.encoder.dropout and model.encoder.blocks > 1:
        overrides: NestedDict = {
            "model": {"encoder": {"intermediate_ctc": [(model.encoder.blocks + 1) // 2]}},
            "train": {"intermediate_weight": 0.3},
        }
        config = config.with_overrides(overrides, fixed_keys)
    return config


def _override_if_feasible(
    config: ResolvedConfig, overrides: NestedDict, fixed_keys: Collection[str], corpus: CorpusProfile
) -> ResolvedConfig:
    """The corpus was filtered with the recipe's own frame rate, and must not lose an utterance now."""
    candidate = config.with_overrides(overrides, fixed_keys)
    return candidate if corpus.has_enough_frames(candidate) else config
