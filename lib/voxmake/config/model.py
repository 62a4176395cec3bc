"""Settings for a speech recognition model's architecture, and its frame arithmetic."""

from typing import Any, Literal, Self, TypeVar

from pydantic import Field, PositiveInt, field_validator, model_validator

from voxmake.config.base import DropoutRate, Settings
from voxmake.config.encoder_blocks import ENCODER_BLOCKS
from voxmake.config.upstream import UpstreamInfo, UpstreamSettings
from voxmake.config.upstream_architectures import UPSTREAM_SAMPLE_RATE, Wav2Vec2Architecture
from voxmake.config.whisper import WHISPER_WINDOW_S, WhisperSettings
from voxmake.utils.errors import UserError, format_unknown_name

# An int, a NumPy array or a tensor, because the planner and the model share this arithmetic.
FrameCount = TypeVar("FrameCount", bound=Any)
Normalization = Literal["global", "utterance", "utterance_variance", "none"]

# Maps a subsampling factor to the strides of its unpadded convolutions, whose kernel size is 3.
SUBSAMPLING_STRIDES = {1: (), 2: (2, 1), 4: (2, 2), 8: (2, 2, 2)}
# Maps a subsampling factor to the number of input frames that one output frame needs.
MIN_SUBSAMPLING_FRAMES = {1: 1, 2: 7, 4: 7, 8: 15}
# A multitask encoder's output starts with one frame for the language and one for the task.
PREFIX_FRAMES = 2
# The value of `encoder.block` that makes the upstream itself the encoder.
UPSTREAM_BLOCK = "upstream"


def get_subsampled_length(length: FrameCount, factor: int) -> FrameCount:
    """Return `length` after subsampling by `factor`, which is zero or negative if no frame remains."""
    for stride in SUBSAMPLING_STRIDES[factor]:
        length = (length - 3) // stride + 1
    return length


class Framing(Settings):
    """The mapping from a model's input samples to its encoder's frames."""

    hop: PositiveInt  # samples between feature frames
    reach: int  # the first feature frame's receptive field in samples, or 0 if it is centered on sample 0
    subsampling: PositiveInt  # feature frames per encoder frame
    upsampling: PositiveInt = 1  # each feature frame is projected to this many, before any subsampling

    @classmethod
    def from_upstream(cls, info: UpstreamInfo | None, subsampling: int = 1) -> Self:
        """An upstream that has not been fetched gets wav2vec 2.0's framing, whose frame count is minimal."""
        architecture = info.architecture if info else Wav2Vec2Architecture
        return cls(
            hop=architecture.HOP_LENGTH,
            reach=architecture.MIN_SAMPLE_COUNT,
            subsampling=subsampling,
            upsampling=info.upsampling if info else 1,
        )

    def count_feature_frames(self, sample_count: FrameCount) -> FrameCount:
        """Return the frame count before subsampling."""
        return (sample_count - self.reach) // self.hop + 1

    def count_encoder_frames(self, sample_count: FrameCount) -> FrameCount:
        """Return the frame count after subsampling, which is zero or negative if no frame remains."""
        return self.resample_length(self.count_feature_frames(sample_count))

    def resample_length(self, feature_frame_count: FrameCount) -> FrameCount:
        """Convert a count of feature frames to one of encoder frames, which may be zero or negative."""
        return get_subsampled_length(feature_frame_count * self.upsampling, self.subsampling)

    @property
    def samples_per_frame(self) -> int:
        """The stride of encoder frames."""
        return self.subsampling * self.hop // self.upsampling

    @property
    def first_frame_offset(self) -> float:
        """The sample, from 0, at which the first encoder frame starts if centered in its receptive field."""
        context_frames = MIN_SUBSAMPLING_FRAMES[self.subsampling] - self.subsampling
        return max(0, self.reach - self.hop + context_frames * self.hop / self.upsampling) / 2


class FrontendSettings(Settings):
    sample_rate: PositiveInt = 16000
    """The sample rate in Hz to which all audio is converted"""
    n_fft: PositiveInt = 512
    """The FFT size in samples, which must be even"""
    window: PositiveInt = 400
    """The length of the STFT's Hann window in samples, at most `n_fft`"""
    hop: PositiveInt = 160
    """The STFT's hop length in samples"""
    n_mels: PositiveInt = 80
    """The number of mel bins"""

    @model_validator(mode="after")
    def _check_fft_size(self) -> Self:
        if self.n_fft % 2 or self.window > self.n_fft:
            raise ValueError(f"n_fft is {self.n_fft}; make it even and at least window, {self.window}.")
        return self

    def count_frames(self, sample_count: FrameCount) -> FrameCount:
        return sample_count // self.hop + 1


class EncoderSettings(Settings):
    block: str = "e_branchformer"
    """The encoder block: `e_branchformer`, `conformer`, `gated_conv`, which is cgMLP and feed-forward with
    no attention, `separable_conv`, which is a depthwise convolution and a gated feed-forward layer, or
    `context_conv`, which is that and a projection of its mean over the utterance.
    `upstream` [fine-tunes the upstream itself](upstreams.md#fine-tuning-it-instead)."""
    blocks: PositiveInt = 12
    """The number of encoder blocks"""
    width: int = Field(default=256, gt=0, multiple_of=2)
    """The model dimension of the encoder and of the decoder, which must be even"""
    heads: PositiveInt = 4
    """The number of attention heads, which must divide `width`"""
    ffn_units: PositiveInt = 1024
    """The hidden size of each feed-forward layer"""
    cgmlp_units: int = Field(default=1024, gt=0, multiple_of=2)
    """The hidden size of the cgMLP in `e_branchformer` and `gated_conv`, which must be even"""
    cgmlp_kernel: PositiveInt = 31
    """The kernel size of the cgMLP's depthwise convolution, which must be odd"""
    merge_kernel: PositiveInt = 31
    """The kernel size of the convolution that merges `e_branchformer`'s two branches, which must be odd"""
    conv_kernel: PositiveInt = 31
    """The kernel size of the depthwise convolution in `conformer`, `separable_conv` and `context_conv`, which
    must be odd"""
    positions: Literal["latest", "legacy", "absolute"] = "latest"
    """The positional encoding. `latest` and `legacy` are relative, and `legacy` is that of ESPnet's older
    checkpoints."""
    subsampling: Literal[2, 4, 8] = 4
    """The subsampling factor: feature frames per encoder frame"""
    subsampling_channels: tuple[PositiveInt, PositiveInt] | None = None
    """The channel counts of the first subsampling convolution and of the later ones; `null` uses `width`.
    `separable_conv` and `context_conv` have one such convolution, with the second count."""
    dropout: DropoutRate = 0.1
    """The dropout rate of the encoder's activations"""
    attention_dropout: DropoutRate = 0.1
    """The dropout rate of the encoder's attention weights"""
    layer_drop: DropoutRate = 0.0
    """The probability that a block's output is discarded in a training pass. The block still runs."""
    intermediate_ctc: tuple[PositiveInt, ...] = ()
    """The blocks, counted from 1, whose output has an auxiliary CTC loss"""
    self_conditioning: bool = False
    """Whether the CTC posteriors of each block in `intermediate_ctc` are added to the next block's input"""

    @field_validator("block")
    @classmethod
    def _check_block_is_registered(cls, block: str) -> str:
        names = [*ENCODER_BLOCKS, UPSTREAM_BLOCK]
        if block not in names:
            raise ValueError(format_unknown_name("block", block, names))
        return block

    @field_validator("cgmlp_kernel", "merge_kernel", "conv_kernel")
    @classmethod
    def _check_kernel_size_is_odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"The kernel size {size} must be odd. Use {size - 1} or {size + 1}.")
        return size

    @model_validator(mode="after")
    def _check_intermediate_ctc(self) -> Self:
        if any(block_number >= self.blocks for block_number in self.intermediate_ctc):
            raise ValueError(f"intermediate_ctc must name blocks below the last, which is {self.blocks}.")
        if self.self_conditioning and not self.intermediate_ctc:
            raise ValueError("self_conditioning needs at least one block in intermediate_ctc.")
        if self.intermediate_ctc and self.block == UPSTREAM_BLOCK:
            raise ValueError("block: upstream does not support intermediate_ctc. Remove intermediate_ctc.")
        return self


class DecoderSettings(Settings):
    blocks: PositiveInt = 6
    """The number of Transformer blocks"""
    heads: PositiveInt = 4
    """The number of attention heads, which must divide the model dimension"""
    ffn_units: PositiveInt = 2048
    """The hidden size of each feed-forward layer"""
    dropout: DropoutRate = 0.1
    """The dropout rate of the activations"""
    attention_dropout: DropoutRate = 0.1
    """The dropout rate of the attention weights"""
    layer_drop: DropoutRate = 0.0
    """The probability that a block's output is discarded in a training pass. The block still runs."""


class PromptSettings(DecoderSettings):
    blocks: PositiveInt = 4
    heads: PositiveInt = 8
    width: int = Field(default=512, gt=0, multiple_of=2)
    """The model dimension of the prompt encoder, which must be even"""
    attention_dropout: DropoutRate = 0.0
    layer_drop: DropoutRate = 0.0
    """Must be 0, as the prompt encoder has no layer drop"""


class MultitaskSettings(Settings):
    window_s: float = Field(default=30.0, ge=1, le=300)
    """The duration of the model's fixed input window in seconds"""
    prompt: PromptSettings = PromptSettings()
    """The Transformer that encodes the text prompt"""
    prompted_blocks: tuple[PositiveInt, ...] = Field(min_length=1)
    """The encoder blocks, counted from 1, that attend to the prompt"""
    transcript_blocks: tuple[PositiveInt, ...] = ()
    """The blocks of `encoder.intermediate_ctc` whose CTC target is the transcript for every task"""


class ModelSettings(Settings):
    frontend: FrontendSettings = FrontendSettings()
    upstream: UpstreamSettings | None = None
    """[A pretrained encoder](upstreams.md), in place of log-mel features"""
    normalize: Normalization = "global"
    """The feature normalization: by the training set's mean and standard deviation, by each utterance's
    mean, by each utterance's mean and standard deviation, or none"""
    normalize_over: Literal["all", "speech"] = "all"
    """The frames whose mean `normalize: utterance` subtracts. With `speech` they are those near a loud frame,
    so that silence around an utterance does not move the mean; ESPnet has no equivalent."""
    encoder: EncoderSettings = EncoderSettings()
    decoder: DecoderSettings | None = DecoderSettings()
    """The attention decoder; `null` trains a CTC-only model"""
    multitask: MultitaskSettings | None = None
    """The settings of [a multitask model](multitask.md#the-model), which also needs `tasks`"""
    whisper: WhisperSettings | None = None  # Whisper's decoder, which is then the only head

    @model_validator(mode="after")
    def _check_whisper(self) -> Self:
        info = self.upstream.fetched if self.upstream and self.finetunes_upstream else None
        if self.whisper and not (info and info.architecture.model_type == "whisper"):
            raise ValueError("`whisper` is read from a model's own files. Name the model as model.from.")
        return self

    @model_validator(mode="after")
    def _check_multitask(self) -> Self:
        multitask, encoder = self.multitask, self.encoder
        if not multitask:
            return self
        prompt_blocks = [name for name, spec in ENCODER_BLOCKS.items() if spec.accepts_prompts]
        if self.decoder or self.upstream or encoder.block not in prompt_blocks:
            raise ValueError(
                f"A multitask model has {' or '.join(prompt_blocks)} blocks, and a null decoder and upstream."
            )
        if max(multitask.prompted_blocks) > encoder.blocks:
            raise ValueError(f"multitask.prompted_blocks exceeds encoder.blocks, {encoder.blocks}.")
        if not set(multitask.transcript_blocks) <= {*encoder.intermediate_ctc, encoder.blocks}:
            raise ValueError("multitask.transcript_blocks must be among encoder.intermediate_ctc.")
        if multitask.prompt.width % multitask.prompt.heads:
            raise ValueError(f"multitask.prompt.heads must divide its width, {multitask.prompt.width}.")
        return self

    @model_validator(mode="after")
    def _check_normalize_over(self) -> Self:
        if self.normalize_over == "speech" and not self.can_normalize_over_speech:
            raise ValueError(
                "normalize_over: speech needs normalize: utterance, and a null upstream. Set those, or set "
                "normalize_over to all."
            )
        return self

    @model_validator(mode="after")
    def _check_head_counts(self) -> Self:
        head_counts = {}
        if not self.finetunes_upstream and ENCODER_BLOCKS[self.encoder.block].has_attention:
            head_counts["encoder"] = self.encoder.heads
        if self.decoder:
            head_counts["decoder"] = self.decoder.heads
        d_model = self.encoder.width
        for name, head_count in head_counts.items():
            if d_model % head_count:
                raise ValueError(f"{name}.heads is {head_count}; it must divide encoder.width, {d_model}.")
        return self

    @model_validator(mode="after")
    def _check_feature_size(self) -> Self:
        """The subsampling convolutions also reduce the feature dimension."""
        if self.upstream:
            key, feature_size = "upstream.features", self.upstream.features
        else:
            key, feature_size = "frontend.n_mels", self.frontend.n_mels
        min_feature_size = MIN_SUBSAMPLING_FRAMES[self.encoder.subsampling]
        if feature_size < min_feature_size:
            raise ValueError(f"{key} is {feature_size}; the subsampling needs {min_feature_size} or more.")
        return self

    @model_validator(mode="after")
    def _check_upstream(self) -> Self:
        if not (self.upstream or self.finetunes_upstream):
            return self
        if not (self.upstream and (self.upstream.name or self.upstream.fetched)):
            raise ValueError("Set upstream.name to a Hub id or a directory.")
        if self.frontend.sample_rate != UPSTREAM_SAMPLE_RATE:
            raise ValueError(
                f"frontend.sample_rate is {self.frontend.sample_rate}, but an upstream needs "
                f"{UPSTREAM_SAMPLE_RATE}. Set frontend.sample_rate to that."
            )
        if self.finetunes_upstream and (self.normalize != "none" or self.decoder):
            raise ValueError(
                "encoder.block: upstream fine-tunes the upstream with a CTC head only. "
                "Set normalize to none, and decoder to null."
            )
        if self.normalize == "global":
            raise ValueError(
                "normalize: global needs fixed features, but the weighted sum of an upstream's layers is "
                "learned. Set normalize to utterance or none."
            )
        return self

    @property
    def can_normalize_over_speech(self) -> bool:
        """The loud frames are found from log-mels, which an upstream does not compute."""
        return self.normalize == "utterance" and not self.upstream

    @property
    def accepts_composites(self) -> bool:
        """Whether `train.augment.gaps` and `non_speech` can add waveforms to this model's training set."""
        return not self.window_samples and self.frontend_type != "frozen_upstream"

    @property
    def finetunes_upstream(self) -> bool:
        """Whether the upstream is the model's trainable encoder, rather than a frozen feature extractor."""
        return self.encoder.block == UPSTREAM_BLOCK

    @property
    def adapter_language(self) -> str | None:
        """The code of the language adapter with which the model was imported, if any."""
        return self.upstream.fetched.adapter_language if self.upstream and self.upstream.fetched else None

    @property
    def frontend_type(self) -> str:
        """The key in `voxmake.models.nn.registry.FRONTENDS`."""
        if self.finetunes_upstream:
            return "upstream"
        return "frozen_upstream" if self.upstream else "log_mel"

    @property
    def encoder_type(self) -> str:
        """The key in `voxmake.models.nn.registry.ENCODERS`."""
        return "upstream" if self.finetunes_upstream else "blocks"

    @property
    def head_names(self) -> tuple[str, ...]:
        """The keys in `voxmake.models.nn.registry.HEADS`."""
        if self.whisper:
            return ("whisper",)
        return ("ctc", "decoder") if self.decoder else ("ctc",)

    @property
    def framing(self) -> Framing:
        subsampling = 1 if self.finetunes_upstream else self.encoder.subsampling
        if self.upstream:
            return Framing.from_upstream(self.upstream.fetched, subsampling)
        return Framing(hop=self.frontend.hop, reach=0, subsampling=subsampling)

    @property
    def window_samples(self) -> int:
        """The length of the model's fixed input window, or 0 for a model that takes any length."""
        if self.whisper:
            return WHISPER_WINDOW_S * self.frontend.sample_rate
        return round(self.multitask.window_s * self.frontend.sample_rate) if self.multitask else 0

    def require_ctc(self, feature: str) -> None:
        """Raise UserError if the model has no CTC head. `feature` is the subject of the message."""
        if "ctc" not in self.head_names:
            raise UserError(f"{feature} needs a CTC head, which Whisper does not have. Use a CTC model.")

    def estimate_parameter_count(self) -> int:
        """Return an estimate that is accurate enough to size a job, without importing torch."""
        encoder, decoder, d_model = self.encoder, self.decoder, self.encoder.width
        upstream_count = self.upstream.estimate_parameter_count() if self.upstream else 0
        if self.whisper and self.upstream and self.upstream.fetched:
            hidden_size = self.upstream.fetched.architecture.hidden_size
            return upstream_count + self.whisper.estimate_parameter_count(hidden_size)
        if self.finetunes_upstream:
            return upstream_count
        # Most weight matrices are (n, d_model) or its transpose. `row_count` is the sum of n over them.
        row_count = encoder.blocks * (4 * encoder.ffn_units + 3 * encoder.cgmlp_units // 2 + 7 * d_model)
        prompt_encoder_count = 0
        if self.multitask:
            prompt = self.multitask.prompt
            row_count += 4 * d_model * len(self.multitask.prompted_blocks)
            prompt_encoder_count = prompt.blocks * prompt.width * (4 * prompt.width + 2 * prompt.ffn_units)
        if decoder:
            row_count += decoder.blocks * (2 * decoder.ffn_units + 8 * d_model)
        # The last term is a rough allowance for the parameters outside the blocks.
        return upstream_count + prompt_encoder_count + d_model * (row_count + 30 * d_model)


class _PretrainedSection(Settings):
    UNKNOWN_KEY_HINT = "The model that model.from names defines its own architecture."


class PretrainedFrontendSettings(_PretrainedSection):
    sample_rate: PositiveInt = 16000


class DropoutOverrides(_PretrainedSection):
    """Dropout rates for fine-tuning. None keeps the pretrained model's rate."""

    dropout: DropoutRate | None = None
    attention_dropout: DropoutRate | None = None


class PretrainedSettings(_PretrainedSection):
    """A trained model to start from. It defines its architecture, so only these settings can be given."""

    # The hash covers the model's content, as an input, and not its location.
    HASH_EXCLUDED = frozenset({"source"})

    source: str = Field(min_length=1)  # `from` in a recipe
    language: str | None = None  # Whisper's default, or MMS's adapter. For None, it is the experiment's.
    frontend: PretrainedFrontendSettings = PretrainedFrontendSettings()
    encoder: DropoutOverrides = DropoutOverrides()
    decoder: DropoutOverrides = DropoutOverrides()

    def apply_to(self, model: ModelSettings) -> ModelSettings:
        """Return the pretrained model's settings, `model`, for fine-tuning with the dropout overrides."""
        encoder = model.encoder.model_copy(update=self.encoder.model_dump(exclude_none=True))
        decoder = None
        if model.decoder:
            decoder = model.decoder.model_copy(update=self.decoder.model_dump(exclude_none=True))
        whisper = model.whisper.for_finetuning() if model.whisper else None
        return model.model_copy(update={"encoder": encoder, "decoder": decoder, "whisper": whisper})
