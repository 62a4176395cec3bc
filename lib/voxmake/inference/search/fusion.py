"""Shallow fusion: the language models whose scores a beam search adds to its own."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.attention_scorer import AttentionScorer
from voxmake.inference.search.frame_search import FrameSearch
from voxmake.inference.search.ngram_scorers import TokenNgram, WordNgram, is_token_ngram
from voxmake.models.ngram.model import NgramModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.text.tokenizer import Tokenizer


class Scorer(Protocol):
    """Holds K hypotheses for each of B utterances, starting from one empty hypothesis each.

    In a static search, `compute_scores` and `advance` must not synchronise with the host, and all state
    that they change must be in tensor attributes of constant shape.
    """

    def compute_scores(self) -> Tensor:
        """(B, K, V): the score of each hypothesis's next token. Called once a step."""

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the hypotheses with `parents` (B, K), each extended by its entry of `tokens` (B, K)."""

    def select_utterances(self, indices: Tensor) -> None:
        """Keep only the utterances at `indices` of the batch."""


class ShallowFusion(NamedTuple):
    transformer: LanguageModel | None = None
    ngram: TokenNgram | WordNgram | None = None
    # For an n-gram alone. Joint search needs none of this search's tables, so the first call builds them.
    get_frame_search: Callable[[], FrameSearch] | None = None

    @classmethod
    def from_models(
        cls,
        device: torch.device,
        transformer: LanguageModel | None,
        ngram: NgramModel | None,
        tokenizer: Tokenizer,
    ) -> Self:
        """Move the models to `device`. Raises UserError if `tokenizer` cannot encode most of `ngram`."""
        transformer = transformer.to(device).eval() if transformer else None
        if not ngram:
            return cls(transformer)
        fused_ngram = (TokenNgram if is_token_ngram(ngram) else WordNgram)(ngram, tokenizer, device)
        get_frame_search = cache(lambda: FrameSearch(fused_ngram.create_automaton(), tokenizer))
        return cls(transformer, fused_ngram, None if transformer else get_frame_search)

    def select_frame_search(self, settings: DecodeSettings) -> FrameSearch | None:
        """Return the frame-synchronous search, or None if `settings` need the label-synchronous one."""
        return self.get_frame_search() if self.get_frame_search and settings.allows_frame_search else None

    def create_scorers(
        self, encoded: Tensor, lengths: Tensor, settings: DecodeSettings, is_static: bool
    ) -> list[tuple[float, Scorer]]:
        """The weight and a new scorer of each model whose weight is not zero."""
        scorers: list[tuple[float, Scorer]] = []
        if self.transformer and settings.lm_weight:
            decoder, eos_id = self.transformer.decoder, self.transformer.eos_id
            scorers.append(
                (settings.lm_weight, AttentionScorer(decoder, encoded, lengths, eos_id, is_static))
            )
        if self.ngram and settings.ngram_weight:
            scorers.append((settings.ngram_weight, self.ngram.create_scorer(len(lengths), is_static)))
        return scorers

    def get_max_score_gain(self, settings: DecodeSettings) -> float:
        """An upper bound on how much the language models can still raise a hypothesis's score."""
        return settings.ngram_weight * self.ngram.max_score_gain if self.ngram else 0.0
