"""The constructors of front ends, encoders and heads, by the names that `ModelSettings` resolves to.

Encoder blocks are registered in `voxmake.config.encoder_blocks`, as recipes name them.
"""

from collections.abc import Callable
from typing import NamedTuple

from voxmake.config.model import ModelSettings
from voxmake.config.upstream import UpstreamInfo
from voxmake.models.nn.ctc import CtcHead
from voxmake.models.nn.decoder import Decoder
from voxmake.models.nn.encoder import BlockEncoder
from voxmake.models.nn.frontend import LogMel
from voxmake.models.nn.interfaces import Encoder, Frontend, Head
from voxmake.models.nn.layers import FrameProjection
from voxmake.models.nn.upstreams.upstream import (
    Upstream,
    WeightedLayerSum,
    create_empty_encoder,
    create_empty_frontend,
)
from voxmake.models.nn.whisper_decoder import WhisperDecoder


class FrontendModules(NamedTuple):
    """The modules before the encoder. They are separate attributes of the model, as checkpoint keys are."""

    frontend: Frontend
    upstream: Upstream | None = None  # frozen, and applied before `frontend`
    preencoder: FrameProjection | None = None  # applied after normalization and augmentation

    @property
    def output_size(self) -> int:
        return self.preencoder.output_size if self.preencoder else self.frontend.output_size


def _create_log_mel_frontend(settings: ModelSettings) -> FrontendModules:
    return FrontendModules(LogMel(settings.frontend))


def _create_frozen_upstream_frontend(settings: ModelSettings) -> FrontendModules:
    assert settings.upstream
    info = _get_upstream_info(settings)
    upstream = Upstream.create_empty(info, settings.upstream.summed_layers).requires_grad_(False).eval()
    layer_sum = WeightedLayerSum(upstream.frame_shape, upstream.framing)
    preencoder = FrameProjection(layer_sum.output_size, settings.upstream.features, info.upsampling)
    return FrontendModules(layer_sum, upstream, preencoder)


def _create_upstream_frontend(settings: ModelSettings) -> FrontendModules:
    return FrontendModules(create_empty_frontend(_get_upstream_info(settings)))


def _create_block_encoder(settings: ModelSettings, input_size: int) -> Encoder:
    prompted_blocks = settings.multitask.prompted_blocks if settings.multitask else ()
    return BlockEncoder(input_size, settings.encoder, prompted_blocks)


def _create_upstream_encoder(settings: ModelSettings, input_size: int) -> Encoder:
    encoder = settings.encoder
    return create_empty_encoder(_get_upstream_info(settings), encoder.dropout, encoder.attention_dropout)


def create_postencoder(settings: ModelSettings, input_size: int) -> FrameProjection | None:
    """Return the projection that raises a fine-tuned upstream's frame rate, if it needs one."""
    upsampling = settings.framing.upsampling
    if not settings.finetunes_upstream or upsampling == 1:
        return None
    return FrameProjection(input_size, input_size // upsampling, upsampling)


def _create_ctc_head(settings: ModelSettings, input_size: int, vocab_size: int) -> Head:
    return CtcHead(input_size, vocab_size)


def _create_attention_decoder(settings: ModelSettings, input_size: int, vocab_size: int) -> Head:
    assert settings.decoder
    return Decoder(vocab_size, input_size, settings.decoder)


def _create_whisper_decoder(settings: ModelSettings, input_size: int, vocab_size: int) -> Head:
    assert settings.whisper
    encoder = settings.encoder  # Whisper has one dropout rate of each type for all of its layers.
    return WhisperDecoder(
        settings.whisper, input_size, vocab_size, encoder.dropout, encoder.attention_dropout
    )


def _get_upstream_info(settings: ModelSettings) -> UpstreamInfo:
    if not (settings.upstream and settings.upstream.fetched):
        raise ValueError("model.upstream.fetched is not set. Read it from the upstream's files first.")
    return settings.upstream.fetched


# By `ModelSettings.frontend_type`.
FRONTENDS: dict[str, Callable[[ModelSettings], FrontendModules]] = {
    "log_mel": _create_log_mel_frontend,
    "frozen_upstream": _create_frozen_upstream_frontend,
    "upstream": _create_upstream_frontend,
}
# By `ModelSettings.encoder_type`.
ENCODERS: dict[str, Callable[[ModelSettings, int], Encoder]] = {
    "blocks": _create_block_encoder,
    "upstream": _create_upstream_encoder,
}
# By `ModelSettings.head_names`. A head's name is also its attribute on the model, and so a checkpoint key.
HEADS: dict[str, Callable[[ModelSettings, int, int], Head]] = {
    "ctc": _create_ctc_head,
    "decoder": _create_attention_decoder,
    "whisper": _create_whisper_decoder,
}
