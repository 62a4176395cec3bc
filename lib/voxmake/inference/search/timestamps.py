"""Locates the tokens of a batch of hypotheses in time, along their best CTC paths."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.inference.search.hypothesis import TokenSpan
from voxmake.models.nn.asr_model import BLANK

# Keeps cumulative sums finite.
MIN_LOG_PROB = -1e4


def align_tokens(
    log_probs: Tensor, lengths: Tensor, token_lists: Sequence[list[int]]
) -> list[list[TokenSpan]]:
    """Force-align each utterance's tokens to `log_probs` (B, T, V), on the device that holds those.

    A token's confidence is its probability at its best frame.
    """
    max_token_count, device = max(map(len, token_lists)), log_probs.device
    if not max_token_count:
        return [[] for _ in token_lists]
    padded = [tokens + [BLANK] * (max_token_count - len(tokens)) for tokens in token_lists]
    labels = torch.tensor(padded, device=device).T  # (L, B)
    emissions = log_probs.mT[torch.arange(len(padded), device=device), labels]  # (L, B, T)
    first_frames, last_frames = _find_best_spans(emissions, log_probs[..., BLANK], labels, lengths)
    frames = torch.arange(log_probs.size(1), device=device)
    is_outside = (frames < first_frames) | (frames > last_frames)
    confidences = emissions.masked_fill(is_outside, -torch.inf).amax(-1, keepdim=True).exp()
    columns = (column[..., 0].T.tolist() for column in (first_frames, last_frames, confidences))
    return [
        list(map(TokenSpan, row_first_frames[: len(tokens)], row_last_frames, row_confidences))
        if _count_required_frames(tokens) <= frame_count
        else _spread_evenly(len(tokens), frame_count)
        for tokens, frame_count, row_first_frames, row_last_frames, row_confidences in zip(
            token_lists, lengths.tolist(), *columns, strict=True
        )
    ]


def _find_best_spans(
    emissions: Tensor, blank_log_probs: Tensor, labels: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """The first and the last frame, each (L, B, 1), of every label on the Viterbi path.

    Scores are relative to the all-blank path, so a blank adds 0. The recursion over frames is then two
    cumulative maxima for each label, and the loop runs over labels, which are far fewer than frames.
    """
    gains = emissions.clamp(min=MIN_LOG_PROB).double() - blank_log_probs.clamp(min=MIN_LOG_PROB)
    cumulative_gains = gains.cumsum(-1)
    entry_offsets = gains.sub_(cumulative_gains)
    # From the previous label's last frame to this one's first. A repeated label needs a blank between.
    min_gaps = F.pad(1 + (labels[1:] == labels[:-1]), (0, 0, 1, 0))[..., None]
    previous_frames = torch.arange(gains.size(-1), device=gains.device) - min_gaps
    entry_offsets.masked_fill_(previous_frames < 0, -torch.inf)
    previous_frames.clamp_(min=0)

    # best_scores[b, t] is the best score of the labels so far, if they all end by frame t.
    best_scores, backpointers = torch.zeros_like(gains[0]), []
    for previous, offsets, cumulative in zip(previous_frames, entry_offsets, cumulative_gains, strict=True):
        entry_scores, first_by_last = best_scores.gather(1, previous).add_(offsets).cummax(1)
        best_scores, last_by_limit = entry_scores.add_(cumulative).cummax(1)
        backpointers.append((first_by_last, last_by_limit))

    limits, first_frames, last_frames = lengths[:, None] - 1, [], []
    is_label = (labels != BLANK)[..., None]
    for index, (first_by_last, last_by_limit) in reversed(list(enumerate(backpointers))):
        last_frames.append(last_by_limit.gather(1, limits))
        first_frames.append(first_by_last.gather(1, last_frames[-1]))
        limits = previous_frames[index].gather(1, first_frames[-1]).where(is_label[index], limits)
    return torch.stack(first_frames[::-1]), torch.stack(last_frames[::-1])


def _count_required_frames(tokens: list[int]) -> int:
    return len(tokens) + sum(first == second for first, second in itertools.pairwise(tokens))


def _spread_evenly(token_count: int, frame_count: int) -> list[TokenSpan]:
    """For a hypothesis with no CTC path, which only a search with `ctc_weight=0` can give."""
    frames = (index * frame_count // token_count for index in range(token_count))
    return [TokenSpan(frame, frame, 0.0) for frame in frames]
