"""Extends a training set with utterances joined by gaps, and with non-speech that has no labels.

These composites are ordinary members of the set. Their lengths are known in advance and their samples depend
only on the seed, so batching, the feature cache and resuming need no knowledge of them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmake.config.training import AugmentSettings
from voxmake.data.non_speech import measure_level_db, scale_to_level, synthesize_non_speech
from voxmake.data.utterances import UtteranceSet, Waveform

# A small corpus gets this many composites of each kind, drawn less often, so that it cannot memorize them.
MIN_COMPOSITE_COUNT = 100
MAX_MEMBER_COUNT = 3
# The shortest gap gives CTC the frames for a word separator and a blank.
GAP_S_RANGE = (0.2, 1.5)
MEMBER_GAIN_DB_RANGE = (-3.0, 3.0)
# Relative to the speech: the level of a sound in the gaps alone, and of one that continues under the speech.
GAP_DB_RANGE = (-50.0, -5.0)
BACKGROUND_DB_RANGE = (-18.0, 0.0)
# Without enough speech in loud noise, the non-speech examples would teach a model to output nothing for it.
BACKGROUND_PROBABILITY = 0.6
# The level of a composite without speech, relative to full scale.
NON_SPEECH_DB_RANGE = (-70.0, -15.0)
# The probability that all gaps of a composite are digital silence, with and without speech.
SILENT_GAPS_PROBABILITY, SILENT_NON_SPEECH_PROBABILITY = 0.25, 0.05


class _Layout(NamedTuple):
    members: list[int]  # indices of the utterances, in order; empty for non-speech
    gap_lengths: list[int]  # samples before each member, and after the last
    weight: float  # the expected number of draws in one iteration over the set


@dataclass(frozen=True)
class _ComputedColumn:
    compute_value: Callable[[int], Any]

    def __getitem__(self, index: int) -> Any:
        return self.compute_value(index)


def add_composites(
    utterances: UtteranceSet, augment: AugmentSettings, sample_rate: int, seed: int
) -> UtteranceSet:
    """Return `utterances`, followed by the composites of `augment.gaps` and `augment.non_speech`."""
    if not augment.adds_composites:
        return utterances
    weights = np.ones(len(utterances), np.float32) if utterances.weights is None else utterances.weights
    draw_count, rng = float(weights.sum()), np.random.default_rng(seed)
    layouts = [
        *_sample_joined_layouts(utterances, weights, augment.gaps * draw_count, sample_rate, rng),
        *_sample_non_speech_layouts(utterances, augment.non_speech * draw_count, rng),
    ]
    composer = _Composer(utterances, layouts, sample_rate, seed)
    return replace(
        utterances,
        ids=_ComputedColumn(composer.get_id),
        sample_counts=np.append(utterances.sample_counts, list(map(composer.count_samples, layouts))),
        read_waveforms=composer.read_waveforms,
        labels=_ComputedColumn(composer.get_labels),
        label_counts=np.append(utterances.label_counts, list(map(composer.count_labels, layouts))),
        weights=np.append(weights, np.array([layout.weight for layout in layouts], np.float32)),
        composite_count=len(layouts),
    )


def _count_composites(draw_count: float) -> int:
    """Return how many distinct composites share `draw_count` draws in each iteration over the set."""
    return max(MIN_COMPOSITE_COUNT, math.ceil(draw_count)) if draw_count else 0


def _sample_joined_layouts(
    utterances: UtteranceSet,
    weights: NDArray[np.float32],
    draw_count: float,
    sample_rate: int,
    rng: np.random.Generator,
) -> list[_Layout]:
    """A layout's members are together no longer than the longest utterance, which bounds a step's memory."""
    count = _count_composites(draw_count)
    probabilities = weights / weights.sum(dtype=np.float64)
    candidates = rng.choice(len(utterances), (count, MAX_MEMBER_COUNT), p=probabilities)
    fitting_counts = (utterances.sample_counts[candidates].cumsum(1) <= utterances.sample_counts.max()).sum(1)
    member_counts = np.minimum(fitting_counts, rng.integers(1, MAX_MEMBER_COUNT + 1, count))
    gap_lengths = (rng.uniform(*GAP_S_RANGE, (count, MAX_MEMBER_COUNT + 1)) * sample_rate).astype(np.int64)
    return [
        _Layout(members[:member_count].tolist(), gaps[: member_count + 1].tolist(), draw_count / count)
        for members, gaps, member_count in zip(candidates, gap_lengths, member_counts, strict=True)
    ]


def _sample_non_speech_layouts(
    utterances: UtteranceSet, draw_count: float, rng: np.random.Generator
) -> list[_Layout]:
    """They have the lengths of random utterances, so that they share batches with speech."""
    lengths = rng.choice(utterances.sample_counts, _count_composites(draw_count)).tolist()
    return [_Layout([], [length], draw_count / len(lengths)) for length in lengths]


@dataclass(frozen=True)
class _Composer:
    """Reads the extended set, whose first indices are those of `source`."""

    source: UtteranceSet
    layouts: Sequence[_Layout]
    sample_rate: int
    seed: int

    def get_id(self, index: int) -> str:
        if index < len(self.source):
            return str(self.source.ids[index])
        return "+".join(map(self.get_id, self._get_layout(index).members)) or "(non-speech)"

    def get_labels(self, index: int) -> Sequence[int]:
        if index < len(self.source):
            return list(self.source.labels[index])
        separator = self.source.word_separator
        members = self._get_layout(index).members
        labels = [token for member in members for token in (*separator, *self.get_labels(member))]
        return labels[len(separator) :]

    def count_samples(self, layout: _Layout) -> int:
        return int(self.source.sample_counts[layout.members].sum()) + sum(layout.gap_lengths)

    def count_labels(self, layout: _Layout) -> int:
        separator_count = max(0, len(layout.members) - 1) * len(self.source.word_separator)
        return int(self.source.label_counts[layout.members].sum()) + separator_count

    def read_waveforms(self, indices: Sequence[int]) -> list[Waveform]:
        """Read all source utterances in one call, which can merge adjacent reads."""
        source_count = len(self.source)
        source_indices = [index for index in indices if index < source_count]
        waveforms = iter(self.source.read_waveforms(source_indices) if source_indices else ())
        return [next(waveforms) if index < source_count else self._compose(index) for index in indices]

    def _get_layout(self, index: int) -> _Layout:
        return self.layouts[index - len(self.source)]

    def _compose(self, index: int) -> Waveform:
        layout, rng = self._get_layout(index), np.random.default_rng([self.seed, index])
        sample_count = self.count_samples(layout)
        if not layout.members:
            level_db = rng.uniform(*NON_SPEECH_DB_RANGE)
            return self._sample_sound(sample_count, level_db, SILENT_NON_SPEECH_PROBABILITY, rng)
        members = self.source.read_waveforms(layout.members)
        speech_db = measure_level_db(members[0])
        has_background = rng.random() < BACKGROUND_PROBABILITY
        if has_background:
            waveform = self._sample_sound(sample_count, speech_db + rng.uniform(*BACKGROUND_DB_RANGE), 0, rng)
        else:
            level_db = speech_db + rng.uniform(*GAP_DB_RANGE)
            waveform = self._sample_sound(sample_count, level_db, SILENT_GAPS_PROBABILITY, rng)
        end = 0
        for member, gap_length in zip(members, layout.gap_lengths, strict=False):
            start, end = end + gap_length, end + gap_length + len(member)
            speech = scale_to_level(member, speech_db + rng.uniform(*MEMBER_GAIN_DB_RANGE))
            waveform[start:end] = waveform[start:end] + speech if has_background else speech
        return waveform

    def _sample_sound(
        self, sample_count: int, level_db: float, silence_probability: float, rng: np.random.Generator
    ) -> Waveform:
        if rng.random() < silence_probability:
            return np.zeros(sample_count, np.float32)
        return synthesize_non_speech(sample_count, self.sample_rate, level_db, rng)
