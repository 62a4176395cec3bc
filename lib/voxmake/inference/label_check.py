"""Scores the mismatch between each reference text and its audio, to find wrong labels in a corpus."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from voxmake.config.decoding import DecodeSettings
from voxmake.data.utterances import Column, UtteranceSet
from voxmake.inference.chunking import create_chunker
from voxmake.inference.encoder_outputs import EncodedBatch, iter_chunk_results, iter_encoder_outputs
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.search.greedy import MASKED_LOG_PROB, greedy_search
from voxmake.models.nn.asr_model import BLANK


class LabelScore(NamedTuple):
    row: int  # the index in the `UtteranceSet`
    # The reference's CTC loss minus that of the greedy `hypothesis`, in nats per token and at least 0.
    # It is infinite if the audio has too few frames for the reference.
    score: float
    hypothesis: str


@torch.inference_mode()
def iter_label_scores(
    loaded: LoadedModel, utterances: UtteranceSet, references: Column
) -> Iterator[LabelScore]:
    """Yield one score for each utterance, in any order."""
    tokenizer = loaded.bundle.tokenizer
    chunker = create_chunker(loaded.model, DecodeSettings(search="greedy"), loaded.create_prompt())
    with closing(
        iter_encoder_outputs(utterances, chunker, EncodedBatch.split_rows, loaded.precision)
    ) as outputs:
        for chunk, encoded in iter_chunk_results(outputs):
            row = chunk.position
            if encoded is None:
                yield LabelScore(row, math.inf, "")
                continue
            log_probs = loaded.compute_log_probs(encoded)
            if loaded.is_multitask:
                # The references have no special tokens.
                _merge_into_blank(log_probs, list(tokenizer.symbols.values()))
            (reference,) = tokenizer.encode([references[row]])
            (hypothesis,) = greedy_search(
                log_probs[None], torch.tensor([len(log_probs)], device=log_probs.device)
            )
            excess_loss = max(
                0.0, _compute_ctc_loss(log_probs, reference) - _compute_ctc_loss(log_probs, hypothesis)
            )
            token_count = max(1, len(reference), len(hypothesis))
            yield LabelScore(row, excess_loss / token_count, " ".join(tokenizer.decode(hypothesis).split()))


def _merge_into_blank(log_probs: Tensor, tokens: list[int]) -> None:
    """Move the probability of `tokens` to the blank, in place."""
    columns = [BLANK, *tokens]
    blank_log_probs = log_probs[..., columns].logsumexp(-1)
    log_probs[..., columns] = MASKED_LOG_PROB
    log_probs[..., BLANK] = blank_log_probs


def _compute_ctc_loss(log_probs: Tensor, tokens: list[int]) -> float:
    labels = torch.tensor(tokens, dtype=torch.long, device=log_probs.device)
    return F.ctc_loss(log_probs, labels, [len(log_probs)], [len(tokens)], BLANK, "sum").item()  # type: ignore[arg-type]
