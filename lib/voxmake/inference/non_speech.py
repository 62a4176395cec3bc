"""Suppresses the words that a model invents for noise and music.

Per-utterance normalization gives any sound the level of speech, and a small model then emits a few tokens
with high probability. So where voice activity detection finds no speech, only a long run of confident tokens
overrules it.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from voxmake.inference.chunking import Chunk
from voxmake.inference.search.greedy import BestPath, find_best_paths
from voxmake.models.nn.asr_model import BLANK

log = logging.getLogger(__name__)

# Each token adds its confidence minus NEUTRAL_CONFIDENCE to the evidence. So MIN_EVIDENCE takes 7 certain
# tokens, or 20 with a confidence of 0.9.
NEUTRAL_CONFIDENCE = 0.85
MIN_EVIDENCE = 1.0
# For alignment: the probability that a chunk holds speech, if neither the detector nor the model finds any.
MISSED_SPEECH_PROBABILITY = 0.01


def find_speech_rows(chunks: Sequence[Chunk], log_probs: Tensor, lengths: Tensor) -> list[int]:
    """The rows of `log_probs` (B, T, V) in which the detector or the model finds speech."""
    if all(chunk.has_speech for chunk in chunks):
        return list(range(len(chunks)))
    paths = find_best_paths(log_probs, lengths)
    return [row for row, path in enumerate(paths) if chunks[row].has_speech or is_recognized(path)]


def is_recognized(path: BestPath) -> bool:
    """True also if `path` has a NaN, so that the search reports it."""
    evidence = sum(span.confidence - NEUTRAL_CONFIDENCE for span in path.to_spans())
    return evidence >= MIN_EVIDENCE or bool(np.isnan(path.log_probs).any())


def attenuate_invented_tokens(log_probs: Tensor) -> Tensor:
    """Favour the blank in `log_probs` (T, V) of a chunk with no detected speech, unless it is recognized.

    The tokens stay possible, so that a line that the detector missed can still be aligned.
    """
    if is_recognized(find_best_paths(log_probs[None], torch.tensor([len(log_probs)]))[0]):
        return log_probs
    attenuated = log_probs + math.log(MISSED_SPEECH_PROBABILITY)
    attenuated[:, BLANK] = (attenuated[:, BLANK].exp() + 1 - MISSED_SPEECH_PROBABILITY).log()
    return attenuated


def warn_no_speech(recording_id: str) -> None:
    log.warning(
        "No speech was detected in %s, so its transcript is empty. "
        "To decode it regardless, use --no-vad, or vad=False in Python.",
        recording_id,
    )
