"""Word n-gram scores on the device, for the label-synchronous search."""

import math
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from voxmake.models.ngram.model import (
    BOS_WORD,
    EOS_WORD,
    UNKNOWN_WORD,
    NgramModel,
    find_keys,
    find_outgoing_arcs,
)
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

# Two nodes of every lexicon: before any word, and within an out-of-vocabulary word.
ROOT_NODE, OOV_NODE = 0, 1
NO_WORD = -1
# No context makes a word e ** 25 times likelier. A low score for <unk> would otherwise prolong a search.
MAX_SCORE_GAIN = 25.0


@dataclass
class _LexiconNode:
    word_id: int
    depth: int
    lookahead_score: float


@dataclass(frozen=True)
class Lexicon:
    """A prefix tree of the words' tokens."""

    # By arc:
    keys: Tensor  # source node * V + token, sorted
    children: Tensor
    # By node:
    word_ids: Tensor  # the word that ends here: UNKNOWN_WORD if none does, NO_WORD before the first letter
    depths: Tensor
    lookahead_scores: Tensor  # the best unigram score in the node's subtree

    @classmethod
    def from_ngram(
        cls, ngram: NgramModel, tokens_by_word: dict[int, list[int]], tokenizer: Tokenizer
    ) -> Self:
        vocabulary_size = len(tokenizer)
        unigram_scores = ngram.log_probs[1 : len(ngram.vocabulary) + 1].tolist()
        # The bare word-start marker, if the tokenizer has one.
        marker_tokens = [token for token in range(vocabulary_size) if tokenizer.get_piece(token) == WORD_MARK]
        nodes = [_LexiconNode(NO_WORD, 0, 0.0), _LexiconNode(UNKNOWN_WORD, 0, unigram_scores[UNKNOWN_WORD])]
        child_by_key = {}
        for token in marker_tokens:
            child_by_key[token] = len(nodes)
            nodes.append(_LexiconNode(NO_WORD, 1, 0.0))

        # The likeliest word comes first, so the word that creates a node also gives its look-ahead score.
        for word_id, tokens in tokens_by_word.items():
            # A character tokenizer puts no marker before a text's first word.
            if not tokenizer.get_piece(tokens[0]).startswith(WORD_MARK):
                tokens = marker_tokens + tokens
            node = ROOT_NODE
            for depth, token in enumerate(tokens, start=1):
                node = child_by_key.setdefault(node * vocabulary_size + token, len(nodes))
                if node == len(nodes):
                    nodes.append(_LexiconNode(UNKNOWN_WORD, depth, unigram_scores[word_id]))
            if nodes[node].word_id == UNKNOWN_WORD:
                nodes[node].word_id = word_id

        keys = sorted(child_by_key)
        return cls(
            keys=torch.tensor(keys),
            children=torch.tensor([child_by_key[key] for key in keys]),
            word_ids=torch.tensor([node.word_id for node in nodes]),
            depths=torch.tensor([node.depth for node in nodes]),
            lookahead_scores=torch.tensor([node.lookahead_score for node in nodes]),
        )

    def to(self, device: torch.device) -> Self:
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))


class LexiconNgram:
    """A word n-gram on the device, for the label-synchronous search.

    A partial word is scored by its unigram look-ahead score, which is corrected when the word ends. An
    out-of-vocabulary word gets the score of <unk>, plus a uniform log-probability for each of its tokens.
    """

    def __init__(
        self, ngram: NgramModel, lexicon: Lexicon, tokenizer: Tokenizer, device: torch.device
    ) -> None:
        self.lexicon, self.ngram = lexicon.to(device), ngram.to(device)
        self.vocabulary_size = len(tokenizer)
        self.uniform_log_prob = -math.log(self.vocabulary_size)
        token_texts = list(map(tokenizer.get_piece, range(self.vocabulary_size)))
        self.is_word_start = torch.tensor([text.startswith(WORD_MARK) for text in token_texts], device=device)
        self.word_start_tokens = self.is_word_start.nonzero()[:, 0]
        root = self.word_start_tokens.new_full((1,), ROOT_NODE)
        self.word_start_scores = self.score_continuations(root)[0, self.word_start_tokens]
        self.initial_node = root
        if WORD_MARK in token_texts:
            self.initial_node = self.find_children(root, root.new_tensor(token_texts.index(WORD_MARK)))
        self.max_score_gain = min(MAX_SCORE_GAIN, -self.lexicon.lookahead_scores.min().item())

    def create_scorer(self, batch_size: int, is_static: bool) -> "WordScorer":
        states = self.initial_node.new_full((batch_size, 1), BOS_WORD + 1)
        return WordScorer(self, states, self.initial_node.expand(batch_size, 1), is_static)

    def find_children(self, nodes: Tensor, tokens: Tensor) -> Tensor:
        arcs, is_found = find_keys(self.lexicon.keys, nodes * self.vocabulary_size + tokens)
        return torch.where(is_found, self.lexicon.children[arcs], OOV_NODE)

    def score_continuations(self, nodes: Tensor, is_static: bool = False) -> Tensor:
        """Map `nodes` (N,) to the scores (N, V) of extending the partial word by each token."""
        lexicon, vocabulary_size = self.lexicon, self.vocabulary_size
        oov_scores = lexicon.lookahead_scores[OOV_NODE] + (lexicon.depths[nodes] + 1) * self.uniform_log_prob
        if is_static:
            # One lookup for each token has a fixed shape, which the nodes' lists of arcs lack.
            children = self.find_children(nodes[:, None], torch.arange(vocabulary_size, device=nodes.device))
            scores = lexicon.lookahead_scores[children].where(children != OOV_NODE, oov_scores[:, None])
        else:
            scores = oov_scores[:, None].repeat(1, vocabulary_size)
            rows, arcs = find_outgoing_arcs(lexicon.keys, nodes, vocabulary_size)
            scores[rows, lexicon.keys[arcs] % vocabulary_size] = lexicon.lookahead_scores[
                lexicon.children[arcs]
            ]
        return scores - lexicon.lookahead_scores[nodes, None]

    def score_word_ends(self, states: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The score of ending the word at each of `nodes`, and the n-gram's state after that word."""
        word_ids = self.lexicon.word_ids[nodes]
        log_probs, next_states = self.ngram.step(states, word_ids.clamp(min=0))
        oov_token_scores = (word_ids == UNKNOWN_WORD) * self.lexicon.depths[nodes] * self.uniform_log_prob
        log_probs += oov_token_scores - self.lexicon.lookahead_scores[nodes]
        return log_probs * (word_ids != NO_WORD), torch.where(word_ids == NO_WORD, states, next_states)


class WordScorer:
    def __init__(self, model: LexiconNgram, states: Tensor, nodes: Tensor, is_static: bool) -> None:
        self.model = model
        self.is_static = is_static
        self.states = states  # (B, K): the n-gram's state before the partial word
        self.nodes = nodes  # (B, K): the partial word
        # The states if the partial word ended now. They are held from `compute_scores` until `advance`.
        self.end_states: Tensor | None = None

    def compute_scores(self) -> Tensor:
        model = self.model
        scores = model.score_continuations(self.nodes.flatten(), self.is_static).unflatten(
            0, self.nodes.shape
        )
        end_scores, self.end_states = model.score_word_ends(self.states, self.nodes)
        scores[..., model.word_start_tokens] = end_scores[..., None] + model.word_start_scores
        eos_scores, _ = model.ngram.step(self.end_states, torch.full_like(self.end_states, EOS_WORD))
        scores[..., -1] = end_scores + eos_scores
        return scores

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        assert self.end_states is not None
        starts_word = self.model.is_word_start[tokens]
        self.states = torch.where(
            starts_word, self.end_states.gather(1, parents), self.states.gather(1, parents)
        )
        source_nodes = self.nodes.gather(1, parents).masked_fill(starts_word, ROOT_NODE)
        self.nodes = self.model.find_children(source_nodes, tokens)
        self.end_states = None

    def select_utterances(self, indices: Tensor) -> None:
        self.states, self.nodes = self.states[indices], self.nodes[indices]
