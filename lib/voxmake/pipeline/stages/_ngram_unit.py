"""Estimates an n-gram in either unit, and chooses the unit for `lm.ngram.unit: auto`."""

import logging
import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np
import torch

from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import MAX_NGRAM_ORDER, NgramSettings
from voxmake.evaluation.scoring.units import MAX_MEAN_WORD_LENGTH
from voxmake.inference.search.automaton import Automaton
from voxmake.inference.search.ngram_scorers import TokenNgram, WordNgram
from voxmake.models.ngram.encoding import encode_sentences
from voxmake.models.ngram.estimate import estimate_ngrams
from voxmake.models.ngram.model import UNKNOWN_WORD, NgramLevel, NgramModel
from voxmake.text.scripts import has_unspaced_script
from voxmake.text.tokenizer import UNKNOWN_ID, WORD_MARK, Tokenizer

log = logging.getLogger(__name__)

# Tokens that are parts of words get this multiple of the order.
SUBWORD_ORDER_FACTOR = 2
# Where more of the held-out words are new, spaces separate phrases or sentences, and not words.
MAX_OOV_RATE = 0.5
MAX_TRAINING_CHARACTERS, MAX_VALIDATION_CHARACTERS = 1_000_000, 100_000


def estimate_from_text(
    sentences: Sequence[str], settings: NgramSettings, tokenizer: Tokenizer, known_words: Iterable[str] = ()
) -> tuple[list[str], list[NgramLevel]]:
    """As `estimate_ngrams`, in `settings.unit`. `known_words` apply only to an n-gram of words."""
    if settings.unit == "word":
        return estimate_ngrams(map(str.split, sentences), settings.order, known_words)
    pieces = list(map(tokenizer.get_piece, range(len(tokenizer))))
    pieces[UNKNOWN_ID] = "<unk>"
    units = ([pieces[token] for token in tokens] for tokens in encode_sentences(sentences, tokenizer))
    # A token n-gram is recognized by WORD_MARK, which a text without spaces would lack.
    return estimate_ngrams(units, settings.order, [*tokenizer.get_vocabulary(), WORD_MARK])


def choose_unit(
    train_sentences: Sequence[str], valid_sentences: Sequence[str], order: int, tokenizer: Tokenizer
) -> NgramSettings:
    """Return the settings whose n-gram, in the search, gives `valid_sentences` the higher score."""
    if tokenizer.type == "word":
        return NgramSettings.from_baselines(unit="token", order=order)
    of_words = NgramSettings.from_baselines(unit="word", order=order)
    of_tokens = NgramSettings.from_baselines(
        unit="token", order=min(SUBWORD_ORDER_FACTOR * order, MAX_NGRAM_ORDER)
    )
    train_sample = _take_sample(train_sentences, MAX_TRAINING_CHARACTERS)
    valid_sample = _take_sample(valid_sentences, MAX_VALIDATION_CHARACTERS)
    vocabulary = {word for sentence in train_sample for word in sentence.split()}
    is_oov = [word not in vocabulary for sentence in valid_sample for word in sentence.split()]
    if not _has_word_mark(tokenizer) or sum(is_oov) >= MAX_OOV_RATE * len(is_oov):
        log.info("The n-gram's unit is the token, as the text has no spaces or most of its words are new.")
        return of_tokens

    word_model, token_model = (
        NgramModel.from_levels(*estimate_from_text(train_sample, settings, tokenizer))
        for settings in (of_words, of_tokens)
    )
    # Kneser-Ney spreads the probability of new words evenly, so <unk> has one entry's part of it.
    oov_penalty = -word_model.log_probs[UNKNOWN_WORD + 1].item() - math.log(len(vocabulary))
    weights = DecodeSettings.from_baselines(ngram_weight=1, oov_penalty=oov_penalty)
    cpu = torch.device("cpu")
    token_lists = [[*tokens, len(tokenizer) - 1] for tokens in tokenizer.encode(valid_sample)]
    word_score, token_score = (
        _score_token_lists(model.create_automaton(), token_lists, weights) / len(is_oov)
        for model in (WordNgram(word_model, tokenizer, cpu), TokenNgram(token_model, tokenizer, cpu))
    )
    log.info(
        "Validation log-probability per word: %.2f for words and %.2f for tokens.", word_score, token_score
    )
    return of_words if word_score >= token_score else of_tokens


def has_word_boundaries(sentences: Sequence[str], tokenizer: Tokenizer) -> bool:
    """False for Thai or Chinese as usually written, whose spaces separate only phrases."""
    sample = _take_sample(sentences, MAX_VALIDATION_CHARACTERS)
    phrases = [phrase for sentence in sample for phrase in sentence.split()]
    unspaced_lengths = [len(phrase) for phrase in phrases if has_unspaced_script(phrase)]
    is_unspaced = 2 * sum(unspaced_lengths) > sum(map(len, phrases))
    return _has_word_mark(tokenizer) and not (
        is_unspaced and np.mean(unspaced_lengths) > MAX_MEAN_WORD_LENGTH
    )


def _has_word_mark(tokenizer: Tokenizer) -> bool:
    return any(piece.startswith(WORD_MARK) for piece in tokenizer.get_vocabulary())


def _take_sample(sentences: Sequence[str], max_characters: int) -> Sequence[str]:
    return sentences[:: max(1, math.ceil(sum(map(len, sentences)) / max_characters))]


def _score_token_lists(automaton: Automaton, token_lists: list[list[int]], settings: DecodeSettings) -> float:
    states, total = np.full(len(token_lists), automaton.initial_state), 0.0
    for tokens in map(np.array, zip_longest(*token_lists, fillvalue=-1)):
        rows = np.flatnonzero(tokens >= 0)
        scores, states[rows] = automaton.step(states[rows], tokens[rows], settings)
        total += scores.sum()
    return total
