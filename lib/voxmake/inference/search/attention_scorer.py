"""Decoder scores for every hypothesis of a batch, from cached keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.models.nn.decoder import Decoder

MASKED = float("-inf")
PRUNING_INTERVAL_STEPS = 4
# The fused attention kernels copy a mask whose rows are not aligned.
CACHE_ALIGNMENT = 16
CACHE_GROWTH_FACTOR = 2


class AttentionScorer:
    """Holds K hypotheses for each of B utterances, starting from one empty hypothesis each.

    An utterance's hypotheses share one cache, to which each step adds K entries, and a mask selects
    each one's ancestors. So the cache is seldom reordered, and attention is one product per utterance.

    With `is_static`, attention covers the cache's unused entries too, masked, so that consecutive steps
    have equal shapes. Without it, each step needs its own call of `reserve_entries`.
    """

    def __init__(
        self, decoder: Decoder, encoded: Tensor, lengths: Tensor, start_token: int, is_static: bool = False
    ) -> None:
        self.decoder = decoder
        self.is_static = is_static
        self.caches, self.memory_mask = decoder.create_caches(encoded, lengths)
        self.last_tokens = lengths.new_full((len(lengths), 1), start_token)
        self.position = lengths.new_zeros(1)
        self.ancestor_mask = encoded.new_zeros(len(lengths), 1, 0)  # (B, K, entries): 0 or MASKED
        self.next_entry = lengths.new_zeros(1)  # where the next step writes; on the device, for graph replay
        self.entry_count = 0  # written or reserved
        self.pruning_threshold = 1

    def reserve_entries(self, step_count: int) -> bool:
        """Prepare the cache for `step_count` steps. Returns whether any tensor was reallocated."""
        _, hypothesis_count, capacity = self.ancestor_mask.shape
        new_entry_count = step_count * hypothesis_count
        if self.is_static:
            self.pruning_threshold = max(1, capacity - new_entry_count + 1)
        if self.entry_count >= self.pruning_threshold:
            self._prune_entries()
            self.pruning_threshold = self.entry_count + PRUNING_INTERVAL_STEPS * hypothesis_count
        first_entry, self.entry_count = self.entry_count, self.entry_count + new_entry_count
        self.next_entry.fill_(first_entry)
        if not self.is_static:
            capacity = self.entry_count
        elif self.entry_count > capacity:
            capacity = -(-CACHE_GROWTH_FACTOR * self.entry_count // CACHE_ALIGNMENT) * CACHE_ALIGNMENT
        else:
            return False
        self.ancestor_mask = F.pad(
            self.ancestor_mask[..., :first_entry], (0, capacity - first_entry), value=MASKED
        )
        for cache in self.caches:
            cache.resize(capacity)
        return True

    def compute_scores(self) -> Tensor:
        """(B, K, V): the log-probability of each hypothesis's next token. Call once a step."""
        batch_size, hypothesis_count = self.last_tokens.shape
        entries = self.next_entry + torch.arange(hypothesis_count, device=self.next_entry.device)
        self.ancestor_mask.scatter_(2, entries[:, None].expand(batch_size, -1, -1), 0.0)
        self.next_entry = self.next_entry + hypothesis_count
        for cache in self.caches:
            cache.write_index = entries if self.is_static else slice(-hypothesis_count, None)
        logits = self.decoder.compute_logits(
            self.last_tokens,
            self.position,
            self.caches,
            self.ancestor_mask[:, None],
            self.memory_mask,
            stepwise=True,
        )
        return logits.float().log_softmax(-1)

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the hypotheses with `parents` (B, K), each extended by its token."""
        capacity = self.ancestor_mask.size(2)
        self.ancestor_mask = self.ancestor_mask.gather(1, parents[..., None].expand(-1, -1, capacity))
        self.last_tokens = tokens
        self.position = self.position + 1

    def select_utterances(self, indices: Tensor) -> None:
        for cache in self.caches:
            cache.select_utterances(indices)
        self.memory_mask, self.last_tokens = self.memory_mask[indices], self.last_tokens[indices]
        self.ancestor_mask = self.ancestor_mask[indices]

    def _prune_entries(self) -> None:
        """Drop, in place, the entries with no descendant in the beam, which would only slow the attention."""
        is_orphan = self.ancestor_mask.amax(1) < 0
        self.entry_count = int((~is_orphan).sum(1).max())
        entries = is_orphan.byte().argsort(dim=1, stable=True)[:, : self.entry_count]
        for cache in self.caches:
            cache.select_entries(entries)
        retained = self.ancestor_mask.take_along_dim(entries[:, None], dim=2)
        self.ancestor_mask.fill_(MASKED)[..., : self.entry_count] = retained
