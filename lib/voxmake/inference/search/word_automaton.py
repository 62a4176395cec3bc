"""An open-vocabulary word n-gram as an automaton over the recogniser's tokens."""

import math
from collections.abc import Mapping
from itertools import zip_longest

import numpy as np

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.character_trie import NO_WORD, ROOT_NODE, CharacterTrie
from voxmake.models.ngram.host import FloatArray, HostNgram, IntArray
from voxmake.models.ngram.model import EOS_WORD, UNKNOWN_WORD, NgramModel
from voxmake.text.tokenizer import WORD_MARK, Tokenizer, is_tag_piece

NO_SYMBOL = -1
# An <unk> below this log-probability marks a closed vocabulary, and is not raised all the way.
MIN_OPEN_LOG_PROB = -30.0
MIN_PROBABILITY = 1e-300


class WordAutomaton:
    """A state is `context << node_bits | node`: the n-gram's state, and the partial word after it.

    Words are matched by their characters, so any tokenization of a word is that word. Each character is
    scored by the spelling model, and the n-gram's score replaces that sum if the word is in the vocabulary.
    """

    def __init__(
        self, ngram: NgramModel, tokens_by_word: Mapping[int, list[int]], tokenizer: Tokenizer
    ) -> None:
        """`tokens_by_word` has the words that the recogniser can output, likeliest first."""
        self.ngram, self.eos_id = HostNgram(ngram), len(tokenizer) - 1
        pieces = list(map(tokenizer.get_piece, range(len(tokenizer))))
        # A tokenizer may normalize a word, and the likeliest word then keeps the shared spelling.
        id_by_spelling = {
            "".join([pieces[token] for token in tokens]).replace(WORD_MARK, ""): word_id
            for word_id, tokens in reversed([*tokens_by_word.items()])
        }
        spellings = sorted(id_by_spelling.keys() - {""})
        self.trie = trie = CharacterTrie.from_sorted_words(spellings)
        # By the trie's word index, where NO_WORD selects the last entry.
        self.word_ids = np.array([*map(id_by_spelling.get, spellings), UNKNOWN_WORD])
        self.unknown_log_prob = max(float(self.ngram.log_probs[UNKNOWN_WORD + 1]), MIN_OPEN_LOG_PROB)
        self.node_bits = len(trie).bit_length()
        self.initial_state = self.ngram.initial_state << self.node_bits | ROOT_NODE

        # The end token ends a word. A symbol or a tag that the n-gram lacks is not scored.
        texts = [*pieces[:-1], WORD_MARK]
        for token, text in enumerate(texts):
            if is_tag_piece(text) and (tag := text.removeprefix(WORD_MARK)) not in id_by_spelling:
                texts[token] = text.removesuffix(tag)
        symbol_by_character = trie.spelling.symbol_by_character | {WORD_MARK: EOS_WORD}
        symbol_lists = [
            [symbol_by_character.get(character, UNKNOWN_WORD) for character in text] for text in texts
        ]
        # (L + 1, V): each token's symbols, padded with NO_SYMBOL.
        self.token_symbols = np.array(
            [*zip_longest(*symbol_lists, fillvalue=NO_SYMBOL), [NO_SYMBOL] * len(texts)]
        )
        self._index_probability_sums()

    def _index_probability_sums(self) -> None:
        """Accumulate probabilities in the trie's order of words, so that a prefix's sum is a difference."""
        ngram, trie, word_ids = self.ngram, self.trie, self.word_ids[:-1]
        unigram_probs = np.exp(ngram.log_probs[ngram.get_level(1)], dtype=np.float64)
        sums = np.append(0, unigram_probs[word_ids].cumsum())
        self.unigram_sums = sums[trie.end_words] - sums[trie.first_words]
        self.prefix_probs = np.exp(trie.prefix_log_probs)

        bigrams = np.r_[ngram.get_level(2)] if ngram.order > 1 else np.zeros(0, np.int64)
        contexts, words = np.divmod(ngram.keys[bigrams - 1], ngram.vocabulary_size)
        self.backoff_probs = np.exp(ngram.backoffs[: ngram.level_starts[2]], dtype=np.float64)
        excess_probs = np.exp(ngram.log_probs[bigrams]) - self.backoff_probs[contexts] * unigram_probs[words]
        # The special words get an index that is in no prefix's range.
        word_indices = np.full(ngram.vocabulary_size, len(word_ids))
        word_indices[word_ids] = np.arange(len(word_ids))
        keys = contexts * ngram.vocabulary_size + word_indices[words]
        order = keys.argsort()
        self.bigram_keys = np.append(keys[order], np.iinfo(np.int64).max)
        # By context: the state of its last word's unigram.
        context_keys = ngram.keys[: ngram.level_starts[ngram.order] - 1]
        self.last_words = np.append(0, context_keys % ngram.vocabulary_size + 1)
        self.bigram_sums = np.append(0, excess_probs[order].clip(min=0).cumsum())

    def step(
        self, states: IntArray, tokens: IntArray, settings: DecodeSettings
    ) -> tuple[FloatArray, IntArray]:
        contexts, nodes = self._split_states(states)
        log_probs, word_counts = np.zeros(len(states)), np.zeros(len(states))
        for symbols_by_token in self.token_symbols:
            symbols = symbols_by_token[tokens]
            rows = (symbols != NO_SYMBOL).nonzero()[0]
            if not len(rows):
                break
            # A space that follows no word is not scored.
            rows = rows[(symbols[rows] != EOS_WORD) | (nodes[rows] != ROOT_NODE)]
            sources, symbols = nodes[rows], symbols[rows]
            symbol_log_probs, nodes[rows] = self.trie.step(sources, symbols)
            if len(ends := (symbols == EOS_WORD).nonzero()[0]):
                end_rows, end_nodes = rows[ends], sources[ends]
                word_indices = self.trie.word_indices[end_nodes]
                word_log_probs, contexts[end_rows] = self.ngram.step(
                    contexts[end_rows], self.word_ids[word_indices]
                )
                symbol_log_probs[ends] = word_log_probs + np.where(
                    word_indices == NO_WORD,
                    symbol_log_probs[ends] - self.unknown_log_prob - settings.oov_penalty,
                    -self.trie.prefix_log_probs[end_nodes],
                )
                nodes[end_rows] = ROOT_NODE
                word_counts[end_rows] += 1
            log_probs[rows] += symbol_log_probs
        if len(rows := (tokens == self.eos_id).nonzero()[0]):
            log_probs[rows] += self.ngram.step(contexts[rows], np.full(len(rows), EOS_WORD))[0]
        scores = settings.ngram_weight * log_probs + settings.word_bonus * word_counts
        return scores, contexts << self.node_bits | nodes

    def compute_lookahead(self, states: IntArray, settings: DecodeSettings) -> FloatArray:
        """The summed bigram probability of all words that complete the partial one, less its score so far."""
        ngram, trie = self.ngram, self.trie
        contexts, nodes = self._split_states(states)
        last_words = self.last_words[contexts]
        oov_prob = math.exp(ngram.log_probs[UNKNOWN_WORD + 1] - self.unknown_log_prob - settings.oov_penalty)
        lower_probs = self.unigram_sums[nodes] + oov_prob * self.prefix_probs[nodes]
        probs = self.backoff_probs[last_words] * lower_probs + MIN_PROBABILITY
        # Most partial words start no word, or none that has followed the last one.
        rows = (nodes <= len(trie.keys)).nonzero()[0]
        offsets, prefixes = last_words[rows] * ngram.vocabulary_size, nodes[rows]
        first_arcs = self.bigram_keys.searchsorted(offsets + trie.first_words[prefixes])
        end_keys = offsets + trie.end_words[prefixes]
        found = (self.bigram_keys[first_arcs] < end_keys).nonzero()[0]
        end_arcs = self.bigram_keys.searchsorted(end_keys[found])
        probs[rows[found]] += self.bigram_sums[end_arcs] - self.bigram_sums[first_arcs[found]]
        log_probs = np.log(probs) - trie.prefix_log_probs[nodes]
        return (settings.ngram_weight * log_probs + settings.word_bonus) * (nodes != ROOT_NODE)

    def _split_states(self, states: IntArray) -> tuple[IntArray, IntArray]:
        return states >> self.node_bits, states & ((1 << self.node_bits) - 1)
