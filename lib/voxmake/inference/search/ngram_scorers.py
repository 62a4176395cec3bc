"""N-gram scores for every hypothesis of a batch, from a model of tokens or of words."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest

import torch
from torch import Tensor

from voxmake.inference.search.lexicon_scorer import NO_WORD, Lexicon, LexiconNgram, WordScorer
from voxmake.inference.search.token_automaton import TokenAutomaton
from voxmake.inference.search.word_automaton import WordAutomaton
from voxmake.models.ngram.model import (
    BOS_WORD,
    EOS_WORD,
    UNKNOWN_WORD,
    UNSCORED_SPACE,
    NgramModel,
)
from voxmake.text.tags import is_tag
from voxmake.text.tokenizer import UNKNOWN_ID, WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

MIN_COVERAGE = 0.5


def is_token_ngram(ngram: NgramModel) -> bool:
    return any(word.startswith(WORD_MARK) for word in ngram.vocabulary)


class TokenNgram:
    """An n-gram over the ASR model's tokens, or over their characters."""

    max_score_gain = 0.0

    def __init__(self, ngram: NgramModel, tokenizer: Tokenizer, device: torch.device) -> None:
        id_by_word = {word: word_id for word_id, word in enumerate(ngram.vocabulary) if word_id > EOS_WORD}
        if UNSCORED_SPACE in id_by_word:
            id_by_word[WORD_MARK] = NO_WORD
            del id_by_word[UNSCORED_SPACE]
        pieces = list(map(tokenizer.get_piece, range(UNKNOWN_ID + 1, len(tokenizer) - 1)))
        has_subwords = any(len(piece) > 1 and piece in id_by_word and not is_tag(piece) for piece in pieces)
        # The blank and the unknown token come first.
        word_lists = [[UNKNOWN_WORD], [UNKNOWN_WORD]]
        for piece in pieces:
            entries = [piece] if has_subwords or piece in id_by_word or is_tag(piece) else list(piece)
            word_lists.append([id_by_word.get(entry, UNKNOWN_WORD) for entry in entries])
        unigram_probs = ngram.log_probs[1 : len(ngram.vocabulary) + 1].double().exp()
        entry_ids = set(id_by_word.values()) - {NO_WORD}
        covered_ids = entry_ids.intersection(chain.from_iterable(word_lists))
        coverage = unigram_probs[list(covered_ids)].sum() / unigram_probs[list(entry_ids)].sum()
        _check_coverage(coverage.item(), "tokens")
        self.ngram = ngram.to(device)
        # (L, V): each token's words, padded with NO_WORD. L is 1 unless tokens are split into characters.
        columns = zip_longest(*word_lists, [EOS_WORD], fillvalue=NO_WORD)
        self.word_ids = torch.tensor(list(columns), device=device)

    def create_scorer(self, batch_size: int, is_static: bool) -> "TokenScorer":
        return TokenScorer(self, self.word_ids.new_full((batch_size, 1), BOS_WORD + 1), is_static)

    def create_automaton(self) -> TokenAutomaton:
        return TokenAutomaton(self.ngram.to(torch.device("cpu")), self.word_ids.cpu().numpy())

    def list_words(self, tokens: list[int]) -> list[str]:
        """Return the entries of the n-gram's vocabulary that `tokens` are scored as."""
        word_ids = self.word_ids[:, tokens].T.flatten().tolist()
        return [self.ngram.vocabulary[word_id] for word_id in word_ids if word_id != NO_WORD]

    def step(self, states: Tensor, word_ids: Tensor) -> tuple[Tensor, Tensor]:
        """As `NgramModel.step`, for columns (L, ...) of `self.word_ids`."""
        total_log_probs = torch.zeros_like(states, dtype=torch.float32)
        for words in word_ids:
            log_probs, next_states = self.ngram.step(states, words.clamp(min=0))
            total_log_probs += log_probs * (words != NO_WORD)
            states = next_states.where(words != NO_WORD, states)
        return total_log_probs, states


@dataclass
class TokenScorer:
    model: TokenNgram
    states: Tensor  # (B, K)
    is_static: bool

    def compute_scores(self) -> Tensor:
        word_ids = self.model.word_ids
        if self.is_static:
            # One lookup for each token has a fixed shape, which the states' lists of arcs lack.
            return self.model.step(self.states[..., None].expand(-1, -1, word_ids.size(1)), word_ids)[0]
        states, rows = self.states.unique(return_inverse=True)
        if len(word_ids) > 1:
            return self.model.step(states[:, None].expand(-1, word_ids.size(1)), word_ids)[0][rows]
        log_probs = self.model.ngram.compute_distributions(states)[:, word_ids[0]]
        return log_probs.masked_fill(word_ids == NO_WORD, 0.0)[rows]

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        _, self.states = self.model.step(self.states.gather(1, parents), self.model.word_ids[:, tokens])

    def select_utterances(self, indices: Tensor) -> None:
        self.states = self.states[indices]


def encode_vocabulary(ngram: NgramModel, tokenizer: Tokenizer) -> dict[int, list[int]]:
    """Map the id of each word that `tokenizer` can encode to its tokens, likeliest word first.

    Raises UserError if it cannot encode most of the words.
    """
    first_word_id = EOS_WORD + 1
    probs = ngram.log_probs[first_word_id + 1 : len(ngram.vocabulary) + 1].double().exp()
    token_lists = tokenizer.encode(ngram.vocabulary[first_word_id:])
    rows = [
        row
        for row in probs.argsort(descending=True, stable=True).tolist()
        if token_lists[row] and UNKNOWN_ID not in token_lists[row]
    ]
    coverage = probs[rows].sum().item() / (probs.sum().item() or 1)
    if tokenizer.type == "word":
        # For a word-level tokenizer, it is enough that the n-gram has the tokenizer's words.
        coverage = max(coverage, len(rows) / len(tokenizer.get_vocabulary()))
    _check_coverage(coverage, "words")
    return {first_word_id + row: token_lists[row] for row in rows}


class WordNgram:
    """An n-gram over words. Each search builds its own tables on first use, as a vocabulary can be large."""

    def __init__(self, ngram: NgramModel, tokenizer: Tokenizer, device: torch.device) -> None:
        self.ngram, self.tokenizer, self.device = ngram, tokenizer, device
        self.tokens_by_word = encode_vocabulary(ngram, tokenizer)

    @cached_property
    def _lexicon_ngram(self) -> LexiconNgram:
        lexicon = Lexicon.from_ngram(self.ngram, self.tokens_by_word, self.tokenizer)
        return LexiconNgram(self.ngram, lexicon, self.tokenizer, self.device)

    @property
    def max_score_gain(self) -> float:
        """How far the correction at the end of a word can raise a hypothesis's score."""
        return self._lexicon_ngram.max_score_gain

    def create_scorer(self, batch_size: int, is_static: bool) -> WordScorer:
        return self._lexicon_ngram.create_scorer(batch_size, is_static)

    def create_automaton(self) -> WordAutomaton:
        return WordAutomaton(self.ngram, self.tokens_by_word, self.tokenizer)


def _check_coverage(coverage: float, unit: str) -> None:
    if coverage < MIN_COVERAGE:
        raise UserError(
            f"The model's tokenizer can encode only {coverage:.0%} of the n-gram's {unit}. "
            "Use an n-gram in the model's script, of words, of characters or of the model's tokens."
        )
