"""Converts state dicts between voxmake's tensor names and shapes and ESPnet's."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.utils.errors import UserError

# The arguments `pattern` and `repl` of `re.sub`.
Rename = tuple[str, str | Callable[[re.Match[str]], str]]

# Applied in order to a voxmake name. Braces list the ESPnet tensors that voxmake concatenates.
RENAMES: tuple[Rename, ...] = (
    (r"subsampling\.convs\.(\d)", lambda match: f"embed.conv.{2 * int(match[1])}"),
    (r"subsampling\.project", "embed.out"),
    (r"^(encoder|decoder)\.norm", r"\1.after_norm"),
    (r"^(encoder|decoder)\.blocks", r"\1.\1s"),
    (r"(\d)\.norm\.", r"\1.norm_final."),
    (r"first_ffn\.norm", "norm_ff_macaron"),
    (r"second_ffn\.norm", "norm_ff"),
    (r"\.ffn\.norm", ".norm3"),
    (r"first_ffn", "feed_forward_macaron"),
    (r"second_ffn|ffn", "feed_forward"),
    (r"(feed_forward\w*)\.expand", r"\1.w_1"),
    (r"(feed_forward\w*)\.contract", r"\1.w_2"),
    (r"attention\.norm", "norm_mha"),
    (r"attention\.qkv", "attention.linear_{q,k,v}"),
    (r"attention\.position\.", "attention.linear_pos."),
    (r"attention\.out", "attention.linear_out"),
    (r"content_bias", "pos_bias_u"),
    (r"position_bias", "pos_bias_v"),
    (r"cgmlp\.norm", "norm_mlp"),
    (r"cgmlp\.expand", "cgmlp.channel_proj1.0"),
    (r"cgmlp\.contract", "cgmlp.channel_proj2"),
    (r"gate_", "csgu."),
    (r"merge_conv", "depthwise_conv_fusion"),
    (r"merge\.", "merge_proj."),
    (r"convolution\.norm", "norm_conv"),
    (r"convolution\.expand", "conv_module.pointwise_conv1"),
    (r"convolution\.conv", "conv_module.depthwise_conv"),
    (r"convolution\.batch_norm", "conv_module.norm"),
    (r"convolution\.contract", "conv_module.pointwise_conv2"),
    (r"^ctc", "ctc.ctc_lo"),
    (r"decoder\.embedding", "decoder.embed.0"),
    (r"decoder\.output", "decoder.output_layer"),
    (r"self_norm", "norm1"),
    (r"source_norm", "norm2"),
    (r"self_qkv", "self_attn.linear_{q,k,v}"),
    (r"self_out", "self_attn.linear_out"),
    (r"source_query", "src_attn.linear_q"),
    (r"source_kv", "src_attn.linear_{k,v}"),
    (r"source_out", "src_attn.linear_out"),
)
# Applied after `RENAMES` for a language model.
LM_RENAMES = (
    (r"decoder\.embed\.0", "lm.embed"),
    (r"decoder\.widen", "lm.encoder.embed.0"),
    (r"decoder\.input_norm", "lm.encoder.embed.1"),
    (r"decoder\.decoders", "lm.encoder.encoders"),
    (r"decoder\.after_norm", "lm.encoder.after_norm"),
    (r"decoder\.output_layer", "lm.decoder"),
    (r"norm3", "norm2"),
)
# Applied last for a speech recognition model.
MULTITASK_RENAMES = (
    (r"^conditioning", "encoder.conditioning_layer"),
    (r"cross\.norm", "norm_cross_attn"),
    (r"cross\.query", "cross_attn.linear_q"),
    (r"cross\.kv", "cross_attn.linear_{k,v}"),
    (r"cross\.out", "cross_attn.linear_out"),
    (r"^cues\.embedding", "embed"),
    (r"^cues\.widen_prefix", "embed_proj"),
    (r"^cues\.widen_prompt", "prompt_proj"),
    (r"^cues\.norm", "prompt_encoder.after_norm"),
    (r"^cues\.blocks(\.\d+\.)norm3", r"cues.blocks\1norm2"),
    (r"^cues\.blocks", "prompt_encoder.encoders"),
)
ATTENTION_NAMES = {"e_branchformer": "attn", "conformer": "self_attn"}
MEL_FILTERS_KEY = "frontend.logmel.melmat"
BATCH_COUNT_KEY = "num_batches_tracked"


def get_espnet_names(model: AsrModel | LanguageModel) -> dict[str, list[str]]:
    """Map each key of the state dict to the ESPnet keys whose tensors it concatenates."""
    voxmake_names = list(model.state_dict())
    if isinstance(model, AsrModel):
        attention_name = ATTENTION_NAMES[model.settings.encoder.block]
        renames = (*RENAMES, ("attention", attention_name), *MULTITASK_RENAMES)
        if model.settings.normalize == "none":
            voxmake_names = [name for name in voxmake_names if not name.startswith("normalize")]
    else:
        renames = (*RENAMES, *LM_RENAMES)
    espnet_names = {}
    for voxmake_name in voxmake_names:
        name = voxmake_name
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        prefix, _, rest = name.partition("{")
        alternatives, _, suffix = rest.partition("}")
        espnet_names[voxmake_name] = [prefix + infix + suffix for infix in alternatives.split(",")]
    return espnet_names


def load_espnet_state_dict(
    model: AsrModel | LanguageModel, espnet_state: Mapping[str, Tensor], location: Path | str
) -> None:
    """Load `espnet_state` into `model`. A missing, extra or misshapen tensor raises a UserError."""
    remaining = {
        name.replace("encoder.embed.out.0.", "encoder.embed.out."): tensor
        for name, tensor in espnet_state.items()
    }
    if isinstance(model, AsrModel) and MEL_FILTERS_KEY in remaining:
        filters, expected_filters = remaining.pop(MEL_FILTERS_KEY).float(), _get_mel_filters(model)
        if not (filters.shape == expected_filters.shape and filters.allclose(expected_filters, atol=1e-4)):
            raise UserError(
                f"{location}: {MEL_FILTERS_KEY} is not the mel filter bank that the config describes."
            )
    state = model.state_dict()
    for voxmake_name, espnet_names in get_espnet_names(model).items():
        for name in espnet_names:
            if name not in remaining:
                raise UserError(f"{location} lacks {name}. Check that it belongs to the config.")
        tensor = torch.cat([torch.atleast_1d(remaining.pop(name)) for name in espnet_names])
        target = state[voxmake_name]
        if tensor.squeeze().shape != target.squeeze().shape:
            raise UserError(
                f"{location}: {espnet_names[0]} has the shape {list(tensor.shape)}, "
                "which does not fit the config."
            )
        target.copy_(tensor.view_as(target))
    # Old ESPnet releases saved an untrained decoder with a CTC-only model.
    ignored_substrings = (BATCH_COUNT_KEY,) if model.decoder else (BATCH_COUNT_KEY, "decoder.")
    unexpected = [name for name in remaining if not any(text in name for text in ignored_substrings)]
    if unexpected:
        raise UserError(
            f"{location} holds {unexpected[0]} and {len(unexpected) - 1} more tensors "
            "that voxmake does not implement."
        )


def to_espnet_state_dict(model: AsrModel | LanguageModel) -> dict[str, Tensor]:
    """Return contiguous copies of the model's tensors, with ESPnet's names and shapes."""
    state, espnet_state = model.state_dict(), {}
    if isinstance(model, AsrModel):
        state |= _pad_subsampling_channels(model)
        espnet_state[MEL_FILTERS_KEY] = _get_mel_filters(model)
    for voxmake_name, espnet_names in get_espnet_names(model).items():
        tensor = state[voxmake_name]
        if re.search(r"pointwise_conv\d\.weight", espnet_names[0]):
            tensor = tensor[..., None]  # ESPnet has a convolution of kernel size 1 for this linear layer.
        espnet_state.update(zip(espnet_names, tensor.chunk(len(espnet_names)), strict=True))
        if voxmake_name.endswith("running_var"):
            espnet_state[espnet_names[0].replace("running_var", BATCH_COUNT_KEY)] = torch.tensor(0)
    return {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in espnet_state.items()
    }


def _get_mel_filters(model: AsrModel) -> Tensor:
    return model.frontend.get_buffer("filters")[::2]  # `LogMel` stores each row twice.


def _pad_subsampling_channels(model: AsrModel) -> dict[str, Tensor]:
    """ESPnet's subsampling has `d_model` channels. Padding to that with zeros does not change the output."""
    d_model = model.settings.encoder.width
    channel_counts = model.settings.encoder.subsampling_channels or (d_model,)
    if max(channel_counts) > d_model:
        raise UserError(
            f"ESPnet does not support more subsampling_channels than encoder.width, {d_model}. "
            "Export as ONNX."
        )
    subsampling = model.encoder.get_submodule("subsampling")
    padded_state = {}
    for name, tensor in subsampling.state_dict(prefix="encoder.subsampling.").items():
        shape = [d_model, *tensor.shape[1:]]
        if name.endswith("project.weight"):
            shape[1] = shape[1] // channel_counts[-1] * d_model
        elif tensor.dim() == 4 and ".0." not in name:  # The first convolution keeps its one input channel.
            shape[1] = d_model
        padded_state[name] = tensor.new_zeros(shape)
        padded_state[name][tuple(map(slice, tensor.shape))] = tensor
    return padded_state
