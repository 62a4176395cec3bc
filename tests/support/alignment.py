"""Recordings with stub posteriors, and an exhaustive search to check the aligner against."""

import functools
import itertools
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from voxmake.config.bundle import BundleSettings
from voxmake.inference.alignment import emissions, viterbi
from voxmake.inference.alignment.posteriors import ChunkLogProbs
from voxmake.inference.recognizer import Recognizer
from voxmake.models.bundle import Bundle
from voxmake.text.tokenizer import WORD_MARK, Tokenizer

from support.models import SAMPLE_RATE, TINY_MODEL, make_tiny_model

LETTER_TOKENIZER = Tokenizer.from_vocabulary([WORD_MARK, *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"], "char")
SETTINGS = BundleSettings(text={}, model=TINY_MODEL)
FRAME_S = 0.04
FIRST_FRAME_S = SETTINGS.model.framing.first_frame_offset / SAMPLE_RATE
CHUNK_FRAMES = 100


def make_frame_tokens(*events, tokenizer=LETTER_TOKENIZER):
    """The token in each frame. An event is seconds of silence, or a text with a blank between its tokens."""
    frame_tokens = []
    for event in events:
        if isinstance(event, str):
            for token in tokenizer.encode([event])[0]:
                frame_tokens += [token, 0]
            frame_tokens.pop()
        else:
            frame_tokens += [0] * round(event / FRAME_S)
    return frame_tokens


def make_peaked_log_probs(frame_tokens, tokenizer=LETTER_TOKENIZER):
    return (12.0 * torch.nn.functional.one_hot(torch.tensor(frame_tokens), len(tokenizer))).log_softmax(-1)


@dataclass
class StubRecording:
    tokenizer: Tokenizer
    waveform: np.ndarray
    log_probs: torch.Tensor  # (T, V)
    speech_times: list[tuple[float, float]]  # the start and end of each text among the events

    @classmethod
    def from_events(cls, *events, tokenizer=LETTER_TOKENIZER):
        """The events are as for `make_frame_tokens`. The waveform is noise that is louder during speech."""
        frame_counts = [len(make_frame_tokens(event, tokenizer=tokenizer)) for event in events]
        event_times = itertools.pairwise(FIRST_FRAME_S + FRAME_S * np.cumsum([0, *frame_counts]))
        speech_times = [
            times for event, times in zip(events, event_times, strict=True) if isinstance(event, str)
        ]
        sample_count = round((sum(frame_counts) + 1) * FRAME_S * SAMPLE_RATE)
        waveform = 0.001 * np.random.default_rng(0).standard_normal(sample_count)
        for start, end in speech_times:
            waveform[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)] *= 30
        log_probs = make_peaked_log_probs(make_frame_tokens(*events, tokenizer=tokenizer), tokenizer)
        return cls(tokenizer, waveform, log_probs, speech_times)

    def align(self, text):
        """`Recognizer.align`, with `log_probs` in place of the model's output."""
        chunks = [
            ChunkLogProbs(FIRST_FRAME_S + index * CHUNK_FRAMES * FRAME_S, log_probs)
            for index, log_probs in enumerate(self.log_probs.split(CHUNK_FRAMES))
        ]
        bundle = Bundle(SETTINGS, self.tokenizer, make_tiny_model(len(self.tokenizer)))
        with patch.object(emissions, "iter_log_probs", return_value=chunks):
            return Recognizer(bundle, torch.device("cpu")).align(self.waveform, text)


def search_exhaustively(log_probs, lines):
    """For the best path, and each that ties with it: every token's first frame, or None if it is skipped.

    A path assigns each frame to a gap, to a blank within a line, or to one of the tokens.
    """
    tokens = [(line_index, token) for line_index, line in enumerate(lines) for token in line]
    frame_count = len(log_probs)
    costs = (log_probs.max(1, keepdims=True) - log_probs).tolist()

    def compute_line_cost(frame, token):
        cost = costs[frame][token]
        excess = max(0, cost - viterbi.DAMPING_THRESHOLD)
        return cost - excess + viterbi.DAMPING_FACTOR * excess + viterbi.DURATION_COST * FRAME_S

    @functools.cache
    def compute_gap_cost(start, end):
        return sum(min(costs[frame][0], viterbi.UNTRANSCRIBED_COST) for frame in range(start, end))

    def iter_paths(remaining, next_frame, previous_line, previous_token):
        """Lines are skipped by a jump between gaps, which takes one frame."""
        line, token = tokens[remaining[0]] if remaining else (len(lines), None)
        has_jump = line > previous_line + 1
        jump_cost = viterbi.JUMP_COST if has_jump else 0
        if not remaining:
            if next_frame < frame_count or not has_jump:
                yield compute_gap_cost(next_frame, frame_count) + jump_cost, {}
            return
        earliest_start = next_frame + 1 if has_jump or token == previous_token else next_frame
        for start, end in itertools.combinations(range(earliest_start, frame_count + 1), 2):
            if line == previous_line:
                cost = sum(compute_line_cost(frame, 0) for frame in range(next_frame, start))
            else:
                cost = compute_gap_cost(next_frame, start)
            cost += jump_cost + sum(compute_line_cost(frame, token) for frame in range(start, end))
            for later_cost, start_frames in iter_paths(remaining[1:], end, line, token):
                yield cost + later_cost, {remaining[0]: start} | start_frames

    paths = []
    for is_spoken in itertools.product([False, True], repeat=len(lines)):
        spoken_tokens = [index for index, (line, _) in enumerate(tokens) if is_spoken[line]]
        skip_cost = viterbi.UNSPOKEN_COST * (len(tokens) - len(spoken_tokens))
        paths += [
            (cost + skip_cost, start_frames) for cost, start_frames in iter_paths(spoken_tokens, 0, -1, None)
        ]
    min_cost = min(cost for cost, _ in paths)
    return [
        [start_frames.get(index) for index in range(len(tokens))]
        for cost, start_frames in paths
        if cost < min_cost + 1e-3
    ]
