"""Holds out part of a training set, for a corpus that has no validation set.

A selection depends on hashes of the speakers, the audio and the text, and not on the row order.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from voxmake.data.text_leakage import is_long_sentence
from voxmake.utils.errors import UserError

VALIDATION_FRACTION = 0.05
MIN_UTTERANCES, MAX_UTTERANCES = 3, 2000
# Without `group_validation`, speakers are held out only if there are this many.
MIN_SPEAKERS = 20

# Tuning a few search weights needs about 1,500 words. Durations stand for words, as not every script marks
# them, and a small corpus gives up to MAX_TARGET_FRACTION of its audio to approach this one.
TUNING_DURATION_S = 600
MAX_TARGET_FRACTION = 0.08
# Whole groups may exceed the target up to this fraction, so one of ten speakers can always be held out.
MAX_FRACTION = 0.1
# Training keeps the rest of the groups, however small they are, because it needs their variety.
MAX_GROUP_FRACTION = 0.25
# The error rate of a single speaker says little about that of other speakers.
PREFERRED_GROUP_COUNT = 3
# Fewer distinct sentences are a closed set, such as commands, and training needs each of them.
MIN_OPEN_SENTENCES = 200

# The column of both partitions' manifests that has `GroupedSelection.unit`.
HELD_OUT_COLUMN = "held_out"
# The column of both that has the result of `find_shared_prompts`.
SHARED_PROMPT_COLUMN = "shared_prompt"
# Fewer utterances tune the search worse than those whose text the language model has seen.
MIN_TUNING_UTTERANCES = 20


class GroupedSelection(NamedTuple):
    is_held_out: pd.Series
    unit: Literal["speakers", "recordings", "utterances"]  # what the two partitions do not share


def select_validation_rows(manifest: pd.DataFrame) -> pd.Series:
    """Return a boolean mask, for a recipe without `group_validation`."""
    speakers = manifest["speaker"]
    groups_by_speaker = speakers[speakers != ""].nunique() >= MIN_SPEAKERS
    groups = speakers.where((speakers != "") & groups_by_speaker, manifest["digest"])
    return _select_in_hash_order(groups, VALIDATION_FRACTION)


def select_validation_groups(
    manifest: pd.DataFrame, recordings: pd.Series, sample_rate: int
) -> GroupedSelection:
    """Hold out whole speakers if they fit the limits, or else whole recordings, or else utterances.

    `recordings` has the index of `manifest`, and identifies the file that each utterance is cut from.
    """
    sample_counts = manifest["samples"]
    tuning_fraction = TUNING_DURATION_S * sample_rate / sample_counts.sum()
    target_fraction = min(
        max(VALIDATION_FRACTION, min(tuning_fraction, MAX_TARGET_FRACTION)), MAX_UTTERANCES / len(manifest)
    )
    if (mask := _select_whole_groups(manifest["speaker"], sample_counts, target_fraction)).any():
        return GroupedSelection(mask, "speakers")
    if (mask := _select_whole_groups(recordings, sample_counts, target_fraction)).any():
        return GroupedSelection(mask, "recordings")
    return GroupedSelection(_select_in_hash_order(_group_by_prompt(manifest), target_fraction), "utterances")


def find_shared_prompts(texts: pd.Series, is_held_out: pd.Series) -> pd.Series:
    """Return the text of each held-out row whose prompt is also in training, and "" for any other row."""
    is_shared = is_held_out & texts.isin(_list_prompts(texts)) & texts.isin(texts[~is_held_out])
    return texts.where(is_shared, "")


def select_tuning_rows(manifest: pa.Table) -> pa.Table:
    """Omit the shared prompts, if enough rows remain. They would favour too high a language model weight."""
    if SHARED_PROMPT_COLUMN not in manifest.column_names:
        return manifest
    rows = manifest.filter(pc.field(SHARED_PROMPT_COLUMN) == "")
    return rows if len(rows) >= MIN_TUNING_UTTERANCES else manifest


def _select_whole_groups(groups: pd.Series, sample_counts: pd.Series, target_fraction: float) -> pd.Series:
    """Return a mask of groups with about `target_fraction` of the audio. It is all false if none fit.

    A row whose group is "" is never selected.
    """
    named_groups = groups[groups != ""]
    fractions = _sort_by_hash(sample_counts.groupby(named_groups).sum() / sample_counts.sum())
    max_count = int(MAX_GROUP_FRACTION * len(fractions))
    # Kaldi's data directories make each utterance its own speaker if the speakers are unknown.
    if not max_count or named_groups.is_unique:
        return groups.isin([])
    # Groups of any size in this range are equally preferred, and the others by their distance from it.
    preferred_range = target_fraction / max_count, target_fraction / min(max_count, PREFERRED_GROUP_COUNT)
    distances = np.abs(np.log(fractions / fractions.clip(*preferred_range)))
    selected: list[str] = []
    total, min_total = 0.0, target_fraction / 2
    for group, fraction in fractions.iloc[np.argsort(distances, kind="stable")].items():
        is_needed = total < min_total or total + fraction / 2 < target_fraction
        if is_needed and total + fraction <= MAX_FRACTION and len(selected) < max_count:
            selected.append(group)
            total += fraction
    return groups.isin(selected if total >= min_total else [])


def _group_by_prompt(manifest: pd.DataFrame) -> pd.Series:
    """Group the copies of one waveform, and the readings of one long sentence."""
    digests = manifest["digest"]
    # Copies of a waveform stay together even if their transcripts differ.
    texts = manifest["text"].groupby(digests).transform("min")
    return texts.where(texts.isin(_list_prompts(texts)), digests)


def _list_prompts(texts: pd.Series) -> list[str]:
    """List the long sentences that recur, unless `texts` are a closed set."""
    if texts.nunique() < MIN_OPEN_SENTENCES:
        return []
    return list(filter(is_long_sentence, texts[texts.duplicated()].unique()))


def _select_in_hash_order(groups: pd.Series, target_fraction: float) -> pd.Series:
    """Return a mask of groups with about `target_fraction` of the rows."""
    group_sizes = groups.value_counts()
    if len(group_sizes) < 2:
        raise UserError(
            "The training split has one usable recording, and validation needs another. Add more."
        )
    min_count = min(MIN_UTTERANCES, len(groups) // 4)
    target_count = min(MAX_UTTERANCES, max(math.ceil(target_fraction * len(groups)), min_count))
    # A group with a large fraction of the utterances stays in training.
    group_sizes = _sort_by_hash(group_sizes[group_sizes <= max(2 * target_count, group_sizes.min())])
    return groups.isin(group_sizes.index[group_sizes.cumsum() - group_sizes < target_count])


def _sort_by_hash(values: pd.Series) -> pd.Series:
    """Shuffle `values` by a hash of their index."""
    return values.iloc[pd.util.hash_array(values.index.to_numpy(object)).argsort(kind="stable")]
