"""Whisper's text decoder. Its parameter names are those of transformers' `WhisperDecoder`.

On a CPU, a search step is bound by reading the keys and values of cross-attention, and the embeddings. So
`DecoderCache` stores those keys transposed, and removes a row in place. transformers' decoder does neither,
and copies its whole cache to remove a row, which was measured to take longer than a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from voxmake.config.whisper import WhisperSettings
from voxmake.models.nn.interfaces import Head, TokenParameter
from voxmake.models.nn.layers import Dropout, Linear


@dataclass
class LayerCache:
    """One layer's keys and values."""

    source_keys: Tensor  # (B, heads, head size, T)
    source_values: Tensor  # (B, heads, T, head size)
    past: Tensor  # (B, 2, heads, context size, head size): the keys and the values of self-attention
    length: int = 0  # the number of tokens in `past`
    recorded_heads: Sequence[int] = ()
    recorded_scores: Tensor | None = None  # (B, recorded heads, L, T): the last call's cross-attention logits

    def move_rows(self, moves: dict[int, int], row_count: int) -> None:
        """Copy each row in `moves` to the row that it maps to, and keep only the first `row_count`."""
        for tensor in (self.source_keys, self.source_values, self.past[:, :, :, : self.length]):
            for source_row, target_row in moves.items():
                tensor[target_row] = tensor[source_row]
        self.source_keys, self.source_values = self.source_keys[:row_count], self.source_values[:row_count]
        self.past = self.past[:row_count]


@dataclass
class DecoderCache:
    layers: list[LayerCache]
    embeddings: Tensor  # (V, d_model), in the precision of the activations

    def clear_tokens(self) -> None:
        for layer in self.layers:
            layer.length = 0

    def keep_rows(self, rows: Sequence[int]) -> list[int]:
        """Remove all but the ascending `rows`, and return their new order, which minimizes copying."""
        free_rows = sorted(set(range(len(rows))) - set(rows))
        moves = dict(zip(rows[len(rows) - len(free_rows) :], free_rows, strict=True))
        for layer in self.layers:
            layer.move_rows(moves, len(rows))
        return sorted(rows, key=lambda row: moves.get(row, row))


class WhisperAttention(nn.Module):
    def __init__(self, d_model: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count, self.dropout = head_count, dropout
        self.k_proj = Linear(d_model, d_model, bias=False)
        self.v_proj = Linear(d_model, d_model)
        self.q_proj = Linear(d_model, d_model)
        self.out_proj = Linear(d_model, d_model)

    def forward(self, x: Tensor, source: Tensor, is_causal: bool = False) -> Tensor:
        """Attend from `x` (B, L, d_model) to `source` (B, T, d_model), with no cache."""
        queries, dropout = self._split_heads(self.q_proj(x)), self.dropout if self.training else 0.0
        keys, values = self.project_source(source)
        return self._merge_heads(
            F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, is_causal=is_causal)
        )

    def project_source(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, each (B, heads, T, head size)."""
        return self._split_heads(self.k_proj(source)), self._split_heads(self.v_proj(source))

    def attend_to_past(self, x: Tensor, cache: LayerCache) -> Tensor:
        """Add `x` (B, L, d_model) to `cache`. L can exceed 1 only for the first tokens."""
        start, cache.length = cache.length, cache.length + x.size(1)
        keys, values = cache.past[:, :, :, : cache.length].unbind(1)
        keys[:, :, start:], values[:, :, start:] = self.project_source(x)
        queries = self._split_heads(self.q_proj(x))
        return self._merge_heads(F.scaled_dot_product_attention(queries, keys, values, is_causal=start == 0))

    def attend_to_cached_source(self, x: Tensor, cache: LayerCache) -> Tensor:
        queries = self._split_heads(self.q_proj(x))
        scores = (queries * queries.size(-1) ** -0.5) @ cache.source_keys
        if cache.recorded_heads:
            cache.recorded_scores = scores[:, list(cache.recorded_heads)]
        return self._merge_heads(scores.softmax(-1) @ cache.source_values)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def _merge_heads(self, x: Tensor) -> Tensor:
        return self.out_proj(x.transpose(1, 2).flatten(2))


class WhisperDecoderLayer(nn.Module):
    def __init__(
        self, d_model: int, settings: WhisperSettings, dropout: float, attention_dropout: float
    ) -> None:
        super().__init__()
        self.self_attn = WhisperAttention(d_model, settings.head_count, attention_dropout)
        self.self_attn_layer_norm = nn.LayerNorm(d_model)
        self.encoder_attn = WhisperAttention(d_model, settings.head_count, attention_dropout)
        self.encoder_attn_layer_norm = nn.LayerNorm(d_model)
        self.fc1 = Linear(d_model, settings.ffn_size)
        self.fc2 = Linear(settings.ffn_size, d_model)
        self.final_layer_norm = nn.LayerNorm(d_model)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, source: Tensor | LayerCache) -> Tensor:
        """Map (B, L, d_model) to the same shape. `source` is the encoder's output, or a cache of it."""
        if isinstance(source, LayerCache):
            x = x + self.self_attn.attend_to_past(self.self_attn_layer_norm(x), source)
            x = x + self.encoder_attn.attend_to_cached_source(self.encoder_attn_layer_norm(x), source)
        else:
            normalized = self.self_attn_layer_norm(x)
            x = x + self.dropout(self.self_attn(normalized, normalized, is_causal=True))
            x = x + self.dropout(self.encoder_attn(self.encoder_attn_layer_norm(x), source))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))

    def create_cache(self, encoded: Tensor, context_size: int) -> LayerCache:
        keys, values = self.encoder_attn.project_source(encoded)
        batch_size, head_count, _, head_size = keys.shape
        past = keys.new_empty(batch_size, 2, head_count, context_size, head_size)
        return LayerCache(keys.mT.contiguous(), values.contiguous(), past)


class WhisperDecoder(Head):
    """The weights are uninitialized, because they are always loaded, and random ones would take seconds."""

    is_pretrained = True
    # If true, training keeps only each layer's input, and recomputes the layer in the backward pass.
    uses_activation_checkpointing = False

    def __init__(
        self,
        settings: WhisperSettings,
        d_model: int,
        vocab_size: int,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(vocab_size, d_model), freeze=False)
        self.embed_positions = nn.Embedding.from_pretrained(
            torch.empty(settings.context_size, d_model), freeze=False
        )
        with torch.device("meta"):
            layers = nn.ModuleList(
                WhisperDecoderLayer(d_model, settings, dropout, attention_dropout)
                for _ in range(settings.layer_count)
            )
        self.layers = layers.to_empty(device="cpu")
        self.layer_norm = nn.LayerNorm(d_model)

    def get_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def get_token_parameters(self) -> list[TokenParameter]:
        return [TokenParameter(self.embed_tokens.weight, is_embedding=True)]

    def forward(self, tokens: Tensor, encoded: Tensor) -> Tensor:
        """Map `tokens` (B, L) to the logits (B, L, V) of each one's successor, with teacher forcing."""
        x = self._embed(tokens, first_position=0)
        is_checkpointed = self.uses_activation_checkpointing and self.training
        for layer in self.layers:
            x = checkpoint(layer, x, encoded, use_reentrant=False) if is_checkpointed else layer(x, encoded)
        return F.linear(self.layer_norm(x), self.embed_tokens.weight)

    def create_cache(self, encoded: Tensor) -> DecoderCache:
        """Project the encoder's output (B, T, d_model) to the keys and values of cross-attention."""
        context_size = self.settings.context_size
        layers = [layer.create_cache(encoded, context_size) for layer in self.layers]  # type: ignore[operator]
        return DecoderCache(layers, self.embed_tokens.weight.to(layers[0].past.dtype))

    def compute_next_logits(self, tokens: Tensor, cache: DecoderCache) -> Tensor:
        """Add `tokens` (B, L) to `cache`, and return the float32 logits (B, V) of the next token."""
        x = self._embed(tokens, cache.layers[0].length)
        for layer, layer_cache in zip(self.layers, cache.layers, strict=True):
            x = layer(x, layer_cache)
        # For a few rows, this order of the operands is up to twice as fast as `F.linear` on a CPU.
        return (cache.embeddings @ self.layer_norm(x[:, -1]).T).T.float().contiguous()

    def compute_alignment_scores(self, tokens: Tensor, encoded: Tensor) -> Tensor:
        """Return the cross-attention logits (B, alignment heads, L, T) of `tokens` (B, L)."""
        cache, alignment_heads = self.create_cache(encoded), self.settings.alignment_heads
        for index, layer in enumerate(cache.layers):
            layer.recorded_heads = [head for layer_index, head in alignment_heads if layer_index == index]
        self.compute_next_logits(tokens, cache)
        return torch.cat(
            [layer.recorded_scores for layer in cache.layers if layer.recorded_scores is not None], 1
        )

    def _embed(self, tokens: Tensor, first_position: int) -> Tensor:
        positions = self.embed_positions.weight[first_position : first_position + tokens.size(1)]
        return self.embed_tokens(tokens) + positions
