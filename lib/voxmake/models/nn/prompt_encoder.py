"""Encodes what conditions a multitask model besides the audio: the language, the task and a text prompt."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from voxmake.config.model import PromptSettings
from voxmake.models.nn.decoder import DecoderBlock, KVCache
from voxmake.models.nn.interfaces import Component, EncodedPrompts, TokenParameter
from voxmake.models.nn.layers import Linear, create_layer_norm, encode_positions, make_padding_mask


class TaskPromptBatch(NamedTuple):
    prefix: Tensor  # (B, 2): the language token and the task token
    prompts: Tensor  # (B, P): the tokens of the text prompt
    prompt_lengths: Tensor  # (B,), each at least 1


class PromptEncoder(Component):
    """One table embeds the prefix and the prompt. The prompt then passes through a small Transformer."""

    def __init__(self, vocab_size: int, settings: PromptSettings, output_size: int) -> None:
        super().__init__()
        d_model = settings.width
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.blocks = nn.ModuleList(
            DecoderBlock(d_model, settings, has_cross_attention=False) for _ in range(settings.blocks)
        )
        self.norm = create_layer_norm(d_model)
        self.widen_prefix = _create_projection(d_model, output_size)
        self.widen_prompt = _create_projection(d_model, output_size)

    def get_layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def get_token_parameters(self) -> list[TokenParameter]:
        return [TokenParameter(self.embedding.weight, is_embedding=True)]

    def forward(self, batch: TaskPromptBatch) -> EncodedPrompts:
        padded_length, d_model = batch.prompts.size(1), self.embedding.embedding_dim
        position_encodings = encode_positions(
            torch.arange(padded_length, device=batch.prompts.device), d_model
        )
        x = self.embedding(batch.prompts) * d_model**0.5 + position_encodings
        prompt_mask = ~make_padding_mask(batch.prompt_lengths, padded_length)[:, None, None]
        for block in self.blocks:
            x = block(x, KVCache(source=None), prompt_mask, None, stepwise=False)
        return EncodedPrompts(
            prefix=self.widen_prefix(self.embedding(batch.prefix)),
            prompt=self.widen_prompt(self.norm(x)),
            prompt_mask=prompt_mask,
        )


def _create_projection(input_size: int, output_size: int) -> nn.Module:
    return nn.Identity() if input_size == output_size else Linear(input_size, output_size)
