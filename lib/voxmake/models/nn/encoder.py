"""The encoder that is built from registered blocks: convolutional subsampling, then a stack of blocks."""

import pkgutil
from collections.abc import Container

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from voxmake.config.encoder_blocks import ENCODER_BLOCKS
from voxmake.config.model import (
    PREFIX_FRAMES,
    EncoderSettings,
    get_subsampled_length,
)
from voxmake.models.nn.attention import EncoderMasks, compute_legacy_indices
from voxmake.models.nn.interfaces import EncodedPrompts, Encoder, IntermediateTransform
from voxmake.models.nn.layers import (
    Dropout,
    apply_layer_drop,
    create_layer_norm,
    encode_positions,
    make_padding_mask,
)
from voxmake.models.nn.subsampling import PatchSubsampling, Subsampling

# ESPnet's legacy relative positions count down from this value.
MAX_LEGACY_POSITION = 4999


class BlockEncoder(Encoder):
    """Subsampling, then `settings.blocks` blocks of the class that `settings.block` names.

    Args:
        input_size: The number of features in a frame.
        settings: The encoder's architecture.
        prompted_blocks: The numbers, counted from 1, of the blocks that attend to a multitask prompt.
    """

    def __init__(
        self, input_size: int, settings: EncoderSettings, prompted_blocks: Container[int] = ()
    ) -> None:
        super().__init__()
        self.settings = settings
        self.output_size = settings.width
        spec = ENCODER_BLOCKS[settings.block]
        self.subsampling = (PatchSubsampling if spec.uses_patches else Subsampling)(input_size, settings)
        block_class = pkgutil.resolve_name(spec.class_path)
        self.blocks = nn.ModuleList(
            block_class(settings, has_prompt_attention=True)
            if block_number in prompted_blocks
            else block_class(settings)
            for block_number in range(1, settings.blocks + 1)
        )
        self.norm = create_layer_norm(settings.width)
        self.dropout = Dropout(settings.dropout)

    def get_layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def get_hidden_modules(self) -> list[nn.Module]:
        is_patched = isinstance(self.subsampling, PatchSubsampling)
        return [self.subsampling, *self.blocks] if is_patched else self.get_layers()

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        prompts: EncodedPrompts | None = None,
        transform_intermediate: IntermediateTransform | None = None,
    ) -> tuple[Tensor, Tensor]:
        settings = self.settings
        if prompts and not self.training:
            assert isinstance(self.subsampling, Subsampling)
            x = self.subsampling.subsample_windows(features)
        else:
            x = self._call_layer(self.subsampling, features)
        lengths = get_subsampled_length(lengths, settings.subsampling).clamp(min=0)
        if prompts:
            assert isinstance(self.subsampling, Subsampling)
            lengths = torch.full_like(lengths, PREFIX_FRAMES + x.size(1))
            x = torch.cat((prompts.prefix * self.subsampling.scale, x), dim=1)
        if settings.positions == "absolute":
            x = x + encode_positions(torch.arange(x.size(1), device=x.device), settings.width)
        # The residual stream keeps the weights' precision under autocast.
        x = self.dropout(x).to(self.norm.weight.dtype)

        masks = self._create_masks(lengths, x.size(1))
        if prompts:
            masks = masks._replace(is_unpadded=True, prompt=prompts.prompt, prompt_mask=prompts.prompt_mask)
        layer_drop = settings.layer_drop if self.training else 0.0
        for block_number, block in enumerate(self.blocks, start=1):
            x = apply_layer_drop(x, self._call_layer(block, x, masks), layer_drop)
            if transform_intermediate and block_number in settings.intermediate_ctc:
                x = transform_intermediate(block_number, x)
        return self.norm(x), lengths

    def _create_masks(self, lengths: Tensor, padded_length: int) -> EncoderMasks:
        if self.settings.positions == "legacy":
            first_position = torch.sym_max(MAX_LEGACY_POSITION, padded_length - 1)
            positions = -torch.arange(padded_length, device=lengths.device) + first_position
            legacy_indices = compute_legacy_indices(lengths, padded_length)
        else:
            positions = torch.arange(padded_length - 1, -padded_length, -1, device=lengths.device)
            legacy_indices = None
        nonzero_lengths = lengths.clamp(min=1)
        return EncoderMasks(
            padding_mask=make_padding_mask(lengths, padded_length),
            key_padding_mask=make_padding_mask(nonzero_lengths, padded_length),
            position_encodings=self.dropout(encode_positions(positions, self.settings.width)),
            legacy_indices=legacy_indices,
            lengths=nonzero_lengths,
        )

    def _call_layer(self, layer: nn.Module, *inputs: object) -> Tensor:
        if self.uses_activation_checkpointing and self.training:
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)
