"""Aligns hypotheses with references, and counts their errors."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

# Splits a text into scoring units. A string is already a sequence of characters, so `str` gives the CER.
TextSplitter = Callable[[str], Sequence[str]]
STEP_BY_OPERATION = {"replace": "S", "delete": "D", "insert": "I"}


class EditAlignment(NamedTuple):
    reference: Sequence[str]
    hypothesis: Sequence[str]
    steps: str  # one letter per column: Correct, Substituted, Deleted or Inserted

    @property
    def error_count(self) -> int:
        return len(self.steps) - self.steps.count("C")

    def get_columns(self, gap: str = "") -> list[tuple[str, str, str]]:
        """Return (reference unit, hypothesis unit, step) for each column, with `gap` for a missing unit."""
        reference_units, hypothesis_units = iter(self.reference), iter(self.hypothesis)
        return [
            (
                gap if step == "I" else next(reference_units),
                gap if step == "D" else next(hypothesis_units),
                step,
            )
            for step in self.steps
        ]


def align_sequences(reference: Sequence[str], hypothesis: Sequence[str]) -> EditAlignment:
    """Return a minimum edit distance alignment of any units. For words, it equals jiwer's."""
    steps = []
    consumed_count = 0  # reference units
    for operation, reference_index, *_ in Levenshtein.editops(reference, hypothesis).as_list():
        steps.append("C" * (reference_index - consumed_count) + STEP_BY_OPERATION[operation])
        consumed_count = reference_index if operation == "insert" else reference_index + 1
    steps.append("C" * (len(reference) - consumed_count))
    return EditAlignment(reference, hypothesis, "".join(steps))


def align_all(
    references: Mapping[str, str], hypotheses: Mapping[str, str], splitter: TextSplitter
) -> dict[str, EditAlignment]:
    """Align each reference by utterance id. One that has no hypothesis is entirely deleted."""
    return {
        utterance_id: align_sequences(splitter(reference), splitter(hypotheses.get(utterance_id, "")))
        for utterance_id, reference in references.items()
    }


def compute_error_rate(
    references: Sequence[str], hypotheses: Sequence[str], splitter: TextSplitter = str.split
) -> float:
    """Return the error rate in percent, pooled over all pairs."""
    split_references = list(map(splitter, references))
    error_count = sum(
        Levenshtein.distance(reference_units, splitter(hypothesis))
        for reference_units, hypothesis in zip(split_references, hypotheses, strict=True)
    )
    return 100 * error_count / sum(map(len, split_references))
