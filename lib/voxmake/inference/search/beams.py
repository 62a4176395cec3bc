"""The running and the finished hypotheses of a batched beam search."""

from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.ctc_prefix import NEG_INF
from voxmake.inference.search.hypothesis import Hypothesis
from voxmake.models.nn.asr_model import BLANK

# A search stops once the hypotheses that ended 2, 3 and 4 steps ago are all this far below the best.
END_MARGIN = 10.0
END_WINDOW = slice(0, 3)
END_HISTORY = 5
MIN_TOKEN_CAPACITY = 64


@dataclass
class Beams:
    """The state of B utterances. Token buffers are padded with the blank."""

    batch_indices: Tensor  # (B,) each utterance's index in the original batch
    min_steps: Tensor  # (B,)
    max_steps: Tensor  # (B,)
    step_counts: Tensor  # (B,), all equal; on the device, for graph replay
    tokens: Tensor  # (B, K, capacity)
    scores: Tensor  # (B, K), -inf for an empty slot
    scores_without_ctc: Tensor  # (B, K)
    best_tokens: Tensor  # (B, N, capacity) the best hypotheses that have ended
    best_scores: Tensor  # (B, N), best first
    recent_end_scores: Tensor  # (B, END_HISTORY) the best score that ended at each of the last steps
    is_finished: Tensor  # (B,)

    @classmethod
    def from_lengths(cls, encoder_lengths: Tensor, settings: DecodeSettings, nbest: int) -> Self:
        batch_size, ratio = len(encoder_lengths), settings.max_length_ratio or 1.0
        lengths = encoder_lengths.double()
        max_steps = lengths * ratio if ratio > 0 else torch.full_like(lengths, int(-ratio))
        return cls(
            batch_indices=torch.arange(batch_size, device=lengths.device),
            min_steps=(lengths * settings.min_length_ratio).long() + 1,
            max_steps=max_steps.long().clamp(min=1),
            step_counts=torch.zeros_like(encoder_lengths),
            tokens=encoder_lengths.new_full((batch_size, 1, MIN_TOKEN_CAPACITY), BLANK),
            scores=lengths.new_zeros(batch_size, 1),
            scores_without_ctc=lengths.new_zeros(batch_size, 1),
            best_tokens=encoder_lengths.new_full((batch_size, nbest, MIN_TOKEN_CAPACITY), BLANK),
            best_scores=lengths.new_full((batch_size, nbest), NEG_INF),
            recent_end_scores=lengths.new_full((batch_size, END_HISTORY), NEG_INF),
            is_finished=torch.zeros_like(lengths, dtype=torch.bool),
        )

    def reserve_tokens(self, token_count: int) -> bool:
        """Make the buffers hold `token_count` tokens a hypothesis. Returns whether they were reallocated."""
        if token_count <= (capacity := self.tokens.size(2)):
            return False
        padding = (0, 2 * token_count - capacity)
        self.tokens = F.pad(self.tokens, padding, value=BLANK)
        self.best_tokens = F.pad(self.best_tokens, padding, value=BLANK)
        return True

    def select_candidates(
        self, scores: Tensor, scores_without_ctc: Tensor, beam: int
    ) -> tuple[Tensor, Tensor]:
        """Keep the best of the candidates (B, K, V). Returns their parents and their tokens, each (B, K)."""
        _, hypothesis_count, vocabulary_size = scores.shape
        self.scores, selected = scores.flatten(1).topk(min(beam, hypothesis_count * vocabulary_size))
        self.scores_without_ctc = scores_without_ctc.flatten(1).gather(1, selected)
        parents, tokens = selected // vocabulary_size, selected % vocabulary_size
        positions = self.step_counts[:, None, None].expand(-1, tokens.size(1), 1)
        self.tokens = _gather_rows(self.tokens, parents).scatter_(2, positions, tokens[..., None])
        self.step_counts = self.step_counts + 1
        return parents, tokens

    def retire_ended(self, is_end_token: Tensor) -> None:
        """Move the hypotheses that have ended, or have reached `max_steps`, out of the beam."""
        has_ended = is_end_token | (self.max_steps <= self.step_counts)[:, None]
        is_eligible = has_ended & (self.min_steps <= self.step_counts)[:, None]
        # A NaN is always eligible and sorts first, so that it reaches the caller.
        end_scores = self.scores.where(is_eligible | self.scores.isnan(), NEG_INF)
        # A stable sort, so that the earlier of two equal hypotheses stays ahead.
        scores, order = torch.cat((self.best_scores, end_scores), dim=1).sort(descending=True, stable=True)
        nbest = self.best_scores.size(1)
        self.best_scores = scores[:, :nbest]
        self.best_tokens = _gather_rows(torch.cat((self.best_tokens, self.tokens), dim=1), order[:, :nbest])
        self.recent_end_scores = torch.cat(
            (self.recent_end_scores[:, 1:], end_scores.amax(1, keepdim=True)), dim=1
        )
        self.scores = self.scores.masked_fill(has_ended, NEG_INF)

    def update_finished(self, settings: DecodeSettings, max_score_gain: float) -> None:
        """Empty the beam of each utterance whose result is final, so that further steps cannot change it."""
        # Nothing else can raise a score, so stopping at this bound never changes the result.
        bound = self.scores.amax(1) + max_score_gain
        if settings.length_bonus > 0:
            bound = bound + settings.length_bonus * (self.max_steps - self.step_counts)
        self.is_finished = ~(bound > self.best_scores[:, -1])
        # Under a word n-gram, every ending within a word scores poorly, and says nothing of later ones.
        if not (settings.max_length_ratio or max_score_gain):
            end_scores = self.recent_end_scores[:, END_WINDOW]
            is_poor = (end_scores > NEG_INF) & (end_scores < self.best_scores[:, :1] - END_MARGIN)
            self.is_finished |= is_poor.all(1)
        is_empty = (self.scores == NEG_INF) | self.is_finished[:, None]
        self.scores_without_ctc = self.scores_without_ctc.masked_fill(is_empty, NEG_INF)

    def collect_finished(self, eos_id: int) -> dict[int, list[Hypothesis]]:
        """The n-best list of each finished utterance, by its index in the original batch."""
        rows = self.is_finished.nonzero()[:, 0]
        columns = (self.batch_indices, self.best_tokens[..., : int(self.step_counts[0])], self.best_scores)
        return {
            batch_index: [
                Hypothesis([token for token in tokens if token not in (eos_id, BLANK)], score)
                for rank, (tokens, score) in enumerate(zip(token_lists, scores, strict=True))
                if rank == 0 or score > NEG_INF
            ]
            for batch_index, token_lists, scores in zip(
                *(column[rows].tolist() for column in columns), strict=True
            )
        }

    def select_utterances(self, indices: Tensor) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name)[indices])


def _gather_rows(tokens: Tensor, rows: Tensor) -> Tensor:
    """Select `rows` (B, R) from each utterance's `tokens` (B, K, capacity)."""
    return tokens.gather(1, rows[..., None].expand(-1, -1, tokens.size(2)))
