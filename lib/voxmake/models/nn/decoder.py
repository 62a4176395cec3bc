"""The Transformer decoder, for whole sequences in training and for one step at a time in beam search."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.model import DecoderSettings
from voxmake.models.nn.interfaces import Head, TokenParameter
from voxmake.models.nn.layers import (
    Dropout,
    FeedForward,
    FusedLinear,
    Linear,
    apply_layer_drop,
    compute_attention,
    create_layer_norm,
    encode_positions,
    make_padding_mask,
    split_heads,
)


@dataclass
class KVCache:
    """One block's keys and values, each (B, heads, entries, head size)."""

    source: tuple[Tensor, ...] | None  # for cross-attention, or None if the block has none
    past: Tensor | None = None  # for self-attention: keys and values stacked, with spare capacity
    length: int = 0  # the number of entries of `past` that attention reads
    write_index: Tensor | slice | None = None  # those of these entries that the next step fills

    def resize(self, length: int) -> None:
        """Set `length`, and at least double the capacity if it is too small."""
        self.length = length
        if self.past is None:
            return
        capacity = self.past.size(3)
        if length > capacity:
            # Zeros, because a masked entry that holds NaN would still reach the attention's output.
            self.past = F.pad(self.past, (0, 0, 0, max(length - capacity, capacity)))

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Write one step's `keys` and `values` at `write_index`, and return the first `length` entries."""
        if self.past is None:
            batch_size, head_count, _, head_size = keys.shape
            self.past = keys.new_zeros(2, batch_size, head_count, self.length, head_size)
        all_keys, all_values = self.past[:, :, :, : self.length]
        all_keys[:, :, self.write_index] = keys
        all_values[:, :, self.write_index] = values
        return all_keys, all_values

    def select_entries(self, entries: Tensor) -> None:
        """Move each utterance's `entries` (B, count) to the start of its cache, in place."""
        assert self.past is not None
        rows = torch.arange(len(entries), device=entries.device)[:, None]
        by_entry = self.past.permute(1, 3, 0, 2, 4)
        by_entry[:, : entries.size(1)] = by_entry[rows, entries]

    def select_utterances(self, utterances: Tensor) -> None:
        """Retain only the batch rows that `utterances` indexes."""
        if self.source:
            self.source = tuple(tensor[utterances] for tensor in self.source)
        if self.past is not None:
            self.past = self.past[:, utterances]


class DecoderBlock(nn.Module):
    """A pre-norm Transformer block: self-attention, optional cross-attention and a feed-forward layer."""

    def __init__(self, d_model: int, settings: DecoderSettings, has_cross_attention: bool) -> None:
        super().__init__()
        self.head_count = settings.heads
        self.self_norm = create_layer_norm(d_model)
        self.self_qkv = FusedLinear(d_model, 3)
        self.self_out = Linear(d_model, d_model)
        if has_cross_attention:
            self.source_norm = create_layer_norm(d_model)
            self.source_query = Linear(d_model, d_model)
            self.source_kv = FusedLinear(d_model, 2)
            self.source_out = Linear(d_model, d_model)
        self.ffn = FeedForward(d_model, settings.ffn_units, nn.ReLU(), settings.dropout)
        self.attention_dropout = settings.attention_dropout
        self.dropout = Dropout(settings.dropout)

    def create_cache(self, encoded: Tensor) -> KVCache:
        """Project the encoder's output (B, T, d_model) to the keys and values of cross-attention."""
        return KVCache(split_heads(self.source_kv(encoded), 2, self.head_count))

    def forward(
        self,
        x: Tensor,
        cache: KVCache,
        self_attention_mask: Tensor,
        memory_mask: Tensor | None,
        stepwise: bool,
    ) -> Tensor:
        """Map (B, L, d_model) to the same shape. `Decoder.compute_logits` describes the arguments."""
        dropout = self.attention_dropout if self.training else 0.0
        queries, keys, values = split_heads(self.self_qkv(self.self_norm(x)), 3, self.head_count)
        if stepwise:
            keys, values = cache.update(keys, values)
        x = x + self.dropout(
            self.self_out(compute_attention(queries, keys, values, self_attention_mask, dropout))
        )
        if cache.source:
            (queries,) = split_heads(self.source_query(self.source_norm(x)), 1, self.head_count)
            keys, values = cache.source
            x = x + self.dropout(
                self.source_out(compute_attention(queries, keys, values, memory_mask, dropout))
            )
        return x + self.ffn(x)


class Decoder(Head):
    """An autoregressive Transformer that attends to the encoder's output."""

    has_cross_attention = True

    def __init__(self, vocab_size: int, d_model: int, settings: DecoderSettings) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.blocks = nn.ModuleList(
            DecoderBlock(d_model, settings, self.has_cross_attention) for _ in range(settings.blocks)
        )
        self.norm = create_layer_norm(d_model)
        self.layer_drop = settings.layer_drop
        self.output = Linear(d_model, vocab_size)
        self.dropout = Dropout(settings.dropout)

    def get_layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def get_token_parameters(self) -> list[TokenParameter]:
        return [
            TokenParameter(self.embedding.weight, is_embedding=True),
            TokenParameter(self.output.weight),
            TokenParameter(self.output.bias),
        ]

    def forward(self, tokens: Tensor, encoded: Tensor, encoder_lengths: Tensor) -> Tensor:
        """Map `tokens` (B, L) to the logits (B, L, V) of each one's successor, with teacher forcing."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        causal_mask = positions[:, None] >= positions
        caches, memory_mask = self.create_caches(encoded, encoder_lengths)
        return self.compute_logits(tokens, positions, caches, causal_mask, memory_mask, stepwise=False)

    def embed_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        d_model = self.embedding.embedding_dim
        return self.embedding(tokens) * d_model**0.5 + encode_positions(positions, d_model)

    def create_caches(self, encoded: Tensor, encoder_lengths: Tensor) -> tuple[list[KVCache], Tensor]:
        """Return each block's cache for `encoded` (B, T, d_model), and the memory mask (B, 1, 1, T)."""
        caches = [block.create_cache(encoded) for block in self.blocks]  # type: ignore[operator]
        return caches, ~make_padding_mask(encoder_lengths.clamp(min=1), encoded.size(1))[:, None, None]

    def compute_logits(
        self,
        tokens: Tensor,
        positions: Tensor,
        caches: list[KVCache],
        self_attention_mask: Tensor,
        memory_mask: Tensor,
        stepwise: bool,
    ) -> Tensor:
        """Map `tokens` (B, L) to the logits (B, L, V) of each one's successor.

        Args:
            positions: The positions (L,) of the tokens, or one position (1,) that they share.
            caches: From `create_caches`, as is `memory_mask`.
            self_attention_mask: A boolean or additive mask of the keys that each token attends to.
            stepwise: Whether to add the tokens to `caches`, and attend to the cached entries.
        """
        x = self.dropout(self.embed_tokens(tokens, positions))
        layer_drop = self.layer_drop if self.training else 0.0
        for block, cache in zip(self.blocks, caches, strict=True):
            x = apply_layer_drop(x, block(x, cache, self_attention_mask, memory_mask, stepwise), layer_drop)
        return self.output(self.norm(x))
