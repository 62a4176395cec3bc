"""Finds where a recording contains copies of indexed utterances, in time linear in its duration."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.audio.fingerprint import (
    CODE_BITS,
    CONTEXT_HOPS,
    FRAMES_PER_BLOCK,
    WEAK_BIT_COUNT,
    Codes,
    Fingerprint,
)

# A frame's evidence for a copy is this minus its count of differing bits. Unrelated frames differ in 16.
NEUTRAL_BIT_ERRORS = 9
# A match needs this much evidence in one run of frames.
MIN_EVIDENCE = 140
# A candidate is compared in full only if the frames within this radius have evidence for it.
PRECHECK_RADIUS_FRAMES = 8
# A sound that many utterances contain, such as a jingle, is compared with only the first ones.
MAX_HITS_PER_CODE = 8

IntArray = NDArray[np.int64]


class Match(NamedTuple):
    """The hops of the recording that an utterance covers. They extend past a recording that has only part."""

    utterance_index: int
    start_hop: int
    end_hop: int


class FingerprintIndex:
    """The codes of many utterances, with their anchors sorted by code. It takes 1.2 MB for an hour."""

    def __init__(self, codes: Sequence[Codes], anchors: Sequence[NDArray[np.uint32]]) -> None:
        """Each argument has that field of each utterance's `Fingerprint`. Earlier ones take priority."""
        self._codes = np.concatenate([np.zeros(0, np.uint32), *codes])
        self._boundaries = np.cumsum([0, *map(len, codes)])
        positions = np.concatenate([np.zeros(0, np.int64), *map(np.add, self._boundaries, anchors)])
        self._anchor_positions = positions[self._codes[positions].argsort(kind="stable")]
        self._anchor_codes = self._codes[self._anchor_positions]

    def find_matches(self, recording: Fingerprint) -> list[Match]:
        """Return each occurrence of an utterance, or of a part of one. Some repeat, shifted by a hop."""
        candidates = {
            candidate
            for first_frame in range(0, len(recording.codes), FRAMES_PER_BLOCK)
            for candidate in self._iter_candidates(recording, first_frame)
        }
        matches = []
        for index, start_hop in sorted(candidates):
            codes = self._codes[self._boundaries[index] : self._boundaries[index + 1]]
            if measure_evidence(codes, recording.codes, start_hop) >= MIN_EVIDENCE:
                matches.append(Match(index, start_hop, start_hop + len(codes) + CONTEXT_HOPS + 1))
        return matches

    def _iter_candidates(self, recording: Fingerprint, first_frame: int) -> Iterator[tuple[int, int]]:
        """Yield an utterance's index and its start in the recording, for each likely hit of one block."""
        block = slice(first_frame, first_frame + FRAMES_PER_BLOCK)
        variants = _invert_weak_bits(recording.codes[block], recording.weak_bits[block])
        variant_indices, positions = self._look_up_codes(variants.ravel())
        frames = first_frame + variant_indices // variants.shape[1]
        indices = np.searchsorted(self._boundaries, positions, side="right") - 1

        shifts = np.arange(-PRECHECK_RADIUS_FRAMES, PRECHECK_RADIUS_FRAMES + 1)
        evidence = _compute_frame_evidence(
            self._codes.take(positions[:, None] + shifts, mode="clip"),
            recording.codes.take(frames[:, None] + shifts, mode="clip"),
        )
        is_likely = evidence.sum(axis=1) > 0
        start_hops = frames - (positions - self._boundaries[indices])
        return zip(indices[is_likely].tolist(), start_hops[is_likely].tolist(), strict=True)

    def _look_up_codes(self, codes: Codes) -> tuple[IntArray, IntArray]:
        """Return, for each hit, its index in `codes` and the anchor's index in the concatenated codes."""
        # Sorted queries make the binary searches several times faster, through the processor's cache.
        order = codes.argsort()
        first, last = (np.searchsorted(self._anchor_codes, codes[order], side) for side in ("left", "right"))
        counts = np.minimum(last - first, MAX_HITS_PER_CODE)
        ranks = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        return order.repeat(counts), self._anchor_positions[first.repeat(counts) + ranks]


def measure_evidence(utterance_codes: Codes, recording_codes: Codes, start_hop: int) -> int:
    """Return the highest evidence of any run of frames, if the utterance starts at `start_hop`."""
    utterance_codes = utterance_codes[max(0, -start_hop) :]
    recording_codes = recording_codes[max(0, start_hop) :][: len(utterance_codes)]
    evidence = _compute_frame_evidence(utterance_codes[: len(recording_codes)], recording_codes)
    totals = np.cumsum(np.append(0, evidence))
    return int((totals - np.minimum.accumulate(totals)).max())


def _compute_frame_evidence(codes: Codes, other_codes: Codes) -> IntArray:
    """Digital silence is alike in all recordings, so it counts as unrelated."""
    bit_errors = np.where(codes == 0, CODE_BITS // 2, np.bitwise_count(codes ^ other_codes))
    return NEUTRAL_BIT_ERRORS - bit_errors.astype(np.int64)


def _invert_weak_bits(codes: Codes, weak_bits: Codes) -> Codes:
    """Return (T, 2 ** WEAK_BIT_COUNT): each code with every subset of its weak bits inverted."""
    variants = codes[:, None]
    for _ in range(WEAK_BIT_COUNT):
        higher_bits = weak_bits & (weak_bits - 1)
        variants = np.hstack([variants, variants ^ (weak_bits ^ higher_bits)[:, None]])
        weak_bits = higher_bits
    return variants
