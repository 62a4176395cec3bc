"""Groups a test set's utterances into the clusters that intervals and tests treat as independent."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

# With fewer clusters, a two-sided sign-flip test cannot give p < 0.05.
MIN_CLUSTERS_FOR_SIGNIFICANCE = 6
ID_SEPARATOR_PATTERN = re.compile(r"[-_./ ]")
MAX_ID_FIELDS = 8
# A part of the ids is taken for the speaker if this fraction of utterances shares its value with another.
MIN_SHARED_FRACTION = 0.75


class Clusters(NamedTuple):
    """An utterance of unknown speaker is its own cluster, as is each utterance of a single-speaker set."""

    indices: np.ndarray  # (N,) each utterance's cluster, numbered independently of the utterances' order
    size: int  # the number of clusters
    description: str  # a sentence for the notes beside the scores

    @classmethod
    def from_speakers(cls, utterance_ids: Sequence[str], speakers: Sequence[str]) -> Self:
        """If every speaker is empty, they are inferred from `utterance_ids`."""
        source = ""
        if not any(speakers):
            speakers = infer_speakers(utterance_ids)
            source = ", inferred from the ids,"
        if len(set(speakers)) <= 1:
            reason = "There is one speaker" if any(speakers) else "The speakers are unknown"
            description = (
                f"{reason}, so intervals and tests resample utterances, and hold for no new speaker."
            )
            return cls.from_utterances(utterance_ids)._replace(description=description)
        labels = [
            (speaker, "" if speaker else key) for key, speaker in zip(utterance_ids, speakers, strict=True)
        ]
        index_by_label = {label: index for index, label in enumerate(sorted(set(labels)))}
        size = len(index_by_label)
        description = f"The {size} speakers{source} are the unit that intervals and tests resample."
        return cls(np.array([index_by_label[label] for label in labels]), size, description)

    @classmethod
    def from_utterances(cls, utterance_ids: Sequence[str]) -> Self:
        ranks = np.argsort(sorted(range(len(utterance_ids)), key=utterance_ids.__getitem__))
        return cls(ranks, len(ranks), "Intervals and tests resample utterances, and hold for no new speaker.")

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Map each utterance's value (N,) to each cluster's total (size,)."""
        return np.bincount(self.indices, values, self.size)


def infer_speakers(utterance_ids: Sequence[str]) -> list[str]:
    """Return the part of each id that appears to name its speaker, or empty strings if no part does.

    A prefix is preferred, as in Kaldi, sclite and LibriSpeech. AN4 and Kathbath use an inner field. The last
    field is taken for the utterance's number.
    """
    id_fields = [ID_SEPARATOR_PATTERN.split(key, MAX_ID_FIELDS)[:-1] for key in utterance_ids]
    field_count = max(map(len, id_fields), default=0)
    best = [""] * len(utterance_ids)
    for length in range(1, field_count + 1):
        prefixes = ["-".join(fields[:length]) for fields in id_fields]
        if not _is_grouping(prefixes):
            break
        # A prefix with few values may be a sex or a corpus, so a longer one is tried.
        best = prefixes
        if len(set(best)) >= MIN_CLUSTERS_FOR_SIGNIFICANCE:
            break
    if len(set(best)) > 1:
        return best
    for index in range(1, field_count):
        values = ["".join(fields[index : index + 1]) for fields in id_fields]
        if len(set(values)) > 1 and _is_grouping(values):
            return values
    # Many speakers may have a single utterance.
    first_fields = ["".join(fields[:1]) for fields in id_fields]
    return first_fields if 1 < len(set(first_fields)) < len(first_fields) else [""] * len(utterance_ids)


def _is_grouping(labels: list[str]) -> bool:
    shared_count = sum(count for count in Counter(labels).values() if count > 1)
    return shared_count >= MIN_SHARED_FRACTION * len(labels)
