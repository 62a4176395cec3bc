"""From encoder output to hypotheses, by the search that the settings name."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from voxmake.config.decoding import DecodeSettings, Precision
from voxmake.data.utterances import UtteranceSet
from voxmake.inference.chunking import Chunk, create_chunker
from voxmake.inference.encoder_outputs import (
    EncodedBatch,
    iter_chunk_results,
    iter_encoder_outputs,
    restore_chunk_order,
)
from voxmake.inference.precision import autocast, check_scores
from voxmake.inference.search.beam_search import EncoderOutput, joint_search
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.search.greedy import BestPath, find_best_paths
from voxmake.inference.search.hypothesis import Hypothesis, TokenSpan
from voxmake.inference.search.timestamps import align_tokens
from voxmake.models.nn.asr_model import AsrModel
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)


class DecodeOptions(NamedTuple):
    """The outputs to compute."""

    nbest: int = 1
    with_spans: bool = False  # the frames of each token, for word times
    with_layers: bool = False  # the hypothesis of each intermediate CTC block


class DecodeResult(NamedTuple):
    hypotheses: list[Hypothesis]  # best first, and at least one
    spans: list[TokenSpan]  # of the best hypothesis's tokens, if requested


def check_search(model: AsrModel, settings: DecodeSettings) -> None:
    if model.whisper and settings.search != "greedy":
        raise UserError(f"The search is {settings.search}, but Whisper has only greedy search. Use that.")
    if settings.search == "joint" and settings.ctc_weight < 1 and model.decoder is None:
        raise UserError("Joint search needs a decoder, and this model has none. Use greedy or prefix search.")


def decode_utterances(
    model: AsrModel,
    utterances: UtteranceSet,
    settings: DecodeSettings,
    options: DecodeOptions | None = None,
    fusion: ShallowFusion | None = None,
    precision: Precision = "fp32",
) -> list[DecodeResult]:
    """Decode each utterance without chunking, on the device that holds `model`. The results are in order."""
    check_search(model, settings)

    def process_batch(batch: EncodedBatch) -> list[DecodeResult]:
        with autocast(model.device, precision):
            output = EncoderOutput(batch.encoded, model.compute_ctc_log_probs(batch.encoded), batch.lengths)
        return run_search(
            model, output, settings, options or DecodeOptions(), fusion or ShallowFusion(), precision
        )

    chunker = create_chunker(model, settings, prompt=None)
    outputs = iter_encoder_outputs(utterances, chunker, process_batch, precision)
    results = []
    for chunk, result in restore_chunk_order(iter_chunk_results(outputs)):
        if result is None:
            warn_too_short(chunk, model.sample_rate)
        results.append(result or DecodeResult([Hypothesis([], 0.0)], []))
    return results


def warn_too_short(chunk: Chunk, sample_rate: int) -> None:
    log.warning(
        "%s lasts %.0f ms, too short for one encoder frame. Its hypothesis is empty.",
        chunk.recording.id,
        1000 * chunk.sample_count / sample_rate,
    )


def run_search(
    model: AsrModel,
    encoder_output: EncoderOutput,
    settings: DecodeSettings,
    options: DecodeOptions,
    fusion: ShallowFusion,
    precision: Precision,
) -> list[DecodeResult]:
    """One result for each row of `encoder_output`. Raises UserError if a score is NaN."""
    _, log_probs, lengths = encoder_output
    if settings.search == "greedy":
        return decode_best_paths(find_best_paths(log_probs, lengths), options, precision)
    if frame_search := fusion.select_frame_search(settings):
        nbest_lists = frame_search.run(
            FrameCandidates.from_log_probs(log_probs, lengths), settings, options.nbest
        )
    else:
        with autocast(model.device, precision):
            nbest_lists = joint_search(model, encoder_output, settings, options.nbest, fusion)
    check_scores((hypotheses[0].score for hypotheses in nbest_lists), precision)
    if not options.with_spans:
        return [DecodeResult(hypotheses, []) for hypotheses in nbest_lists]
    spans = align_tokens(log_probs, lengths, [hypotheses[0].tokens for hypotheses in nbest_lists])
    return list(map(DecodeResult, nbest_lists, spans))


def decode_best_paths(
    paths: Sequence[BestPath], options: DecodeOptions, precision: Precision
) -> list[DecodeResult]:
    results = [
        DecodeResult([path.to_hypothesis()], path.to_spans() if options.with_spans else []) for path in paths
    ]
    check_scores((result.hypotheses[0].score for result in results), precision)
    return results
