"""Detects a text without ids that was read as `id text` lines, by whether its ids are spoken."""

import statistics
from collections.abc import Sequence

from voxmake.inference.alignment.lines import TextLine
from voxmake.inference.alignment.targets import BLANK_LABEL
from voxmake.inference.alignment.token_spans import TokenAlignment
from voxmake.utils.errors import UserError

# A spoken word's tokens have about the probability of the line's other tokens, and an id's have almost none.
MIN_SPOKEN_PROBABILITY_RATIO = 0.2
# A word is also spoken if the model emits other tokens in its frames, this close to the next word.
MAX_WORD_GAP_S = 0.7


def check_ids_are_unspoken(
    lines: Sequence[TextLine], alignment: TokenAlignment, with_ids: TokenAlignment
) -> None:
    """Raise UserError if most ids are spoken. `with_ids` aligns `lines` with each id as the first word."""
    votes = []
    for offsets, offsets_with_id in zip(
        alignment.targets.word_offsets, with_ids.targets.word_offsets, strict=True
    ):
        frames = alignment.get_frames(offsets[0], offsets[-1])
        if frames and with_ids.get_frames(*offsets_with_id[:2]):
            # An id can also match the line's own first tokens, so there must be speech that the line omits.
            votes.append(
                alignment.has_speech_near(frames.start, offsets[0])
                and _is_first_word_spoken(with_ids, offsets_with_id)
            )
    if votes and 2 * sum(votes) >= len(votes):
        raise UserError(
            f"{lines[0].location}: the first word of each line, such as {lines[0].id!r}, was read as its id, "
            "but those words are spoken in the recording. If the lines have no ids, add --plain "
            "(plain=True in Python). Otherwise, put a tab after each id."
        )


def _is_first_word_spoken(alignment: TokenAlignment, word_offsets: list[int]) -> bool:
    start, word_stop, line_stop = word_offsets[0], word_offsets[1], word_offsets[-1]
    min_probability = MIN_SPOKEN_PROBABILITY_RATIO * _compute_token_probability(
        alignment, word_stop, line_stop
    )
    if _compute_token_probability(alignment, start, word_stop) > min_probability:
        return True
    posteriors = alignment.posteriors
    frames = alignment.start_frames[start : word_stop + 1].clip(max=len(posteriors) - 1)
    gap_s = (frames[-1] - frames[-2]) * posteriors.frame_s
    return bool(gap_s <= MAX_WORD_GAP_S and (posteriors.labels[frames[:-1], 0] != BLANK_LABEL).mean() > 0.5)


def _compute_token_probability(alignment: TokenAlignment, start: int, stop: int) -> float:
    """The mean over the tokens."""
    return statistics.mean(alignment.compute_confidence(offset, offset + 1) for offset in range(start, stop))
