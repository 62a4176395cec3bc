"""Times Whisper's words by dynamic time warping (DTW) of its cross-attention.

DTW gives every frame to some token, so voice activity detection then removes the pauses from the words.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from voxmake.audio import vad
from voxmake.data.utterances import Waveform
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.precision import autocast
from voxmake.inference.segmentation import ACTIVE_PROBABILITY, FrameRange, find_runs
from voxmake.inference.transcript import Word, find_word_ranges, make_words
from voxmake.inference.whisper.search import TextHypothesis

MEDIAN_RADIUS_FRAMES = 3
MIN_DEVIATION = 1e-12


def time_words(
    loaded: LoadedModel, hypothesis: TextHypothesis, encoded: Tensor, waveform: Waveform, start_s: float
) -> list[Word]:
    """`encoded` (T, d_model) is the encoder's output for `waveform`, which starts at `start_s`."""
    model, tokenizer, tokens = loaded.model, loaded.bundle.tokenizer, hypothesis.tokens
    assert model.whisper
    duration_s, frame_s = len(waveform) / model.sample_rate, loaded.frame_s
    frame_count = math.ceil(len(waveform) / model.settings.framing.samples_per_frame)
    inputs = torch.tensor([hypothesis.prefix + tokens], device=encoded.device)
    with autocast(model.device, loaded.precision):
        (scores,) = model.whisper.compute_alignment_scores(inputs, encoded[None])
    # The decoder attends to a token's audio at the position that predicts it. The last predicts the end.
    scores = scores[:, -len(tokens) - 1 :, :frame_count]
    first_frames = find_first_frames(_compute_similarities(scores.float()).double().cpu().numpy())

    vad_indices = ((np.arange(frame_count) + 0.5) * frame_s / vad.FRAME_S).astype(np.int64)
    probabilities = vad.compute_speech_probabilities(waveform, model.sample_rate)
    is_speech = probabilities.take(vad_indices, mode="clip") > ACTIVE_PROBABILITY
    speech_runs, end_frame = find_runs(is_speech), 0
    words: list[Word] = []
    for start, stop in find_word_ranges(tokenizer, tokens):
        # A word takes the speech that the previous word has left, as its first token is often late.
        run_start, run_end = _select_run(speech_runs, first_frames[start], first_frames[stop])
        start_frame, end_frame = max(run_start, end_frame), min(run_end, first_frames[stop])
        word_start_s, word_end_s = (
            start_s + min(frame * frame_s, duration_s) for frame in (start_frame, end_frame)
        )
        confidence = math.exp(sum(hypothesis.log_probs[start:stop]))
        words += make_words(tokenizer.decode(tokens[start:stop]), word_start_s, word_end_s, confidence)
    return words


def find_first_frames(similarities: NDArray[np.float64]) -> list[int]:
    """Return each token's first frame on the monotonic path of greatest sum through `similarities` (L, T).

    The path joins the first cell and the last, by steps of one token, one frame, or both.
    """
    token_count, frame_count = similarities.shape
    # Column t + 1 is the best sum of a path that ends at frame t, and row 0 precedes the first token.
    totals = np.full((token_count + 1, frame_count + 1), -np.inf)
    totals[0, 0] = 0.0
    # For a path that enters a token at a frame: its sum, less the token's similarities before that frame.
    entry_scores = np.empty_like(similarities)
    for index, row in enumerate(similarities):
        cumulative = row.cumsum()
        entry_scores[index] = np.maximum(totals[index, :-1], totals[index, 1:]) - (cumulative - row)
        totals[index + 1, 1:] = np.maximum.accumulate(entry_scores[index]) + cumulative
    first_frames, last_frame = [], frame_count - 1
    for index in reversed(range(token_count)):
        frame = int(entry_scores[index, : last_frame + 1].argmax())
        first_frames.append(frame)
        last_frame = frame - int(totals[index, frame] > totals[index, frame + 1])
    return first_frames[::-1]


def _compute_similarities(scores: Tensor) -> Tensor:
    """Map attention logits (heads, L, T) to (L, T): each token's attention relative to the others'."""
    weights = scores.softmax(-1)
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    standardized = (weights - mean) / deviation.clamp(min=MIN_DEVIATION)
    padded = F.pad(standardized, (MEDIAN_RADIUS_FRAMES, MEDIAN_RADIUS_FRAMES), mode="replicate")
    return padded.unfold(-1, 2 * MEDIAN_RADIUS_FRAMES + 1, 1).median(-1).values.mean(0)


def _select_run(speech_runs: list[FrameRange], start: int, end: int) -> FrameRange:
    """Return the run that overlaps most with the frames from `start` to `end`, or else those frames."""
    overlaps = {
        run: min(end, run[1]) - max(start, run[0]) for run in speech_runs if run[0] < end and start < run[1]
    }
    return max(overlaps, key=overlaps.__getitem__, default=(start, end))
