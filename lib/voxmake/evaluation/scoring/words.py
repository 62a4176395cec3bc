"""Aligns the words of hypotheses with those of their references, using jiwer."""

from collections.abc import Mapping

import jiwer

from voxmake.evaluation.scoring.errors import EditAlignment

STEP_BY_CHUNK_TYPE = {"equal": "C", "substitute": "S", "delete": "D", "insert": "I"}
# Utterances per call. jiwer's intermediate objects for a large test set would double the time.
BATCH_SIZE = 64


class _SplitAtWhitespace(jiwer.AbstractTransform):
    """Replaces jiwer's default, which splits at spaces only and repeats the cleaning of `text/clean.py`."""

    def process_list(self, sentences: list[str]) -> list[list[str]]:
        return [sentence.split() for sentence in sentences]


def align_words(references: Mapping[str, str], hypotheses: Mapping[str, str]) -> dict[str, EditAlignment]:
    """Align each reference by utterance id. One that has no hypothesis is entirely deleted."""
    utterance_ids, transform = list(references), _SplitAtWhitespace()
    alignments: dict[str, EditAlignment] = {}
    for start in range(0, len(utterance_ids), BATCH_SIZE):
        batch_ids = utterance_ids[start : start + BATCH_SIZE]
        output = jiwer.process_words(
            [references[utterance_id] for utterance_id in batch_ids],
            [hypotheses.get(utterance_id, "") for utterance_id in batch_ids],
            reference_transform=transform,
            hypothesis_transform=transform,
        )
        steps = map(_format_steps, output.alignments)
        alignments.update(
            zip(batch_ids, map(EditAlignment, output.references, output.hypotheses, steps), strict=True)
        )
    return alignments


def _format_steps(chunks: list[jiwer.AlignmentChunk]) -> str:
    steps = ""
    for chunk in chunks:
        # An insertion spans no reference word.
        word_count = chunk.ref_end_idx - chunk.ref_start_idx or chunk.hyp_end_idx - chunk.hyp_start_idx
        steps += STEP_BY_CHUNK_TYPE[chunk.type] * word_count
    return steps
