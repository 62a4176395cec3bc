"""The band of the Viterbi search: the parts of the text that each block of frames may contain.

A beam would lose the text during minutes of untranscribed speech. So the greedy hypothesis is first matched
to the whole text, and the search stays near the phrases that the two share.
"""

from collections.abc import Iterator

import numpy as np

from voxmake.inference.alignment.anchors import find_anchors
from voxmake.inference.alignment.posteriors import Posteriors
from voxmake.inference.alignment.targets import AlignmentTargets, IntArray

BLOCK_FRAMES = 256
# The band extends this many anchors to each side, so that as many consecutive ones can be wrong.
ANCHOR_MARGIN = 48
# In labels. Between distant anchors, the band covers only this far around them and their interpolation.
SEARCH_RADIUS = 600


def iter_search_band(targets: AlignmentTargets, posteriors: Posteriors) -> Iterator[tuple[slice, IntArray]]:
    """Yield each block of frames, and the indices of the parts that it may contain."""
    hypothesis, label_frames = posteriors.decode_greedy()
    hypothesis_indices, text_indices = find_anchors(hypothesis, targets.labels)
    anchor_frames = np.r_[0, label_frames[hypothesis_indices], len(posteriors)]
    anchor_offsets = np.r_[0, text_indices, len(targets.tokens)]
    part_starts, part_ends = targets.part_offsets[:-1], targets.part_offsets[1:]
    for start_frame in range(0, len(posteriors), BLOCK_FRAMES):
        end_frame = min(start_frame + BLOCK_FRAMES, len(posteriors))
        # The anchors that enclose the block.
        left = int(anchor_frames.searchsorted(start_frame, "right")) - 1
        right = int(anchor_frames.searchsorted(end_frame))
        min_offset = anchor_offsets[max(0, left - ANCHOR_MARGIN)]
        max_offset = anchor_offsets[: right + ANCHOR_MARGIN + 1][-1]
        interpolated = np.interp(
            (start_frame + end_frame) / 2, anchor_frames[left : right + 1], anchor_offsets[left : right + 1]
        )
        centres = np.array(
            [min_offset, anchor_offsets[left], int(interpolated), anchor_offsets[right], max_offset]
        )
        first_parts = part_ends.searchsorted(np.maximum(centres - SEARCH_RADIUS, min_offset))
        stop_parts = part_starts.searchsorted(np.minimum(centres + SEARCH_RADIUS, max_offset), "right")
        parts = np.unique(np.concatenate(list(map(np.arange, first_parts, stop_parts))))
        yield slice(start_frame, end_frame), parts
