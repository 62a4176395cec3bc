"""Chooses a model size and a training schedule for a corpus, a machine and `train.minutes`."""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from voxmake.config.encoder_blocks import ENCODER_BLOCKS
from voxmake.config.merge import NestedDict
from voxmake.config.resolved import ResolvedConfig
from voxmake.config.training import TrainSettings
from voxmake.training.auto_model import CorpusProfile, choose_features, choose_regularization
from voxmake.training.auto_presets import ADAM_LR, SIZE_PRESETS, TIME_MASKS, SizePreset

log = logging.getLogger(__name__)

# Times a configuration for about the given seconds. Returns a step's duration and its audio, in seconds.
MeasureThroughput = Callable[[ResolvedConfig, float], tuple[float, float]]

# The chosen configuration is timed for this fraction of `train.minutes`, but at most for MAX_MEASUREMENT_S.
MEASUREMENT_FRACTION = 0.02
MAX_MEASUREMENT_S = 15.0
# The choice among sizes needs only this fraction of that time for each.
PROBE_FRACTION = 0.1
EPOCH_COUNT = 20
# The fraction of the time budget that is planned for steps. A run that falls behind skips some: see `pacing`.
TRAINING_TIME_FRACTION = 0.94
# More iterations over the corpus bring no gain.
MAX_CORPUS_ITERATIONS = 1000
# A shorter run is one epoch, and so is validated only once.
MIN_STEPS_FOR_SEVERAL_EPOCHS = 400
# To give each thread an utterance, a batch may grow by up to this factor.
MAX_BATCH_GROWTH_FOR_THREADS = 2
# For 10 million parameters. It is scaled by the inverse square root of the model's size.
FINE_TUNING_LR = 4e-4
# As FINE_TUNING_LR. It gives Whisper about a fortieth of its pretraining rate.
WHISPER_FINE_TUNING_LR = 7e-5
# Over fewer iterations of its corpus, Whisper would spend much of the budget on validating EPOCH_COUNT times.
MIN_WHISPER_ITERATIONS_FOR_SEVERAL_EPOCHS = 5
# Low-rank updates start from zero, and take about ten times the rate of a large model's own weights.
LORA_LR = 1e-3
# The batch grows from this size, by up to MAX_BATCH_GROWTH, while the run keeps MIN_FINE_TUNING_STEPS.
FINE_TUNING_BATCH_S = 8
MIN_FINE_TUNING_STEPS = 1000
MAX_BATCH_GROWTH = 16


@dataclass(frozen=True)
class _Budget:
    """What remains of `train.minutes`, which includes the measurements."""

    minutes: float
    measure: MeasureThroughput
    start_time: float = field(default_factory=time.monotonic)

    def count_steps(self, config: ResolvedConfig, is_probe: bool = False) -> tuple[int, float]:
        """Return the number of steps of `config` that fit, and the seconds of audio in each."""
        duration_s = min(MAX_MEASUREMENT_S, MEASUREMENT_FRACTION * 60 * self.minutes)
        step_s, step_audio_s = self.measure(config, duration_s * (PROBE_FRACTION if is_probe else 1))
        remaining_s = 60 * self.minutes - (time.monotonic() - self.start_time)
        return max(1, int(TRAINING_TIME_FRACTION * remaining_s / step_s)), step_audio_s


def limit_steps_to_budget(requested: ResolvedConfig, measure: MeasureThroughput) -> ResolvedConfig:
    """Keep all of a recipe's settings, and lower `train.max_steps` to what fits in `train.minutes`."""
    affordable_count, _ = _Budget(requested.train.minutes or 0, measure).count_steps(requested)
    step_count = min(affordable_count, requested.train.last_step)
    log.info("%d steps fit in %g minutes on this machine.", step_count, requested.train.minutes)
    return requested.with_overrides({"train": {"max_steps": step_count}}, ())


def adapt_config(
    requested: ResolvedConfig,
    fixed_keys: Collection[str],
    corpus: CorpusProfile,
    is_pretrained: bool,
    measure: MeasureThroughput,
    thread_count: int = 1,
) -> ResolvedConfig:
    """Choose the model, optimizer, augmentation and schedule.

    Args:
        requested: the recipe's settings.
        fixed_keys: the dotted keys that the user has set, which keep their values.
        corpus: the training set.
        is_pretrained: whether the recipe fine-tunes a trained model.
        measure: times a candidate on this machine. That time counts towards `train.minutes`.
        thread_count: the number of CPU threads that share a batch, or 1 on a GPU.
    """
    budget = _Budget(requested.train.minutes or 0, measure)
    if is_pretrained or requested.model.finetunes_upstream:
        config = _configure_fine_tuning(requested, fixed_keys)
    else:
        config = _choose_new_model(requested, fixed_keys, corpus, budget, thread_count)
    step_count, step_audio_s = budget.count_steps(config)
    if config.model.whisper:  # Its batches count a whole window for each utterance.
        step_audio_s *= corpus.sample_counts.mean() / config.model.window_samples
    step_count = min(step_count, math.ceil(MAX_CORPUS_ITERATIONS * corpus.audio_s / step_audio_s))
    iteration_count = step_count * step_audio_s / corpus.audio_s
    if is_pretrained and "train.batch_s" not in fixed_keys:
        growth = max(1, min(MAX_BATCH_GROWTH, step_count // MIN_FINE_TUNING_STEPS))
        config = config.with_overrides({"train": {"batch_s": growth * config.train.batch_s}}, fixed_keys)
        step_count //= growth
    is_short = step_count < MIN_STEPS_FOR_SEVERAL_EPOCHS or (
        bool(config.model.whisper) and iteration_count < MIN_WHISPER_ITERATIONS_FOR_SEVERAL_EPOCHS
    )
    schedule = _create_schedule(requested.train, fixed_keys, step_count, is_short)
    config = config.with_overrides({"train": schedule}, fixed_keys)
    _log_config(config, corpus.audio_s, iteration_count, is_pretrained)
    if _count_planned_steps(config.train) > step_count:
        # The user has fixed a longer schedule, of which no step may be skipped to keep to the budget.
        config = config.with_overrides({"train": {"minutes": None}}, ())
    return config


def _configure_fine_tuning(requested: ResolvedConfig, fixed_keys: Collection[str]) -> ResolvedConfig:
    model = requested.model
    base_rate = WHISPER_FINE_TUNING_LR if model.whisper else FINE_TUNING_LR
    learning_rate = base_rate * min(2.5, math.sqrt(1e7 / model.estimate_parameter_count()))
    if requested.train.lora:
        learning_rate = LORA_LR
    train = {
        "batch_s": max(FINE_TUNING_BATCH_S, model.window_samples / model.frontend.sample_rate),
        "optimizer": {"type": "adamw", "lr": float(f"{learning_rate:.1g}"), "weight_decay": 0.01},
        "augment": TIME_MASKS,
    }
    return requested.with_overrides({"train": train}, fixed_keys)


def _choose_new_model(
    requested: ResolvedConfig,
    fixed_keys: Collection[str],
    corpus: CorpusProfile,
    budget: _Budget,
    thread_count: int,
) -> ResolvedConfig:
    """Return the largest model for which there are enough audio and enough time."""
    has_log_mels = not requested.model.upstream
    if has_log_mels:
        requested = choose_features(requested, fixed_keys, corpus)
    for preset in SIZE_PRESETS:
        if corpus.audio_s < 3600 * preset.min_hours:
            continue
        config = _apply_preset(requested, fixed_keys, preset, corpus, thread_count)
        step_count, step_audio_s = budget.count_steps(config, is_probe=True)
        iteration_count = step_count * step_audio_s / corpus.audio_s
        if iteration_count >= preset.min_iterations:
            break
    return choose_regularization(config, fixed_keys, corpus, iteration_count) if has_log_mels else config


def _apply_preset(
    requested: ResolvedConfig,
    fixed_keys: Collection[str],
    preset: SizePreset,
    corpus: CorpusProfile,
    thread_count: int,
) -> ResolvedConfig:
    encoder, optimizer = preset.encoder, preset.optimizer
    unused_names = ENCODER_BLOCKS[encoder["block"]].unused_settings
    if any(f"model.encoder.{name}" in fixed_keys for name in unused_names):
        encoder = encoder | {"block": _find_block(fixed_keys) or encoder["block"]}
    if "train.optimizer.type" in fixed_keys and requested.train.optimizer.type != "muon":
        optimizer = optimizer | {"lr": ADAM_LR}
    train: NestedDict = {"batch_s": preset.batch_s, "optimizer": optimizer, "augment": TIME_MASKS}
    if "train.batch_s" not in fixed_keys and not requested.model.multitask:
        mean_row_count = preset.batch_s * requested.model.frontend.sample_rate / corpus.sample_counts.mean()
        train["batch_multiple"] = min(thread_count, math.ceil(MAX_BATCH_GROWTH_FOR_THREADS * mean_row_count))
    return requested.with_overrides({"model": {"encoder": encoder}, "train": train}, fixed_keys)


def _find_block(fixed_keys: Collection[str]) -> str | None:
    """Return the cheapest block that uses every encoder setting among `fixed_keys`."""
    for name, spec in sorted(ENCODER_BLOCKS.items(), key=lambda item: item[1].has_attention):
        if not any(f"model.encoder.{unused}" in fixed_keys for unused in spec.unused_settings):
            return name
    return None


def _create_schedule(
    train: TrainSettings, fixed_keys: Collection[str], step_count: int, is_short: bool
) -> NestedDict:
    if "train.epoch_steps" in fixed_keys and train.epoch_steps:
        epoch_count = math.ceil(step_count / train.epoch_steps)
    elif "train.epochs" in fixed_keys:
        epoch_count = train.epochs
    else:
        epoch_count = 1 if is_short else EPOCH_COUNT
    return {
        "epochs": epoch_count,
        "epoch_steps": math.ceil(step_count / epoch_count),
        "max_steps": step_count,
        "optimizer": {"warmup_steps": max(1, min(step_count // 10, max(100, step_count // 50)))},
    }


def _count_planned_steps(train: TrainSettings) -> float:
    return min(train.last_step, train.epochs * (train.epoch_steps or 0))


def _log_config(config: ResolvedConfig, audio_s: float, iteration_count: float, is_pretrained: bool) -> None:
    encoder, train = config.model.encoder, config.train
    frame_rate = config.model.frontend.sample_rate / config.model.framing.samples_per_frame
    new_model = f"{encoder.blocks} {encoder.block} blocks of width {encoder.width} at {frame_rate:.3g} Hz"
    log.info(
        "Chose for %.0f minutes of audio and %g minutes of training: %s; %s with a learning rate of %g; "
        "%d steps of %g s, or %.1f iterations over the corpus.",
        audio_s / 60,
        train.minutes,
        "the pretrained model" if is_pretrained or config.model.finetunes_upstream else new_model,
        train.optimizer.type,
        train.optimizer.muon_lr if train.optimizer.type == "muon" else train.optimizer.lr,
        _count_planned_steps(train),
        train.batch_s,
        iteration_count,
    )
