"""The architectures of upstreams: for each family, the keys of a transformers config that voxmake passes on.

No other key is passed, because some could make transformers download and run code.
"""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from voxmake.config.base import Settings

UPSTREAM_SAMPLE_RATE = 16000
# The hop length of every family's log-mels, and that of the frames on which a new head is trained.
MEL_HOP_LENGTH = 160
UPSTREAM_HOP_LENGTH = 320


class UpstreamArchitecture(Settings):
    """What every family has. A field's alias, if it has one, is its name in transformers."""

    # The samples between two frames, and the minimum sample count for one frame.
    HOP_LENGTH: ClassVar[int] = UPSTREAM_HOP_LENGTH
    MIN_SAMPLE_COUNT: ClassVar[int]
    # The options of the model and of its feature extractor for which voxmake implements a single value.
    REQUIRED_OPTIONS: ClassVar[dict[str, Any]]
    # The size of a layer's matrices besides its feed-forward ones, in multiples of `hidden_size` squared.
    SQUARE_MATRIX_COUNT: ClassVar[int] = 4
    FEED_FORWARD_COUNT: ClassVar[int] = 1

    model_type: str
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    intermediate_size: PositiveInt

    def estimate_parameter_count(self) -> int:
        """Count the weights of the layers' matrices, which are nearly all."""
        row_count = (
            self.SQUARE_MATRIX_COUNT * self.hidden_size + 2 * self.FEED_FORWARD_COUNT * self.intermediate_size
        )
        return self.num_hidden_layers * self.hidden_size * row_count


class Wav2Vec2Architecture(UpstreamArchitecture):
    """wav2vec 2.0 and the models that share its convolutions."""

    CONV_KERNELS: ClassVar = (10, 3, 3, 3, 3, 2, 2)
    CONV_STRIDES: ClassVar = (5, 2, 2, 2, 2, 2, 2)
    MIN_SAMPLE_COUNT = 400
    REQUIRED_OPTIONS: ClassVar = {
        "conv_kernel": list(CONV_KERNELS),
        "conv_stride": list(CONV_STRIDES),
        "add_adapter": False,
        "conv_pos_batch_norm": False,
    }

    model_type: Literal["wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat"]
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: PositiveFloat = 1e-5
    do_stable_layer_norm: bool = False
    conv_dim: tuple[PositiveInt, ...] = (512,) * 7
    conv_bias: bool = False
    feat_extract_norm: Literal["group", "layer"] = "group"
    feat_extract_activation: str = "gelu"
    feat_proj_layer_norm: bool = True
    num_conv_pos_embeddings: PositiveInt = 128
    num_conv_pos_embedding_groups: PositiveInt = 16
    num_buckets: PositiveInt = 320
    max_bucket_distance: PositiveInt = 800
    adapter_attn_dim: PositiveInt | None = None  # the size of MMS's language adapters

    def estimate_parameter_count(self) -> int:
        return super().estimate_parameter_count() + 16 * max(self.conv_dim) ** 2


class WhisperArchitecture(UpstreamArchitecture):
    """Whisper's encoder."""

    FFT_SIZE: ClassVar = 400
    MIN_SAMPLE_COUNT = MEL_HOP_LENGTH
    REQUIRED_OPTIONS: ClassVar = {"n_fft": FFT_SIZE, "hop_length": MEL_HOP_LENGTH}

    model_type: Literal["whisper"]
    hidden_size: PositiveInt = Field(default=384, alias="d_model")
    num_hidden_layers: PositiveInt = Field(default=4, alias="encoder_layers")
    num_attention_heads: PositiveInt = Field(default=6, alias="encoder_attention_heads")
    intermediate_size: PositiveInt = Field(default=1536, alias="encoder_ffn_dim")
    activation_function: str = "gelu"
    num_mel_bins: PositiveInt = 80
    max_source_positions: PositiveInt = 1500


class W2vBertArchitecture(UpstreamArchitecture):
    """w2v-BERT 2.0: a Conformer on pairs of Kaldi's filter bank frames."""

    WINDOW_LENGTH: ClassVar = 400
    MEL_COUNT: ClassVar = 80
    # voxmake repeats the last frame, so that there are never fewer than wav2vec 2.0 has.
    MIN_SAMPLE_COUNT = WINDOW_LENGTH + MEL_HOP_LENGTH - UPSTREAM_HOP_LENGTH
    REQUIRED_OPTIONS: ClassVar = {
        "add_adapter": False,
        "use_intermediate_ffn_before_adapter": False,
        "position_embeddings_type": "relative_key",
        "feature_projection_input_dim": 2 * MEL_COUNT,
        "num_mel_bins": MEL_COUNT,
        "stride": 2,
    }
    SQUARE_MATRIX_COUNT = 7
    FEED_FORWARD_COUNT = 2

    model_type: Literal["wav2vec2-bert"]
    hidden_size: PositiveInt = 1024
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    intermediate_size: PositiveInt = 4096
    hidden_act: str = "swish"
    layer_norm_eps: PositiveFloat = 1e-5
    conv_depthwise_kernel_size: PositiveInt = 31
    left_max_position_embeddings: PositiveInt = 64
    right_max_position_embeddings: PositiveInt = 8


class ParakeetArchitecture(UpstreamArchitecture):
    """Parakeet's encoder, a FastConformer."""

    FFT_SIZE: ClassVar = 512
    WINDOW_LENGTH: ClassVar = 400
    PREEMPHASIS: ClassVar = 0.97
    SUBSAMPLING: ClassVar = 8
    HOP_LENGTH = SUBSAMPLING * MEL_HOP_LENGTH
    MIN_SAMPLE_COUNT = MEL_HOP_LENGTH
    REQUIRED_OPTIONS: ClassVar = {
        "subsampling_factor": SUBSAMPLING,
        "subsampling_conv_kernel_size": 3,
        "subsampling_conv_stride": 2,
        "subsampler_hidden_act": "relu",
        "n_fft": FFT_SIZE,
        "win_length": WINDOW_LENGTH,
        "hop_length": MEL_HOP_LENGTH,
        "preemphasis": PREEMPHASIS,
    }
    SQUARE_MATRIX_COUNT = 8
    FEED_FORWARD_COUNT = 2

    model_type: Literal["parakeet_encoder"]
    hidden_size: PositiveInt = 1024
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 8
    intermediate_size: PositiveInt = 4096
    hidden_act: str = "silu"
    attention_bias: bool = True
    convolution_bias: bool = True
    conv_kernel_size: PositiveInt = 9
    subsampling_conv_channels: PositiveInt = 256
    num_mel_bins: PositiveInt = 80
    scale_input: bool = True


_ArchitectureUnion = Wav2Vec2Architecture | WhisperArchitecture | W2vBertArchitecture | ParakeetArchitecture
AnyArchitecture = Annotated[_ArchitectureUnion, Field(discriminator="model_type")]
# By the `model_type` of a transformers config.
ARCHITECTURE_CLASSES: dict[str, type[AnyArchitecture]] = {
    model_type: architecture_class
    for architecture_class in get_args(_ArchitectureUnion)
    for model_type in get_args(architecture_class.model_fields["model_type"].annotation)
}
