"""Tokenizes a manifest, and finds the utterances that a model cannot learn."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from voxmake.config.model import Framing, ModelSettings
from voxmake.config.whisper import WHISPER_WINDOW_S
from voxmake.data.manifest import ROW_CHUNK_SIZE, Rejection
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer

LABELS_TYPE = pa.large_list(pa.int32())


def add_labels(manifest: pa.Table, tokenizer: Tokenizer) -> pa.Table:
    """Append the column `labels`, with the token ids of `text`."""
    chunks = manifest.select(["text"]).to_batches(ROW_CHUNK_SIZE)
    labels = [pa.array(tokenizer.encode(chunk["text"].to_pylist()), LABELS_TYPE) for chunk in chunks]
    return manifest.append_column("labels", pa.chunked_array(labels, LABELS_TYPE))


def count_min_ctc_frames(labels: pa.Array) -> NDArray[np.int64]:
    """For each list of labels, count one frame per label and one for the blank between repeated labels."""
    tokens, rows = pc.list_flatten(labels).to_numpy(), pc.list_parent_indices(labels).to_numpy()
    rows_of_repeats = rows[1:][(tokens[1:] == tokens[:-1]) & (rows[1:] == rows[:-1])]
    return pc.list_value_length(labels).to_numpy() + np.bincount(rows_of_repeats, minlength=len(labels))


def count_available_frames(
    sample_counts: NDArray[np.int64], framing: Framing, max_speed: float, time_stretch: float
) -> NDArray[np.int64]:
    """Count each utterance's encoder frames, after the augmentation that shortens it the most."""
    feature_frames = framing.count_feature_frames(np.ceil(sample_counts / max_speed).astype(np.int64))
    feature_frames = np.floor(feature_frames * (1 - time_stretch)).astype(np.int64)
    return framing.resample_length(feature_frames).clip(min=0)


def find_oov_utterances(manifest: pa.Table, tokenizer: Tokenizer) -> list[Rejection]:
    """Find the rows with out-of-vocabulary text, which would teach a model to output the unknown token."""
    rejections = []
    hint = "Match the model's case and script, or set `tokens` to train a new vocabulary."
    for chunk in manifest.to_batches(ROW_CHUNK_SIZE):
        is_unknown = pc.equal(pc.list_flatten(chunk["labels"]), UNKNOWN_ID)
        for row in chunk.take(
            pc.list_parent_indices(chunk["labels"]).filter(is_unknown).unique()
        ).to_pylist():
            tokens = zip(tokenizer.encode_as_pieces(row["text"]), row["labels"], strict=True)
            unknown = " ".join(dict.fromkeys(token for token, token_id in tokens if token_id == UNKNOWN_ID))
            rejections.append(
                Rejection(row["id"], row["where"], f"the model has no token for {unknown}", hint)
            )
    return rejections


def find_too_short_for_ctc(
    manifest: pa.Table, framing: Framing, max_speed: float, time_stretch: float
) -> list[Rejection]:
    """Find the rows with too few encoder frames for their labels, after the most shortening augmentation."""
    rejections = []
    hint = "Check that the text belongs to the audio, or use larger tokens."
    for chunk in manifest.to_batches(ROW_CHUNK_SIZE):
        available = count_available_frames(chunk["samples"].to_numpy(), framing, max_speed, time_stretch)
        required = count_min_ctc_frames(chunk["labels"])
        for row in np.flatnonzero(required > available):
            label_count = len(chunk["labels"][row])
            reason = (
                f"its {label_count} labels need {required[row]} frames, and its audio gives {available[row]}"
            )
            rejections.append(Rejection(chunk["id"][row].as_py(), chunk["where"][row].as_py(), reason, hint))
    return rejections


def find_too_long_for_whisper(
    manifest: pa.Table, model: ModelSettings, min_speed: float, time_stretch: float
) -> list[Rejection]:
    """Find the rows whose labels exceed the decoder's context, or whose slowest audio exceeds the window."""
    assert model.whisper
    max_label_count = model.whisper.max_label_count
    label_counts = pc.list_value_length(manifest["labels"]).to_numpy()
    durations_s = manifest["samples"].to_numpy() / model.frontend.sample_rate * (1 + time_stretch) / min_speed
    rejections = []
    for row in np.flatnonzero((label_counts > max_label_count) | (durations_s > WHISPER_WINDOW_S)):
        if label_counts[row] > max_label_count:
            reason = f"its text has {label_counts[row]} tokens, and Whisper takes {max_label_count}"
        else:
            reason = (
                f"it lasts up to {durations_s[row]:.1f} s in training, and Whisper takes {WHISPER_WINDOW_S} s"
            )
        rejections.append(
            Rejection(manifest["id"][row].as_py(), manifest["where"][row].as_py(), reason, "Split it.")
        )
    return rejections
