"""The registry of encoder blocks, by their value of `model.encoder.block`.

To add a block, write its class in a module of its own, and add one line to `ENCODER_BLOCKS`. The docstring of
`voxmake.models.nn.blocks` gives the interface. Classes are named by import path, so that validating a recipe
does not import torch.
"""

from typing import NamedTuple


class EncoderBlockSpec(NamedTuple):
    class_path: str  # "module:Class"
    has_attention: bool = False  # if true, `encoder.heads` must divide `encoder.width`
    accepts_prompts: bool = False  # if true, the constructor takes `has_prompt_attention`
    uses_patches: bool = False  # if true, `PatchSubsampling` precedes the blocks
    unused_settings: tuple[str, ...] = ()  # the fields of `EncoderSettings` that a recipe must not set for it


_SEPARABLE_CONV = EncoderBlockSpec(
    "voxmake.models.nn.blocks:SeparableConvBlock",
    uses_patches=True,
    unused_settings=("heads", "attention_dropout", "cgmlp_units", "cgmlp_kernel", "merge_kernel"),
)
ENCODER_BLOCKS = {
    "e_branchformer": EncoderBlockSpec(
        "voxmake.models.nn.blocks:EBranchformerBlock",
        has_attention=True,
        accepts_prompts=True,
        unused_settings=("conv_kernel",),
    ),
    "conformer": EncoderBlockSpec(
        "voxmake.models.nn.blocks:ConformerBlock",
        has_attention=True,
        unused_settings=("cgmlp_units", "cgmlp_kernel", "merge_kernel"),
    ),
    "gated_conv": EncoderBlockSpec(
        "voxmake.models.nn.blocks:GatedConvBlock",
        unused_settings=("heads", "attention_dropout", "merge_kernel", "conv_kernel"),
    ),
    "separable_conv": _SEPARABLE_CONV,
    "context_conv": _SEPARABLE_CONV._replace(class_path="voxmake.models.nn.blocks:ContextConvBlock"),
}
