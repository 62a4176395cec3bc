"""The text to align, as one sequence of labels.

A label is the set of tokens that are equal after `normalize_token`, which removes case and punctuation.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from voxmake.inference.alignment.tokenization import WILDCARD_IDS, WordTokens, normalize_token
from voxmake.models.nn.asr_model import BLANK
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer

IntArray = NDArray[np.int64]

# BLANK_LABEL includes punctuation, special tokens and unused tags. OTHER_LABEL is every other unused token.
BLANK_LABEL, OTHER_LABEL = 0, 1
# A longer line is searched in several parts, so that the search's cost does not depend on line breaks.
MAX_PART_TOKENS = 200


@dataclass(frozen=True)
class AlignmentTargets:
    """The tokens of all lines, concatenated, and the boundaries of their words and parts.

    A part is a line, or a section of a line that exceeds MAX_PART_TOKENS. The Viterbi search may skip whole
    parts. An offset is a position between two of `tokens`: offset 0 is before the first.
    """

    tokens: IntArray  # (L,) token ids, without wildcards
    label_by_token: IntArray  # (V,) the label of each token id
    word_offsets: list[list[int]]  # for each line: before, between and after its words
    part_offsets: IntArray  # before, between and after the parts
    wildcard_offsets: IntArray  # where the text has speech that no token encodes, such as a number

    @classmethod
    def from_lines(
        cls, lines: Sequence[Sequence[WordTokens]], tokenizer: Tokenizer, extra_tokens: Collection[int] = ()
    ) -> Self:
        """`extra_tokens` get labels too, so that several variants of a text can share their posteriors."""
        tokens: list[int] = []
        word_offsets, part_offsets, wildcard_offsets = [], [0], []
        for line in lines:
            offsets = [len(tokens)]
            for word in line:
                for token in word:
                    if token in WILDCARD_IDS:
                        wildcard_offsets.append(len(tokens))
                    else:
                        tokens.append(token)
                offsets.append(len(tokens))
            word_offsets.append(offsets)
            token_count = offsets[-1] - offsets[0]
            part_count = math.ceil(token_count / MAX_PART_TOKENS)
            part_offsets += [
                offsets[0] + token_count * part // part_count for part in range(1, part_count + 1)
            ]
        return cls(
            tokens=np.array(tokens, np.int64),
            label_by_token=assign_labels({*tokens, *extra_tokens}, tokenizer),
            word_offsets=word_offsets,
            part_offsets=np.array(part_offsets, np.int64),
            wildcard_offsets=np.array(wildcard_offsets, np.int64),
        )

    @property
    def labels(self) -> IntArray:
        return self.label_by_token[self.tokens]


def assign_labels(used_tokens: Collection[int], tokenizer: Tokenizer) -> IntArray:
    """Return the label of each token id, (V,). Each normalized text in `used_tokens` gets its own label."""
    normalized = [normalize_token(tokenizer.get_piece(token)) for token in range(len(tokenizer))]
    for token in used_tokens:
        # Only a non-speech tag is used although it has no normalized text.
        normalized[token] = normalized[token] or tokenizer.get_piece(token)
    used_texts = sorted({normalized[token] for token in used_tokens})
    label_by_text = {"": BLANK_LABEL} | dict(zip(used_texts, itertools.count(OTHER_LABEL + 1)))
    label_by_token = np.array([label_by_text.get(text, OTHER_LABEL) for text in normalized], np.int64)
    label_by_token[[BLANK, UNKNOWN_ID]] = BLANK_LABEL, OTHER_LABEL
    return label_by_token
