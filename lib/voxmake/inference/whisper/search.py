"""Greedy search with Whisper's decoder, which leaves a repetition loop instead of filling its context."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from voxmake.models.nn.whisper_decoder import DecoderCache, WhisperDecoder

# A loop is a sequence that occurs this many times in succession, if that makes at least MIN_LOOP_TOKENS.
# Speech has shorter repetitions, such as the digits of a number, or a sentence that is elicited three times.
MIN_LOOP_REPETITIONS = 5
MIN_LOOP_TOKENS = 32
# After this many attempts to leave a loop, the text ends where the next loop starts to repeat.
MAX_LOOP_RETRIES = 2


@dataclass
class TextHypothesis:
    """The text tokens that follow `prefix`."""

    prefix: list[int]
    max_token_count: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of each token
    end_log_prob: float = 0.0
    loop_token: int | None = None  # if a loop was removed from the end: the token that started to repeat

    @property
    def score(self) -> float:
        return sum(self.log_probs) + self.end_log_prob

    @property
    def is_truncated(self) -> bool:
        return len(self.tokens) >= self.max_token_count

    def add_token(self, token: int, log_prob: float) -> bool:
        """Return whether the hypothesis can continue."""
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        if (index := find_loop(self.tokens)) is not None:
            self.loop_token = self.tokens[index]
            del self.tokens[index:], self.log_probs[index:]
        return self.loop_token is None and not self.is_truncated


def find_loop(tokens: Sequence[int]) -> int | None:
    """If `tokens` end in a loop, return the index at which its first repetition starts."""
    for period in range(1, len(tokens) // MIN_LOOP_REPETITIONS + 1):
        if tokens[-1 - period] != tokens[-1]:
            continue
        start = len(tokens) - max(MIN_LOOP_TOKENS, MIN_LOOP_REPETITIONS * period)
        if start >= 0 and tokens[start + period :] == tokens[start:-period]:
            return start + period
    return None


def complete_hypotheses(
    decoder: WhisperDecoder, encoded: Tensor, cache: DecoderCache, hypotheses: Sequence[TextHypothesis]
) -> None:
    """Extend empty `hypotheses`, whose prefixes have one length, until each ends or is truncated.

    `cache` is that of `encoded` (B, T, d_model), and is consumed. A hypothesis that enters a loop continues
    from the end of the loop's first occurrence, with the likeliest token that does not repeat it.
    """
    _run_greedy_search(decoder, cache, hypotheses, decoder.settings.suppressed_first_tokens)
    for row, hypothesis in enumerate(hypotheses):
        for _ in range(MAX_LOOP_RETRIES):
            if (loop_token := hypothesis.loop_token) is None:
                break
            hypothesis.loop_token = None
            _run_greedy_search(decoder, decoder.create_cache(encoded[row, None]), [hypothesis], [loop_token])


def _run_greedy_search(
    decoder: WhisperDecoder,
    cache: DecoderCache,
    hypotheses: Sequence[TextHypothesis],
    suppressed_first_tokens: Sequence[int],
) -> None:
    settings, device = decoder.settings, cache.embeddings.device
    end_token = settings.tokens.end
    later_bias = _create_logit_bias(settings.suppressed_tokens, end_token, device)
    bias = later_bias + _create_logit_bias(suppressed_first_tokens, end_token, device)
    active, inputs = list(hypotheses), [hypothesis.prefix + hypothesis.tokens for hypothesis in hypotheses]
    cache.clear_tokens()
    while True:
        logits = decoder.compute_next_logits(torch.tensor(inputs, device=device), cache)
        log_probs, tokens = (logits[:, : end_token + 1] + bias).log_softmax(1).max(1)
        continuing_rows = []
        for row, (token, log_prob) in enumerate(zip(tokens.tolist(), log_probs.tolist(), strict=True)):
            if token == end_token or math.isnan(log_prob):
                active[row].end_log_prob = log_prob
            elif active[row].add_token(token, log_prob):
                continuing_rows.append(row)
        if not continuing_rows:
            return
        if len(continuing_rows) < len(active):
            active = [active[row] for row in cache.keep_rows(continuing_rows)]
        inputs, bias = [hypothesis.tokens[-1:] for hypothesis in active], later_bias


def _create_logit_bias(suppressed_tokens: Sequence[int], end_token: int, device: torch.device) -> Tensor:
    """Return a bias for the text tokens and `end_token`. The later tokens are special, and never emitted."""
    bias = torch.zeros(end_token + 1)
    bias[[token for token in suppressed_tokens if token <= end_token]] = -math.inf
    return bias.to(device)
