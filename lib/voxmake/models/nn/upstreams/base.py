"""What the families of upstreams have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from voxmake.config.model import Framing
from voxmake.config.upstream import UpstreamInfo
from voxmake.models.nn.interfaces import EncodedPrompts, Encoder, Frontend, IntermediateTransform
from voxmake.models.nn.layers import make_padding_mask, optimize_for_cpu

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A `Wav2Vec2Model`, a `WhisperEncoder` or the like. No common base class declares their submodules.
TransformersModel = Any


class UpstreamFrontend(Frontend):
    """Maps waveforms to the input of the layers of `model`. As is usual, its convolutions are frozen."""

    is_pretrained = True

    def __init__(self, model: TransformersModel, info: UpstreamInfo) -> None:
        super().__init__()
        self.framing = Framing.from_upstream(info)
        self.output_size = info.architecture.hidden_size

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_exporting():  # One exported graph must serve every size.
            inputs = F.pad(inputs, (0, max(0, self.framing.reach - inputs.size(1))))
        return self.compute_features(inputs, lengths), self.framing.count_feature_frames(lengths).clamp(min=0)

    @abstractmethod
    def compute_features(self, audio: Tensor, lengths: Tensor) -> Tensor:
        """Map waveforms (B, N), where N gives at least one frame, to (B, T, output_size)."""


class UpstreamEncoder(Encoder):
    """The layers of a transformers model. The settings allow it neither prompts nor intermediate CTC.

    Args:
        stack: The modules after the front end, with the layers in `layers`.
        hidden_size: The size of a frame.
    """

    is_pretrained = True

    def __init__(self, stack: TransformersModel, hidden_size: int) -> None:
        super().__init__()
        self.stack = stack
        self.output_size = hidden_size
        optimize_for_cpu(self)

    def get_layers(self) -> list[nn.Module]:
        return list(self.stack.layers)

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        prompts: EncodedPrompts | None = None,
        transform_intermediate: IntermediateTransform | None = None,
    ) -> tuple[Tensor, Tensor]:
        # An empty row keeps one frame, as attention over none is NaN.
        is_valid = ~make_padding_mask(lengths.clamp(min=1), features.size(1))
        is_checkpointed = self.uses_activation_checkpointing and self.training
        with checkpoint_layers(self.get_layers() if is_checkpointed else []):
            return self.apply_stack(features, is_valid), lengths

    @abstractmethod
    def apply_stack(self, features: Tensor, is_valid: Tensor) -> Tensor:
        """Map (B, T, hidden_size) to the same shape. `is_valid` (B, T) is false at padded frames."""

    def compute_hidden_states(self, features: Tensor, lengths: Tensor, state_count: int) -> Tensor:
        """Return (B, T, state_count, hidden_size): the top layers' inputs, and then the encoder's output."""
        layers, layer_inputs = self.get_layers(), list[Tensor]()
        hooks = [
            layer.register_forward_pre_hook(lambda _, arguments: layer_inputs.append(arguments[0]))
            for layer in layers[len(layers) + 1 - state_count :]
        ]
        try:
            output, _ = self(features, lengths)
        finally:
            for hook in hooks:
                hook.remove()
        return torch.stack([*layer_inputs, output], dim=2)


class UpstreamFamily(NamedTuple):
    """How voxmake builds and wraps the transformers models of one class of architecture."""

    # Maps `model_type` to the class that has the front end and the layers, and no head or decoder.
    import_model_class: Callable[[str], "type[PreTrainedModel]"]
    create_frontend: Callable[[TransformersModel, UpstreamInfo], UpstreamFrontend]
    create_encoder: Callable[[TransformersModel], UpstreamEncoder]
    # The config's keys that take `encoder.dropout`.
    dropout_keys: tuple[str, ...]
    # The config's keys that are set to 0. transformers' masking and layer drop use random generators that a
    # resumed run could not reproduce.
    disabled_keys: tuple[str, ...]
    # A regular expression for the prefix of that class's weights in the checkpoint of a larger model, if
    # transformers does not remove it.
    checkpoint_prefix: str | None = None


def import_auto_model_class(model_type: str) -> "type[PreTrainedModel]":
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    return cast("type[PreTrainedModel]", MODEL_MAPPING[CONFIG_MAPPING[model_type]])


def standardize_frames(features: Tensor, lengths: Tensor, variance_floor: float, std_floor: float) -> Tensor:
    """Standardize each bin of `features` (B, T, bins) over time, with the unbiased variance. Padding is 0."""
    padding_mask = make_padding_mask(lengths, features.size(1))[..., None]
    counts = lengths[:, None, None]
    # Without the first frame's offset, a constant bin would be left with its mean's amplified rounding error.
    features = (features - features[:, :1]).masked_fill(padding_mask, 0.0)
    centered = (features - features.sum(1, keepdim=True) / counts.clamp(min=1)).masked_fill(padding_mask, 0.0)
    variance = centered.square().sum(1, keepdim=True) / (counts - 1).clamp(min=1)
    return centered / ((variance + variance_floor).sqrt() + std_floor)


@contextmanager
def checkpoint_layers(layers: list[nn.Module]) -> Iterator[None]:
    """Apply activation checkpointing to `layers`, which third-party code may call, within the context."""
    for layer in layers:
        layer.forward = partial(_call_checkpointed, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _call_checkpointed(function: Any, *args: object, **kwargs: object) -> object:
    return checkpoint(partial(function, **kwargs), *args, use_reentrant=False)
