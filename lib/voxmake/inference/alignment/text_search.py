"""Aligns the words of a text to posteriors, after deciding which of its non-speech tags the model emits."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from voxmake.inference.alignment.line_words import TextWord
from voxmake.inference.alignment.posteriors import Posteriors
from voxmake.inference.alignment.targets import AlignmentTargets, IntArray
from voxmake.inference.alignment.token_spans import TokenAlignment
from voxmake.inference.alignment.tokenization import NON_SPEECH_ID, WILDCARD_IDS
from voxmake.text.tokenizer import Tokenizer

# A tag belongs to a line only if the model emits it this close to the line's other tokens.
MAX_TAG_DISTANCE_S = 2.0

Lines = Sequence[Sequence[TextWord]]


def align_words(
    lines: Lines, tokenizer: Tokenizer, used_tokens: Collection[int], posteriors: Posteriors
) -> tuple[Lines, TokenAlignment]:
    """Return `lines` as they are aligned, and their alignment.

    `used_tokens` are those that have a label in `posteriors`. Transcribers mark sounds inconsistently, so the
    token of a tag is kept only where the model emits it, and elsewhere becomes NON_SPEECH_ID.
    """
    tag_ids = set(tokenizer.tags.values()).intersection(used_tokens)

    def align_with_tags(emitted_tags: Collection[tuple[int, int]]) -> tuple[Lines, TokenAlignment]:
        masked_lines = [_mask_tags(words, index, tag_ids, emitted_tags) for index, words in enumerate(lines)]
        line_tokens = [[word.tokens for word in words] for words in masked_lines]
        targets = AlignmentTargets.from_lines(line_tokens, tokenizer, used_tokens)
        return masked_lines, TokenAlignment.from_posteriors(targets, posteriors)

    result = align_with_tags(())
    emitted_tags = _find_emitted_tags(lines, tag_ids, result[1]) if tag_ids else None
    return align_with_tags(emitted_tags) if emitted_tags else result


def _mask_tags(
    words: Sequence[TextWord], line_index: int, tag_ids: Collection[int], kept: Collection[tuple[int, int]]
) -> list[TextWord]:
    """`kept` has the line index and the position within the line of each tag token that stays."""
    keys = ((line_index, position) for position in itertools.count())
    return [
        word._replace(
            tokens=[
                NON_SPEECH_ID if token in tag_ids and key not in kept else token
                for token, key in zip(word.tokens, keys, strict=False)
            ]
        )
        for word in words
    ]


def _find_emitted_tags(
    lines: Lines, tag_ids: Collection[int], alignment: TokenAlignment
) -> set[tuple[int, int]]:
    """Match each tag to an emission between its neighbouring tokens in `alignment`, which has no tags."""
    posteriors, targets = alignment.posteriors, alignment.targets
    labels, emission_frames = posteriors.decode_greedy()
    word_frames = emission_frames[~np.isin(labels, targets.label_by_token[list(tag_ids)])]
    gap_starts, gap_ends = np.r_[0, alignment.end_frames], np.r_[alignment.start_frames, len(posteriors)]
    emitted_tags, next_frame = set(), 0
    for line_index, (words, word_offsets) in enumerate(zip(lines, targets.word_offsets, strict=True)):
        offset, line_frames = word_offsets[0], alignment.get_frames(word_offsets[0], word_offsets[-1])
        limits = (
            _extend_frames(line_frames, word_frames, posteriors.frame_s)
            if line_frames
            else slice(0, len(posteriors))
        )
        for position, token in enumerate(itertools.chain.from_iterable(word.tokens for word in words)):
            if token not in tag_ids:
                offset += token not in WILDCARD_IDS
                continue
            start = max(next_frame, gap_starts[offset], limits.start)
            end = min(gap_ends[offset], limits.stop)
            gap = slice(*emission_frames.searchsorted([start, end]))
            if len(matches := emission_frames[gap][labels[gap] == targets.label_by_token[token]]):
                emitted_tags.add((line_index, position))
                next_frame = matches[0] + 1
    return emitted_tags


def _extend_frames(frames: slice, word_frames: IntArray, frame_s: float) -> slice:
    """Extend a line's `frames` by MAX_TAG_DISTANCE_S, but not beyond the nearest of `word_frames`."""
    distance = round(MAX_TAG_DISTANCE_S / frame_s)
    before, after = word_frames.searchsorted([frames.start, frames.stop])
    return slice(
        max([frames.start - distance, *word_frames[:before][-1:]]),
        min([frames.stop + distance, *word_frames[after:][:1]]),
    )
