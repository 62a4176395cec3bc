"""The paths that a frame-synchronous search recombined, which can be rescored with other weights."""

from typing import NamedTuple

import numpy as np

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.frame_candidates import FrameCandidates
from voxmake.inference.search.frame_search import FrameSearch, FrameStep
from voxmake.models.ngram.host import FloatArray, IntArray
from voxmake.models.nn.asr_model import BLANK


class _Arcs(NamedTuple):
    sources: IntArray
    targets: IntArray
    tokens: IntArray  # the emitted token, or the blank
    states: IntArray  # the language model's, at the source
    scores: FloatArray
    utterances: IntArray

    def select(self, indices: IntArray) -> "_Arcs":
        return _Arcs._make([column[indices] for column in self])


class Lattice:
    """Nodes 0 to B - 1 start the utterances. The other nodes, and the arcs into them, are in frame order."""

    def __init__(self, search: FrameSearch, frames: FrameCandidates, settings: DecodeSettings) -> None:
        self.search, self.batch_size = search, len(frames.lengths)
        arcs_by_frame = list(map(_collect_arcs, search.iter_steps(frames, settings, nbest=1)))
        self.frame_starts, self.arcs = self._join_complete_paths(arcs_by_frame)
        # By node, without the start nodes, and with a last entry for the end of the arcs.
        self.first_arcs = np.flatnonzero(np.diff(self.arcs.targets, prepend=-1, append=-1))
        is_final = self.arcs.tokens == search.eos_id
        self.final_nodes = np.arange(self.batch_size)
        self.final_nodes[self.arcs.utterances[is_final]] = self.arcs.targets[is_final]
        # Few of the arcs differ in their state or token, so each pair is scored once.
        self.emitting_arcs = np.flatnonzero(self.arcs.tokens != BLANK)
        states, state_indices = np.unique(self.arcs.states[self.emitting_arcs], return_inverse=True)
        keys = state_indices * (search.eos_id + 1) + self.arcs.tokens[self.emitting_arcs]
        keys, self.emission_indices = np.unique(keys, return_inverse=True)
        self.emissions = states[keys // (search.eos_id + 1)], keys % (search.eos_id + 1)
        self.acoustic_scores = self.arcs.scores - self._score_emissions(settings)

    def find_best_tokens(self, settings: DecodeSettings) -> list[list[int]]:
        """The best token sequence of each utterance, under the weights of `settings`."""
        arcs, batch_size = self.arcs, self.batch_size
        arc_totals = self.acoustic_scores + self._score_emissions(settings)
        node_totals = np.zeros(batch_size + len(self.first_arcs) - 1)
        for start, end in zip(self.frame_starts, self.frame_starts[1:], strict=False):
            first_arcs = self.first_arcs[start - batch_size : end - batch_size + 1]
            frame_arcs = slice(first_arcs[0], first_arcs[-1])
            arc_totals[frame_arcs] += node_totals[arcs.sources[frame_arcs]]
            node_totals[start:end] = np.maximum.reduceat(
                arc_totals[frame_arcs], first_arcs[:-1] - first_arcs[0]
            )

        # Of equal arcs, the first is assigned last. A start node is its own predecessor.
        best_arcs = np.flatnonzero(arc_totals == node_totals[arcs.targets])[::-1]
        predecessors, node_tokens = np.arange(len(node_totals)), np.full(len(node_totals), BLANK)
        predecessors[arcs.targets[best_arcs]] = arcs.sources[best_arcs]
        node_tokens[arcs.targets[best_arcs]] = arcs.tokens[best_arcs]
        path = [self.final_nodes]
        for _ in self.frame_starts:
            path.append(predecessors[path[-1]])
        return [column[column != BLANK].tolist() for column in node_tokens[np.array(path[:0:-1])].T]

    def _score_emissions(self, settings: DecodeSettings) -> FloatArray:
        scores = np.zeros(len(self.arcs.scores))
        scores[self.emitting_arcs] = self.search.score_tokens(*self.emissions, settings)[0][
            self.emission_indices
        ]
        return scores

    def _join_complete_paths(self, arcs_by_frame: list[_Arcs]) -> tuple[list[int], _Arcs]:
        """Keep the arcs that lead to an end token, and number the nodes. Also returns `frame_starts`."""
        live_nodes, nodes_by_frame = np.zeros(0, np.int64), []
        for frame, arcs in reversed([*enumerate(arcs_by_frame)]):
            rows = np.flatnonzero(np.isin(arcs.targets, live_nodes) | (arcs.tokens == self.search.eos_id))
            arcs_by_frame[frame] = arcs = arcs.select(rows[arcs.targets[rows].argsort(kind="stable")])
            nodes_by_frame.append(np.unique(arcs.targets))
            live_nodes = arcs.sources
        frame_starts, source_nodes = [0, self.batch_size], np.arange(self.batch_size)
        for arcs, target_nodes in zip(arcs_by_frame, reversed(nodes_by_frame), strict=True):
            arcs.sources[:] = frame_starts[-2] + source_nodes.searchsorted(arcs.sources)
            arcs.targets[:] = frame_starts[-1] + target_nodes.searchsorted(arcs.targets)
            frame_starts.append(frame_starts[-1] + len(target_nodes))
            source_nodes = target_nodes
        return frame_starts[1:], _Arcs._make(map(np.concatenate, zip(*arcs_by_frame, strict=True)))


def _collect_arcs(step: FrameStep) -> _Arcs:
    """One arc for each candidate whose state was kept. Nodes are indices of the two frames' paths."""
    previous, candidates, (rows, leaders, is_kept, _), _ = step
    has_kept_state = is_kept[leaders]
    arcs = candidates.select(rows[has_kept_state])
    return _Arcs(
        sources=arcs.parents,
        targets=is_kept.cumsum()[leaders[has_kept_state]] - 1,
        tokens=arcs.emitted_tokens,
        states=previous.states[arcs.parents],
        scores=arcs.scores - previous.scores[arcs.parents],
        utterances=arcs.utterances,
    )
