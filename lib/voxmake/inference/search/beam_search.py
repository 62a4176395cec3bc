"""Joint CTC/attention beam search, batched over utterances and hypotheses."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.attention_scorer import AttentionScorer
from voxmake.inference.search.beams import Beams
from voxmake.inference.search.ctc_prefix import NEG_INF, CtcPrefixScorer, collapse_blank_runs
from voxmake.inference.search.cuda_graph import Step, get_graph_recorder, run_in_place
from voxmake.inference.search.fusion import Scorer, ShallowFusion
from voxmake.inference.search.hypothesis import Hypothesis
from voxmake.models.nn.asr_model import AsrModel
from voxmake.utils.fast_gpu import uses_fast_paths

log = logging.getLogger(__name__)

# CTC chooses among this many tokens for each slot of the beam: those that the other scorers rank highest.
PRE_BEAM_RATIO = 1.5
# Where no hypothesis is long enough, the search restarts with `min_length_ratio` lowered by this much.
LENGTH_RATIO_STEP = 0.1
# A static search synchronises with the host once in this many steps.
SYNC_INTERVAL_STEPS = 4
# Dropping finished utterances from a static search needs a new graph, which fewer hypotheses do not repay.
MIN_DROPPED_HYPOTHESES = 1024
GRAPH_CHECK_UTTERANCES = 2
GRAPH_CHECK_STEPS = 10

# Maps a step to a function that repeats its operations on the same tensors.
Capture = Callable[[Step], Step]

_graph_check_results: dict[tuple[object, ...], bool] = {}


class EncoderOutput(NamedTuple):
    encoded: Tensor  # (B, T, d_model)
    log_probs: Tensor  # (B, T, V), CTC's
    lengths: Tensor  # (B,)

    @classmethod
    def from_log_probs(cls, rows: Sequence[Tensor]) -> Self:
        """Pad CTC log-probabilities, each (T, V), for a search with no decoder. `encoded` has no features."""
        log_probs = pad_sequence(list(rows), batch_first=True)
        return cls(log_probs[..., :0], log_probs, torch.tensor(list(map(len, rows)), device=log_probs.device))


class BeamSearch:
    """One search of one batch.

    With `capture`, the search is static: a step has fixed shapes and no host synchronisation, and is
    captured once and replayed. Without it, the batch and the caches shrink after every step.
    """

    def __init__(
        self,
        model: AsrModel,
        encoder_output: EncoderOutput,
        settings: DecodeSettings,
        nbest: int,
        fusion: ShallowFusion,
        capture: Capture | None = None,
    ) -> None:
        encoded, log_probs, lengths = encoder_output
        self.settings, self.capture = settings, capture
        self.eos_id, self.max_score_gain = model.eos_id, fusion.get_max_score_gain(settings)
        is_static, ctc_weight = capture is not None, settings.effective_ctc_weight
        self.weighted_scorers = fusion.create_scorers(encoded, lengths, settings, is_static)
        if ctc_weight < 1 and model.decoder is not None:
            decoder_scorer = AttentionScorer(model.decoder, encoded, lengths, self.eos_id, is_static)
            self.weighted_scorers.append((1 - ctc_weight, decoder_scorer))
        self.scorers: list[Scorer] = [scorer for _, scorer in self.weighted_scorers]
        self.beams = Beams.from_lengths(lengths, settings, nbest)
        self.ctc_scorer = None
        if ctc_weight > 0:
            if settings.search == "prefix":
                log_probs, lengths = collapse_blank_runs(log_probs, lengths)
            self.ctc_scorer = CtcPrefixScorer(log_probs, lengths, self.eos_id)
            self.scorers.append(self.ctc_scorer)
        self.reserved_steps, self.max_steps = 0, int(self.beams.max_steps.max())
        self.replay: Step | None = None
        self.results: dict[int, list[Hypothesis]] = {}

    def run(self) -> list[list[Hypothesis]]:
        batch_size = len(self.beams.batch_indices)
        while len(self.results) < batch_size:
            # The beam widens in the first steps, and so their shapes differ.
            if self.capture and self.reserved_steps and self.beams.scores.size(1) == self.settings.beam:
                self._replay_steps(self.capture)
            else:
                self.run_eager_step()
        return [self.results[index] for index in range(batch_size)]

    def run_eager_step(self) -> None:
        """One step that drops its finished utterances before the scorers advance."""
        self.reserve_steps(1)
        parents, tokens = self._extend_beams()
        if self.beams.is_finished.any():
            running = self._drop_finished()
            parents, tokens = parents[running], tokens[running]
        if len(parents):
            self._advance_scorers(parents, tokens)

    def run_static_step(self) -> None:
        """One step with no host synchronisation. It must have been reserved."""
        self._advance_scorers(*self._extend_beams())

    def reserve_steps(self, step_count: int) -> None:
        """Prepare the buffers for `step_count` more steps, and discard a graph that they have outgrown."""
        self.reserved_steps += step_count
        is_reallocated = self.beams.reserve_tokens(self.reserved_steps)
        for scorer in self.scorers:
            if isinstance(scorer, AttentionScorer):
                is_reallocated |= scorer.reserve_entries(step_count)
        if is_reallocated:
            self.replay = None

    def _replay_steps(self, capture: Capture) -> None:
        step_count = min(SYNC_INTERVAL_STEPS, self.max_steps - self.reserved_steps)
        self.reserve_steps(step_count)
        if not self.replay:
            self.replay = capture(partial(run_in_place, self.run_static_step, [self.beams, *self.scorers]))
        for _ in range(step_count):
            self.replay()
        finished_count, batch_size = int(self.beams.is_finished.sum()), len(self.beams.is_finished)
        min_dropped_count = max(batch_size / 2, MIN_DROPPED_HYPOTHESES / self.settings.beam)
        if finished_count >= min(batch_size, min_dropped_count):
            self._drop_finished()

    def _extend_beams(self) -> tuple[Tensor, Tensor]:
        """Extend every hypothesis by one token. Returns the new hypotheses' parents and tokens."""
        parents, tokens = self.beams.select_candidates(*self._score_candidates(), self.settings.beam)
        self.beams.retire_ended(tokens == self.eos_id)
        self.beams.update_finished(self.settings, self.max_score_gain)
        return parents, tokens

    def _advance_scorers(self, parents: Tensor, tokens: Tensor) -> None:
        for scorer in self.scorers:
            scorer.advance(parents, tokens)

    def _score_candidates(self) -> tuple[Tensor, Tensor]:
        """The scores (B, K, V) of every one-token extension, with and without the CTC term."""
        settings, eos_id = self.settings, self.eos_id
        without_ctc = (self.beams.scores_without_ctc[..., None] + settings.length_bonus).expand(
            -1, -1, eos_id + 1
        )
        for weight, scorer in self.weighted_scorers:
            without_ctc = without_ctc.add(scorer.compute_scores(), alpha=weight)
        if not self.ctc_scorer:
            return without_ctc, without_ctc
        # A prefix score covers the whole hypothesis, so it replaces the parent's and is not summed.
        scores = without_ctc.add(self.ctc_scorer.compute_scores(), alpha=settings.effective_ctc_weight)
        pre_beam = int(PRE_BEAM_RATIO * settings.beam)
        if settings.effective_ctc_weight < 1 and pre_beam <= eos_id:
            is_dropped = torch.ones_like(scores, dtype=torch.bool)
            is_dropped.scatter_(2, without_ctc.topk(pre_beam, sorted=False).indices, False)
            is_dropped[..., eos_id].fill_(False)
            scores.masked_fill_(is_dropped, NEG_INF)
        return scores, without_ctc

    def _drop_finished(self) -> Tensor:
        """Move the finished utterances from the batch to `results`. Returns the rows that remain."""
        self.results |= self.beams.collect_finished(self.eos_id)
        self.replay = None
        running = (~self.beams.is_finished).nonzero()[:, 0]
        if len(running):
            self.beams.select_utterances(running)
            for scorer in self.scorers:
                scorer.select_utterances(running)
        return running


def joint_search(
    model: AsrModel,
    encoder_output: EncoderOutput,
    settings: DecodeSettings,
    nbest: int,
    fusion: ShallowFusion,
) -> list[list[Hypothesis]]:
    """The n-best list of each utterance, best first. Every utterance must have at least one frame."""
    capture = select_capture(model, encoder_output, settings, fusion)
    results = BeamSearch(model, encoder_output, settings, nbest, fusion, capture).run()
    failed_rows = [row for row, hypotheses in enumerate(results) if hypotheses[0].score == NEG_INF]
    if failed_rows and settings.min_length_ratio:
        ratio = max(0.0, settings.min_length_ratio - LENGTH_RATIO_STEP)
        relaxed = settings.model_copy(update={"min_length_ratio": ratio})
        retried = joint_search(
            model, EncoderOutput(*(tensor[failed_rows] for tensor in encoder_output)), relaxed, nbest, fusion
        )
        for row, hypotheses in zip(failed_rows, retried, strict=True):
            results[row] = hypotheses
    return results


def get_device_capture(device: torch.device) -> Capture | None:
    return get_graph_recorder(device).capture if uses_fast_paths(device) else None


def select_capture(
    model: AsrModel, encoder_output: EncoderOutput, settings: DecodeSettings, fusion: ShallowFusion
) -> Capture | None:
    """The device's graph capture, if it passes a check that runs once for each combination of scorers."""
    device = encoder_output.lengths.device
    if not (capture := get_device_capture(device)):
        return None
    key = (
        device,
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        settings.effective_ctc_weight > 0,
        settings.effective_ctc_weight < 1,
        settings.lm_weight > 0 and type(fusion.transformer),
        settings.ngram_weight > 0 and type(fusion.ngram),
    )
    if key not in _graph_check_results:
        sample = EncoderOutput(*(tensor[:GRAPH_CHECK_UTTERANCES] for tensor in encoder_output))
        _graph_check_results[key] = _check_capture(model, sample, settings, fusion, capture)
    return capture if _graph_check_results[key] else None


def _check_capture(
    model: AsrModel,
    sample: EncoderOutput,
    settings: DecodeSettings,
    fusion: ShallowFusion,
    capture: Capture,
) -> bool:
    """Whether a short search gives the same result when its step is replayed as when it is run eagerly."""
    # The length bonus keeps the search from stopping before the graph has been replayed.
    overrides = {"max_length_ratio": -GRAPH_CHECK_STEPS, "min_length_ratio": 0.0, "length_bonus": 10.0}
    settings = settings.model_copy(update=overrides)

    def compute_scores(capture: Capture) -> Tensor:
        results = BeamSearch(model, sample, settings, 1, fusion, capture).run()
        return torch.tensor([hypotheses[0].score for hypotheses in results])

    expected = compute_scores(lambda step: step)
    try:
        actual = compute_scores(capture)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
    else:
        if torch.allclose(actual, expected, rtol=1e-4, atol=1e-3, equal_nan=True):
            return True
        reason = f"replay scores {actual.tolist()}, and eager execution {expected.tolist()}"
    log.warning("Beam search runs without CUDA graphs, which is slower. Their check failed: %s", reason)
    return False
