"""Settings for training and its augmentation."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from voxmake.config.base import DropoutRate, Settings, UnitInterval, convert_to_pairs

# Resampling cost grows with the ratio's denominator, so speeds are whole percentages.
Speed = Annotated[float, Field(ge=0.5, le=2, multiple_of=0.01)]
Criterion = Literal["accuracy", "loss", "ctc_error", "latest"]
Weight = Annotated[float, Field(gt=0, le=1000)]
Perturbation = Annotated[float, Field(ge=0, le=0.5)]

LOG_MELS_REQUIRED_MESSAGE = (
    "train.augment.noise and train.augment.reverberation need log-mel features, which a model with "
    "model.upstream does not have. Remove them."
)
COMPOSITES_UNSUPPORTED_MESSAGE = (
    "train.augment.gaps and train.augment.non_speech cannot be used with a frozen model.upstream, whose "
    "output is cached, with Whisper, or with a multitask model, which has fill_window instead. Remove them."
)


class AugmentSettings(Settings):
    speeds: tuple[Speed, ...] = Field(default=(1.0,), min_length=1)
    """The speed factors for speed perturbation, in steps of 0.01"""
    noise: UnitInterval = 0.0
    """The probability of adding coloured noise or another utterance to the mel bands, 5 to 25 dB below the
    speech"""
    reverberation: UnitInterval = 0.0
    """The probability of adding reverberation to the mel bands, with a decay time of 10 to 80 frames"""
    gaps: UnitInterval = 0.0
    """Added examples, as a fraction of the utterances, that join one to three utterances with gaps of
    silence, noise or synthetic music around each"""
    non_speech: UnitInterval = 0.0
    """Added examples, as a fraction of the utterances, that have only silence, noise or synthetic music, and
    an empty transcript"""
    time_warp: NonNegativeInt = 0
    """The window of SpecAugment's time warping, in frames"""
    time_stretch: Perturbation = 0.0
    """The largest relative change of an utterance's length by stretching its features"""
    frequency_warp: Perturbation = 0.0
    """The largest relative scaling of the mel axis"""
    contrast: Perturbation = 0.0
    """The largest relative scaling of the normalised features"""
    blend: Perturbation = 0.0
    """The largest weight with which another utterance of the batch is mixed into the features. Its labels are
    not added."""
    gain: NonNegativeFloat = 0.0
    """The largest offset added to the normalised features"""
    tilt: NonNegativeFloat = 0.0
    """The largest spectral tilt: an offset to the normalised features, with opposite signs at the lowest and
    highest mel bins"""
    frequency_masks: NonNegativeInt = 0
    """The number of SpecAugment frequency masks for each utterance"""
    frequency_mask_bins: PositiveInt = 27
    """A frequency mask is narrower than this many mel bins"""
    time_masks: NonNegativeInt = 0
    """The number of SpecAugment time masks for each utterance"""
    time_mask_share: UnitInterval = 0.05
    """A time mask is shorter than this fraction of the utterance"""
    time_mask_frames: PositiveInt | None = None
    """If set, a time mask is shorter than this many frames, and `time_mask_share` is ignored"""
    mask_with: Literal["mean", "zero"] = "mean"
    """The value within masks: the feature mean, or with `zero` a log-mel of 0 before normalisation, as in the
    published recipes"""
    leading_silence_s: NonNegativeFloat = 30.0
    """For a multitask model, the most seconds of silence before the speech in a window"""
    drop_prompt: UnitInterval = 0.5
    """For a multitask model, the probability of omitting the prompt"""
    drop_language: UnitInterval = 0.5
    """For a multitask model, the probability of omitting the language from the input. The model must still
    emit it."""
    fill_window: UnitInterval = 0.0
    """For a multitask model, the probability of filling the window with further utterances"""

    @property
    def needs_log_mels(self) -> bool:
        return bool(self.noise or self.reverberation)

    @property
    def adds_composites(self) -> bool:
        return bool(self.gaps or self.non_speech)


class OptimizerSettings(Settings):
    type: Literal["adam", "adamw", "muon"] = "adam"
    """The optimizer. `muon` uses Muon for the blocks' weight matrices and AdamW for the other parameters."""
    lr: PositiveFloat = 0.002
    """The peak learning rate of Adam or AdamW"""
    muon_lr: PositiveFloat = 0.02
    """The peak learning rate of Muon"""
    muon_iterations: int = Field(default=5, ge=1, le=10)
    """The number of Newton-Schulz iterations with which Muon orthogonalises an update"""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay: an L2 penalty for `adam`, and decoupled for `adamw` and `muon`"""
    schedule: Literal["inverse_sqrt", "linear_decay"] = "inverse_sqrt"
    """The learning rate schedule after warm-up. `linear_decay` is constant, then falls to zero over the
    second half of training."""
    warmup_steps: PositiveInt = 15000
    """The number of steps over which the learning rate rises to its peak"""
    warmup_knees: tuple[tuple[PositiveInt, UnitInterval], ...] = ()
    """Pairs of a step and a fraction of the peak learning rate, through which a piecewise linear warm-up
    passes"""
    # `DropoutRate` is the range [0, 1), here and in `TrainSettings`.
    betas: tuple[DropoutRate, DropoutRate] = (0.9, 0.999)
    """The decay rates of the first and second moments in Adam and AdamW"""
    eps: PositiveFloat = 1e-8
    """The constant that Adam and AdamW add to their denominator"""
    clip_norm: PositiveFloat = 5.0
    """The maximum norm of the gradient. A larger gradient is scaled down to it."""

    @model_validator(mode="after")
    def _check_warmup_knees(self) -> Self:
        steps = [*(step for step, _ in self.warmup_knees), self.warmup_steps]
        if steps != sorted(set(steps)):
            raise ValueError(
                f"The steps in warmup_knees must increase, and be below warmup_steps={self.warmup_steps}."
            )
        return self


class LoraSettings(Settings):
    rank: int = Field(default=16, ge=1, le=1024)
    """The rank of the update of each linear layer"""
    alpha: PositiveFloat = 32.0
    """The update is multiplied by `alpha / rank`"""


class TrainSettings(Settings):
    HASH_EXCLUDED = frozenset(
        {
            "save_every_s",
            "pass_s",
            "compile",
            "profile",
            "gpus",
            "nodes",
            "cache_gb",
            "activation_checkpointing",
            "shard",
        }
    )

    minutes: PositiveFloat | None = None
    """A [time budget](own-data.md#the-time-budget). Training takes only as many steps as fit in it."""
    epochs: PositiveInt = 70
    """The number of epochs. An epoch has every utterance at every speed, unless `epoch_steps` is set."""
    epoch_steps: PositiveInt | None = None
    """If set, an epoch is this many steps, taken from consecutive iterations over the training set"""
    max_steps: NonNegativeInt | None = None
    """Training stops after this many optimizer steps"""
    patience: PositiveInt | None = None
    """Training stops once more than this many epochs have passed since the lowest validation loss"""
    max_restarts: NonNegativeInt = 0
    """How often a [collapsed run](own-data.md#collapsed-runs) starts again from its initial weights, with a
    third of the learning rate"""
    batch_s: PositiveFloat = 600.0
    """The seconds of audio in an optimizer step, over all GPUs, padding included"""
    batch_multiple: PositiveInt = 1
    """The number of utterances in a batch is a multiple of this, even if that exceeds `batch_s`, so that it
    divides evenly among threads or GPUs"""
    buckets: PositiveInt = 1
    """The number of groups of similar length that share the `batch_s` of a step"""
    ctc_weight: UnitInterval = 0.3
    """The weight of the CTC loss, if the model has a decoder. The attention loss has the remaining weight."""
    intermediate_weight: DropoutRate = 0.5
    """The weight of the intermediate blocks within the CTC loss"""
    weights: tuple[tuple[str, Weight], ...] = ()
    """A mapping from a corpus, language or task to how often its utterances are drawn in one iteration over
    the training set"""
    label_smoothing: DropoutRate = 0.1
    """The label smoothing of the decoder's loss"""
    optimizer: OptimizerSettings = OptimizerSettings()
    augment: AugmentSettings = AugmentSettings()
    criterion: Criterion = "loss"
    """The validation metric that ranks epochs. `accuracy` is the decoder's token accuracy."""
    other_criteria: tuple[Criterion, ...] = ()
    """Further validation metrics. The best epochs of each are averaged into `model/by-<criterion>`."""
    keep_best: PositiveInt = 10
    """The number of best epochs whose weights are kept, for each criterion"""
    init: Literal["pytorch", "xavier"] = "pytorch"
    """The initialisation of the weights: PyTorch's default, or Xavier"""
    cache_gb: NonNegativeFloat = 50.0
    """The most disk space for caching [a frozen upstream's layers](upstreams.md#the-cache), in GB"""
    freeze: tuple[str, ...] = ()
    """The [modules](models.md#fine-tune) whose weights training does not change"""
    top_layers: PositiveInt | None = None
    """If set, fine-tuning changes only [this many layers](models.md#train-part-of-a-model) of the encoder,
    from the top"""
    lora: LoraSettings | None = None
    """Fine-tune with [low-rank updates](models.md#train-part-of-a-model) of the layers' matrices"""
    mixed_precision: bool = True
    """Train in half precision on a GPU. It has no effect on a CPU."""
    seed: NonNegativeInt = 0
    """The random seed of initialisation, batch order, dropout and augmentation"""
    save_every_s: PositiveFloat = 600.0
    """The seconds between checkpoints"""
    pass_s: PositiveFloat | None = None
    """The seconds of audio in a micro-batch; `null` for 60 on a CPU and 1,200 on a GPU, or what fits there.
    It changes the random draws and batch norm's statistics."""
    compile: bool | None = None
    """Use `torch.compile` on a GPU; `null` to use it only in runs long enough to recover the compilation
    time"""
    profile: bool = False
    """Write a [profiler trace](gpu.md#profiling) of three steps to `trace.json` in the run's directory"""
    activation_checkpointing: bool = False
    """Recompute each encoder block in the backward pass, to save memory"""
    shard: bool = False
    """[Shard](clusters.md#several-gpus) the parameters, gradients and optimiser state over the GPUs, and
    save in the background"""
    gpus: PositiveInt | None = None
    """The number of GPUs on each node; `null` for one on a [cluster](clusters.md), and otherwise as many as
    `batch_s` can keep busy"""
    nodes: PositiveInt = 1
    """The number of nodes for training on a cluster"""

    _convert_weights = field_validator("weights", mode="before")(convert_to_pairs)

    @property
    def criteria(self) -> tuple[Criterion, ...]:
        return self.criterion, *self.other_criteria

    @property
    def last_step(self) -> float:
        """`max_steps`, or infinity if it is not set."""
        return math.inf if self.max_steps is None else self.max_steps

    def get_remaining_audio_s(self, audio_s: float, from_step: int = 0) -> float:
        """Return the seconds of audio that training reads after `from_step`.

        `audio_s` is that amount if each epoch is one iteration over the training set, with no step limit.
        """
        if self.epoch_steps:
            audio_s = self.batch_s * (self.epoch_steps * self.epochs - from_step)
        return min(audio_s, self.batch_s * (self.last_step - from_step))


class AverageSettings(Settings):
    best: PositiveInt = 10
    """The number of best epochs averaged into the model, at most `train.keep_best`"""
    criterion: Criterion | None = None
    """The criterion whose best epochs give the main model; `null` for `train.criterion`"""
