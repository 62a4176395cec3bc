"""Frame-synchronous CTC prefix search with an n-gram, vectorised over all hypotheses of a batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.automaton import Automaton
from voxmake.inference.search.frame_beam import HASH_BASE, SCORE_MARGIN, Paths, Selection, select_paths
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.hypothesis import Hypothesis
from voxmake.models.ngram.host import FloatArray, IntArray
from voxmake.models.nn.asr_model import BLANK
from voxmake.text.tokenizer import Tokenizer


class FrameStep(NamedTuple):
    previous: Paths
    candidates: Paths
    selection: Selection
    kept: Paths


class FrameSearch:
    """Sums over the alignments and tokenizations of a text, and recombines the texts of one LM state."""

    def __init__(self, automaton: Automaton, tokenizer: Tokenizer) -> None:
        self.automaton, self.eos_id = automaton, len(tokenizer) - 1
        # A token maps a text's polynomial hash h to h * factor + term, so tokenization does not affect it.
        texts = ["", *map(tokenizer.get_piece, range(BLANK + 1, len(tokenizer)))]
        factors = [pow(HASH_BASE, len(text), 2**64) for text in texts]
        terms = [
            sum(ord(character) * HASH_BASE**power for power, character in enumerate(reversed(text))) % 2**64
            for text in texts
        ]
        self.hash_factors, self.hash_terms = np.array([factors, terms], np.uint64).view(np.int64)

    def run(
        self, frames: FrameCandidates, settings: DecodeSettings, nbest: int = 1
    ) -> list[list[Hypothesis]]:
        """The n-best list of each utterance, best first. A NaN among its frames is an utterance's score."""
        history = []
        for *_, paths in self.iter_steps(frames, settings, nbest):
            ended = (paths.last_tokens == self.eos_id).nonzero()[0]
            links = np.array([paths.parents, paths.emitted_tokens], np.int32)
            history.append((links, ended, paths.utterances[ended], paths.scores[ended]))

        tokens = np.full((len(history), sum(len(ended) for _, ended, *_ in history)), BLANK)
        indices = np.zeros(0, np.int64)
        endings: list[tuple[int, float]] = []
        for frame, ((parents, emitted_tokens), ended, utterances, scores) in reversed([*enumerate(history)]):
            tokens[frame, : len(indices)] = emitted_tokens[indices]
            indices = parents[np.concatenate((indices, ended))]
            endings += zip(utterances.tolist(), scores.tolist(), strict=True)
        results: list[list[Hypothesis]] = [[] for _ in frames.lengths]
        for (utterance, score), column in zip(endings, tokens.T, strict=True):
            results[utterance].append(Hypothesis(column[column != BLANK].tolist(), score))
        return [hypotheses or [Hypothesis([], math.nan)] for hypotheses in results]

    def iter_steps(
        self, frames: FrameCandidates, settings: DecodeSettings, nbest: int
    ) -> Iterator[FrameStep]:
        """Advance all utterances by one frame at a time. Each starts with one path, and leaves after EOS."""
        batch_size = len(frames.lengths)
        last_rows = frames.lengths.cumsum() - 1
        rows = last_rows + 1 - frames.lengths
        zeros, blanks = np.zeros(batch_size), np.full(batch_size, BLANK)
        states = np.full(batch_size, self.automaton.initial_state)
        paths = Paths(
            np.arange(batch_size), blanks, np.ones_like(blanks), states, zeros, zeros, blanks, blanks
        )
        cutoffs = zeros - SCORE_MARGIN * (1 + settings.ngram_weight)
        for _ in range(frames.lengths.max()):
            candidates = self._extend(paths, frames, rows, cutoffs, settings)
            if not len(candidates.scores):
                return
            selection = select_paths(candidates, batch_size, settings, nbest)
            step = FrameStep(
                paths, candidates, selection, candidates.select(selection.rows[selection.is_kept])
            )
            yield step
            paths, cutoffs, rows = step.kept, selection.cutoffs, np.minimum(rows + 1, last_rows)

    def score_tokens(
        self, states: IntArray, tokens: IntArray, settings: DecodeSettings
    ) -> tuple[FloatArray, IntArray]:
        """Return all that emitting each token adds to its acoustic score, and the next states."""
        scores, next_states = self.automaton.step(states, tokens, settings)
        next_states[tokens == self.eos_id] = self.automaton.initial_state
        return scores + settings.length_bonus, next_states

    def _extend(
        self,
        paths: Paths,
        frames: FrameCandidates,
        rows: IntArray,
        cutoffs: FloatArray,
        settings: DecodeSettings,
    ) -> Paths:
        """Append each token of the utterances' frames at `rows` to each path, down to the `cutoffs`."""
        log_probs = frames.log_probs[rows]
        min_log_probs = (cutoffs + log_probs[:, 0])[paths.utterances] - paths.scores - paths.lookaheads
        min_log_probs[paths.last_tokens == self.eos_id] = np.inf
        is_candidate = log_probs.take(paths.utterances, axis=0) > min_log_probs[:, None]
        parents, ranks = np.divmod(is_candidate.ravel().nonzero()[0], log_probs.shape[1])
        utterances = paths.utterances[parents]
        entries = rows[utterances] * log_probs.shape[1] + ranks
        tokens, scores = frames.tokens.take(entries), paths.scores[parents] + frames.log_probs.take(entries)

        emitted_tokens = np.where(tokens == paths.last_tokens[parents], BLANK, tokens)
        emitting = (emitted_tokens != BLANK).nonzero()[0]
        states, lookaheads = paths.states[parents], paths.lookaheads[parents]
        token_scores, next_states = self.score_tokens(states[emitting], tokens[emitting], settings)
        scores[emitting] += token_scores
        states[emitting] = next_states
        lookaheads[emitting] = self.automaton.compute_lookahead(next_states, settings)
        text_hashes = paths.text_hashes[parents] * self.hash_factors[emitted_tokens]
        text_hashes += self.hash_terms[emitted_tokens]
        return Paths(utterances, tokens, text_hashes, states, scores, lookaheads, parents, emitted_tokens)
