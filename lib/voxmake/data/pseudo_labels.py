"""The files of pseudo-labelling, and the choice of the model-labelled segments that a round trains on."""

import pandas as pd

# Every label of one round, with its confidence and whether it `is_kept`.
LABELS_FILE = "pseudo_labels.parquet"
# The name of `corpus.unlabeled` in data.tsv and rejected.tsv.
UNLABELED_SPLIT = "unlabeled"
# Values of the `label_source` column.
TRANSCRIBED = "transcribed"
MODEL_LABELLED = "model-labelled"
# Keeps the ids of a training manifest distinct, and marks model-labelled utterances in messages.
ID_PREFIX = f"{MODEL_LABELLED}_"


def format_segment_id(recording_id: str, start_s: float) -> str:
    return f"{recording_id}-{round(1000 * start_s):08d}"


def get_recording_id(segment_id: str) -> str:
    """Invert `format_segment_id`."""
    return segment_id.rpartition("-")[0]


def select_confident(labels: pd.DataFrame, fraction: float) -> pd.Series:
    """Return a mask of the most confident `labels`, which have `fraction` of the duration that has words.

    Of segments with the same samples, only one counts. The result does not depend on ids or on row order.
    """
    candidates = labels[labels["text"] != ""].sort_values(["confidence", "digest"], ascending=[False, True])
    sample_counts = candidates.drop_duplicates("digest")["samples"]
    is_kept = sample_counts.cumsum() - sample_counts < fraction * sample_counts.sum()
    return is_kept.reindex(labels.index, fill_value=False)


def compute_sampling_weight(
    transcribed_length: int, model_labelled_length: int, min_transcribed: float
) -> float:
    """Return how often a model-labelled utterance is drawn in an epoch that has each transcribed one once.

    The lengths are the total durations of the two sets. At least the fraction `min_transcribed` of the
    epoch's audio is then transcribed.
    """
    if not (min_transcribed and model_labelled_length):
        return 1.0
    return min(1.0, transcribed_length * (1 / min_transcribed - 1) / model_labelled_length)
