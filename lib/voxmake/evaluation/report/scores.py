"""An experiment's scores, with third-party published scores for the same test sets."""

from collections.abc import Sequence
from typing import NamedTuple

from voxmake import PIPELINE
from voxmake.evaluation.results.files import is_scored_in_characters, is_synthetic
from voxmake.evaluation.results.result import PublishedResult
from voxmake.utils.tsv import read_tsv

EXTERNAL_SCORES_PATH = PIPELINE / "config" / "published.tsv"


class Score(NamedTuple):
    test_set: str
    wer: dict[str, str]  # a row of wer.tsv
    cer: dict[str, str]
    is_unspaced: bool  # whether `wer` counts characters
    external: list[dict[str, str]]  # rows of EXTERNAL_SCORES_PATH


def read_scores(result: PublishedResult, test_sets: Sequence[str]) -> list[Score]:
    """Return the scores of those `test_sets` that have a recognition task."""
    scores = []
    for test_set in test_sets:
        wer, cer = result.read_rates(test_set, "wer"), result.read_rates(test_set, "cer")
        if wer and cer:
            is_unspaced = is_scored_in_characters(result.directory / test_set)
            scores.append(Score(test_set, wer, cer, is_unspaced, _find_external_scores(result, test_set)))
    return scores


def _find_external_scores(result: PublishedResult, test_set: str) -> list[dict[str, str]]:
    if is_synthetic(result.directory / test_set):
        return []
    settings = result.read_settings(test_set)
    # The settings are flattened, so the key `phonemes` itself exists only if that section is null.
    uses_phonemes = "phonemes" not in settings
    criteria = {
        "reader": settings["corpus.reader"],
        "lang": result.language,
        "testset": test_set,
        "text": "phonemes" if uses_phonemes else "spelling",
    }
    return [row for row in read_tsv(EXTERNAL_SCORES_PATH) if criteria.items() <= row.items()]
