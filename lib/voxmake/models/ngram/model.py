"""A back-off n-gram model stored as tensors, which scores batches of queries on any device."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from voxmake.text.tokenizer import WORD_MARK

# Every vocabulary starts with these.
SPECIAL_WORDS = ("<unk>", "<s>", "</s>")
UNKNOWN_WORD, BOS_WORD, EOS_WORD = range(3)
# An entry that marks a character model whose text had no spaces. No ARPA file's word contains a space.
UNSCORED_SPACE = WORD_MARK + " "
# The tensor fields of `NgramModel`, by their names in a saved file.
STORED_TENSORS = {
    "keys": "keys",
    "log_probs": "log_probs",
    "backoffs": "backoffs",
    "shorter": "suffix_states",
}


class MissingContextError(ValueError):
    """An n-gram's context is not an n-gram of the order below."""


class NgramLevel(NamedTuple):
    """The n-grams of one order. Logarithms are natural."""

    words: NDArray[np.int32]  # (count, order)
    log_probs: NDArray[np.float32]  # (count,)
    backoffs: NDArray[np.float32]  # (count,)

    def with_ngrams(self, word_ids: ArrayLike, log_prob: float) -> "NgramLevel":
        """Return a copy with more n-grams, given as concatenated `word_ids`, that have no back-off weight."""
        words = np.asarray(word_ids, np.int32).reshape(-1, self.words.shape[1])
        additions = words, np.full(len(words), log_prob, np.float32), np.zeros(len(words), np.float32)
        return NgramLevel._make(map(np.concatenate, zip(self, additions, strict=True)))


@dataclass(frozen=True)
class NgramModel:
    """An automaton with one state per n-gram. State 0 is the empty context, and unigram w is state w + 1.

    The arc from a context's state by one word has the key `state * len(vocabulary) + word`.
    """

    vocabulary: Sequence[str]
    order: int
    keys: Tensor  # sorted; `keys[s]` is the arc that leads to state s + 1
    log_probs: Tensor  # by state
    backoffs: Tensor  # by state
    suffix_states: Tensor  # by state: the state of its longest proper suffix that is an n-gram

    @classmethod
    def from_levels(cls, vocabulary: Sequence[str], levels: Sequence[NgramLevel]) -> Self:
        """`levels[0]` must hold every word. A log-probability of NaN is replaced by the backed-off one.

        Raises ValueError for a duplicate n-gram, and MissingContextError.
        """
        vocab_size, zero = len(vocabulary), torch.zeros(1)
        model = cls(vocabulary, 0, torch.zeros(0, dtype=torch.int64), zero, zero, zero.long())
        for order, level in enumerate(levels, start=1):
            *context_columns, last_words = torch.from_numpy(level.words).long().unbind(1)
            states = torch.zeros_like(last_words)
            for words in context_columns:
                arcs, is_present = find_keys(model.keys, states * vocab_size + words)
                if not is_present.all():
                    raise MissingContextError(f"one of its {order}-grams has no context")
                states = arcs + 1
            keys, rows = (states * vocab_size + last_words).sort()
            if (keys.diff() == 0).any():
                raise ValueError(f"one of its {order}-grams is listed twice")
            log_probs, suffix_states = torch.from_numpy(level.log_probs), states
            if order > 1:
                suffix_log_probs, suffix_states = model.step(model.suffix_states[states], last_words)
                log_probs = log_probs.where(~log_probs.isnan(), model.backoffs[states] + suffix_log_probs)
            backoffs = torch.from_numpy(level.backoffs)
            if order == len(levels):
                backoffs = torch.zeros_like(backoffs)
            model = cls(
                vocabulary,
                order,
                torch.cat((model.keys, keys)),
                torch.cat((model.log_probs, log_probs[rows])),
                torch.cat((model.backoffs, backoffs[rows])),
                torch.cat((model.suffix_states, suffix_states[rows])),
            )
        return model

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            tensors = {field: file.get_tensor(name) for name, field in STORED_TENSORS.items()}
        return cls(json.loads(metadata["vocabulary"]), int(metadata["order"]), **tensors)

    def save(self, path: Path) -> None:
        metadata = {"vocabulary": json.dumps(self.vocabulary, ensure_ascii=False), "order": str(self.order)}
        content = save({name: getattr(self, field) for name, field in STORED_TENSORS.items()}, metadata)
        # safetensors writes the metadata in a random order, which would give one model several digests.
        header_end = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:header_end]) | {"__metadata__": metadata}
        ordered_header = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        with path.open("wb") as file:
            file.writelines(
                [content[:8], ordered_header.ljust(header_end - 8), memoryview(content)[header_end:]]
            )

    def to(self, device: torch.device) -> Self:
        return replace(self, **{field: getattr(self, field).to(device) for field in STORED_TENSORS.values()})

    def step(self, states: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each of `words` in its state, and the next state.

        The results have the shape of `states`, to which `words` must broadcast.
        """
        log_probs, next_states = torch.zeros_like(states, dtype=torch.float32), torch.zeros_like(states)
        for _ in range(self.order + 1):
            arcs, is_present = find_keys(self.keys, states * len(self.vocabulary) + words)
            is_pending = next_states == 0
            log_probs += torch.where(is_present, self.log_probs[arcs + 1], self.backoffs[states]) * is_pending
            next_states = torch.where(is_pending & is_present, arcs + 1, next_states)
            states = self.suffix_states[states]
        return log_probs, next_states

    def compute_distributions(self, states: Tensor) -> Tensor:
        """Map `states` (N,) to the log-probability of every word, (N, len(vocabulary))."""
        backoff_chain, vocab_size = [states], len(self.vocabulary)
        for _ in range(self.order - 1):
            backoff_chain.append(self.suffix_states[backoff_chain[-1]])
        log_probs = self.log_probs[1 : vocab_size + 1].repeat(len(states), 1)
        for contexts in reversed(backoff_chain):
            log_probs += self.backoffs[contexts, None]
            # The empty context's arcs are already in `log_probs`, so it is replaced by -1, which has none.
            rows, arcs = find_outgoing_arcs(self.keys, contexts.masked_fill(contexts == 0, -1), vocab_size)
            log_probs[rows, self.keys[arcs] % vocab_size] = self.log_probs[arcs + 1]
        return log_probs

    def score_sentences(self, sentences: Sequence[Sequence[str]]) -> tuple[float, int]:
        """Return the total log-probability of `sentences`, including </s>, and the unknown word count."""
        word_ids = {word: word_id for word_id, word in enumerate(self.vocabulary) if word_id > EOS_WORD}
        sequences = [
            torch.tensor([*(word_ids.get(word, UNKNOWN_WORD) for word in sentence), EOS_WORD])
            for sentence in sentences
        ]
        words_by_position = torch.nn.utils.rnn.pad_sequence(sequences, padding_value=BOS_WORD)
        states, total_log_prob = torch.full((len(sequences),), BOS_WORD + 1), 0.0
        for words in words_by_position:
            log_probs, states = self.step(states, words)
            total_log_prob += log_probs[words != BOS_WORD].double().sum().item()
        return total_log_prob, int((words_by_position == UNKNOWN_WORD).sum())


def find_keys(keys: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each query in the sorted `keys`, and whether it is present at that index."""
    indices = torch.searchsorted(keys, queries).clamp_(max=len(keys) - 1)
    return indices, keys[indices] == queries


def find_outgoing_arcs(keys: Tensor, states: Tensor, symbol_count: int) -> tuple[Tensor, Tensor]:
    """Find each key `state * symbol_count + symbol`. Returns its state's index in `states`, and its own."""
    first_arcs = torch.searchsorted(keys, states * symbol_count)
    arc_counts = torch.searchsorted(keys, (states + 1) * symbol_count) - first_arcs
    rows = torch.repeat_interleave(arc_counts)
    offsets = first_arcs - arc_counts.cumsum(0) + arc_counts
    return rows, torch.arange(len(rows), device=keys.device) + offsets[rows]
