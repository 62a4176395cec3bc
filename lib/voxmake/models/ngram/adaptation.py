"""Detects the unit of another tool's n-gram, and renames its entries to match a tokenizer.

Afterwards, only a model of tokens or characters has an entry that starts with `WORD_MARK`.
"""

import logging
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from voxmake.models.ngram.arpa import build_model, read_arpa_levels
from voxmake.models.ngram.model import SPECIAL_WORDS, UNSCORED_SPACE, NgramLevel, NgramModel
from voxmake.text.tags import is_tag
from voxmake.text.tokenizer import UNKNOWN_ID, WORD_MARK, Tokenizer
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)

# How toolkits write the space in a character model, in order of preference.
SPACE_NAMES = (WORD_MARK, "<space>", "|", "<sp>", "<spc>", "<w>", "\u2423", "_", "#")
# The fraction of the unigram probability that entries of another unit may have.
MAX_FOREIGN_PROBABILITY = 0.05
# Word lists contain symbols such as `_` and `#` too, but only as rare entries.
MIN_SPACE_PROBABILITY = 0.01
FIRST_WORD = len(SPECIAL_WORDS)


def read_arpa_for_tokenizer(path: Path, tokenizer: Tokenizer) -> NgramModel:
    """Read a model of words, characters or `tokenizer`'s pieces. Raises UserError for any other unit."""
    vocabulary, levels = read_arpa_levels(path)
    entries, probs = vocabulary[FIRST_WORD:], _compute_unigram_probs(levels[0])
    if not entries:
        raise UserError(f"{path} has no unigrams other than {', '.join(SPECIAL_WORDS)}. Generate it again.")
    entries = _match_spelling(entries, probs, tokenizer)
    pieces = set(tokenizer.get_vocabulary())

    def is_common(predicate: Callable[[str], bool]) -> bool:
        return bool(probs[list(map(predicate, entries))].sum() > MAX_FOREIGN_PROBABILITY)

    def is_longer_than_character(entry: str) -> bool:
        return len(entry) > 1 and not is_tag(entry) and not (tokenizer.type == "char" and entry in pieces)

    has_long_entries = is_common(is_longer_than_character)
    space_index = None if has_long_entries else _find_space_index(entries, probs)
    if space_index is not None:
        unit, entries[space_index] = "characters", WORD_MARK
    elif any(entry.startswith(WORD_MARK) for entry in entries):
        unit = "SentencePiece tokens"
        if is_common(lambda entry: is_longer_than_character(entry) and entry not in pieces):
            raise UserError(
                f"{path} is a model of another tokenizer's SentencePiece tokens. "
                "Use an n-gram of words, of characters, or of this model's tokens."
            )
    elif not has_long_entries and tokenizer.type != "word":
        unit = "characters without spaces"
        levels[0] = levels[0].with_ngrams([FIRST_WORD + len(entries)], log_prob=0.0)
        entries.append(UNSCORED_SPACE)
    elif is_common(lambda entry: entry.endswith("@@") or entry.startswith("##")):
        raise UserError(
            f"{path} is a model of subwords marked with @@ or ##. "
            "Use an n-gram of words, of characters, or of this model's tokens."
        )
    elif not any(piece.startswith(WORD_MARK) for piece in pieces):
        raise UserError(
            f"{path} is a model of words, but this model outputs no spaces. Use one of characters."
        )
    else:
        unit = "words"
    log.info("%s is a %d-gram model of %s.", path, len(levels), unit)
    return build_model([*SPECIAL_WORDS, *entries], levels, path)


def _compute_unigram_probs(unigrams: NgramLevel) -> NDArray[np.float64]:
    """Return the probabilities of the ordinary entries, by id and normalized."""
    probs = np.exp(unigrams.log_probs[unigrams.words[:, 0].argsort()][FIRST_WORD:], dtype=np.float64)
    return probs / probs.sum()


def _find_space_index(entries: Sequence[str], probs: NDArray[np.float64]) -> int | None:
    index_by_name = {entry.lower(): index for index, entry in enumerate(entries)}
    for name in SPACE_NAMES:
        index = index_by_name.get(name)
        if index is not None and (name not in "_#" or probs[index] >= MIN_SPACE_PROBABILITY):
            return index
    return None


def _match_spelling(entries: Sequence[str], probs: NDArray[np.float64], tokenizer: Tokenizer) -> list[str]:
    """Give each entry a spelling that `tokenizer` can encode, if it has one.

    Entries stay distinct: of `the`, `The` and `THE`, only the likeliest gets the tokenizer's spelling.
    """
    targets = find_encodable_spellings(entries, tokenizer)
    spellings = list(entries)
    index_by_entry = {entry: index for index, entry in enumerate(entries)}
    assigned_targets = set(SPECIAL_WORDS)
    for index in np.argsort(-probs, kind="stable").tolist():
        target = targets.get(index)
        if target is None or target in assigned_targets:
            continue
        assigned_targets.add(target)
        # A rarer entry that already has this spelling exchanges it for the unusable one.
        spellings[index_by_entry.get(target, index)] = entries[index]
        spellings[index] = target
    return spellings


def find_encodable_spellings(entries: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """Map each entry's index to itself, or else to its first variant that has no unknown token."""
    spellings: dict[int, str] = {}
    for convert in (str, _normalize_nfc, _normalize_lower, _normalize_upper):
        candidates = {index: convert(entry) for index, entry in enumerate(entries) if index not in spellings}
        encoded = tokenizer.encode(list(candidates.values()))
        for (index, candidate), token_ids in zip(candidates.items(), encoded, strict=True):
            if UNKNOWN_ID not in token_ids:
                spellings[index] = candidate
    return spellings


def _normalize_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _normalize_lower(text: str) -> str:
    return _normalize_nfc(text.lower())


def _normalize_upper(text: str) -> str:
    return _normalize_nfc(text.upper())
