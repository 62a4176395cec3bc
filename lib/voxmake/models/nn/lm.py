"""The Transformer language model, which is a decoder without cross-attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voxmake.config.lm import TransformerLmSettings
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.decoder import Decoder, KVCache
from voxmake.models.nn.layers import Linear


class TextDecoder(Decoder):
    """Like ESPnet's published LM, it has no positional encoding: the causal mask conveys the token order."""

    has_cross_attention = False

    def __init__(self, vocab_size: int, settings: TransformerLmSettings) -> None:
        super().__init__(vocab_size, settings.width, settings)
        self.embedding = nn.Embedding(vocab_size, settings.embedding)
        self.widen = Linear(settings.embedding, settings.width)
        self.input_norm = nn.LayerNorm(settings.width)

    def embed_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return F.relu(self.input_norm(self.widen(self.embedding(tokens))))

    def create_caches(self, encoded: Tensor, encoder_lengths: Tensor) -> tuple[list[KVCache], Tensor]:
        """No block reads the memory mask, so `encoder_lengths` serves as a placeholder with B rows."""
        return [KVCache(source=None) for _ in self.blocks], encoder_lengths


class LanguageModel(TrainableModel):
    """A causal Transformer over the speech recognition model's tokens, for shallow fusion."""

    hop_length = 1

    def __init__(self, settings: TransformerLmSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.eos_id = vocab_size - 1  # also starts a sentence
        self.decoder = TextDecoder(vocab_size, settings)

    def forward(self, labels: Tensor) -> Tensor:
        """Map sentences (B, L) to the logits (B, L + 1, V) for each of their tokens and for `eos_id`."""
        placeholder = torch.empty(0)
        return self.decoder(F.pad(labels, (1, 0), value=self.eos_id), placeholder, placeholder)
