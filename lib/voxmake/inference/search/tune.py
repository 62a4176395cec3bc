"""Tunes the weights of a search by coordinate descent on the validation error rate."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.search.ngram_scorers import WordNgram

LM_WEIGHTS = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3, 1.6, 2.0, 2.5, 3.0)
BONUSES = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
SEARCH_GRID = {
    "lm_weight": LM_WEIGHTS,
    "ngram_weight": LM_WEIGHTS,
    "length_bonus": BONUSES,
    "ctc_weight": (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    "word_bonus": BONUSES,
    "oov_penalty": (0.0, 1.5, 3.0, 4.5, 6.0, 8.0, 11.0, 15.0),
}
ACOUSTIC_KEYS = ("length_bonus", "ctc_weight")
# With all of these at zero, no language model affects a score.
LM_SCALES = ("lm_weight", "ngram_weight", "word_bonus")
# Grid values tried on each side of the current one. Error counts are integers, so one step can hide a slope.
SEARCH_RADIUS = 2
MAX_LATTICE_SEARCHES = 5
# A new search must be expected to remove this fraction of the word errors.
MIN_EXPECTED_GAIN = 0.005


class TrialErrorRates(NamedTuple):
    """In percent. The CER breaks ties in the WER."""

    wer: float
    cer: float


Evaluate = Callable[[DecodeSettings], TrialErrorRates]


class Tuner:
    """Calls `evaluate` once for each distinct setting that it tries, and records the results in `trials`."""

    def __init__(self, evaluate: Evaluate) -> None:
        self.evaluate = evaluate
        self.trials: dict[DecodeSettings, TrialErrorRates] = {}

    def tune(self, initial: DecodeSettings, keys: list[str]) -> tuple[DecodeSettings, DecodeSettings]:
        """Return the best settings, and the best settings without a language model."""
        without_lm = initial.model_copy(update=dict.fromkeys(LM_SCALES, 0.0))
        if initial.search == "auto":
            without_lm = without_lm.model_copy(update={"search": "greedy", "length_bonus": 0.0})
            initial = initial.model_copy(update={"search": "prefix"})
        else:
            without_lm = self.minimize(without_lm, [key for key in keys if key in ACOUSTIC_KEYS])
            initial = without_lm.model_copy(
                update={key: getattr(initial, key) for key in LM_SCALES if key in keys}
            )
        return min(without_lm, self.minimize(initial, keys), key=self.get_error_rates), without_lm

    def minimize(self, initial: DecodeSettings, keys: list[str]) -> DecodeSettings:
        """Return the best settings that differ from `initial` only in `keys`."""
        return run_coordinate_descent(self.get_error_rates, initial, keys)

    def get_error_rates(self, settings: DecodeSettings) -> TrialErrorRates:
        if settings not in self.trials:
            self.trials[settings] = self.evaluate(settings)
        return self.trials[settings]


class LatticeTuner(Tuner):
    """Descends on the lattices of one search, and searches again only at the minimum.

    `create_rescorer` runs a search, and returns a function that is exact for that search's settings.
    """

    def __init__(self, evaluate: Evaluate, create_rescorer: Callable[[DecodeSettings], Evaluate]) -> None:
        super().__init__(evaluate)
        self.create_rescorer = create_rescorer

    def minimize(self, initial: DecodeSettings, keys: list[str]) -> DecodeSettings:
        searched = [initial]
        while True:
            rescore = cache(self.create_rescorer(searched[-1]))
            self.trials[searched[-1]] = rescore(searched[-1])
            if len(searched) == MAX_LATTICE_SEARCHES:
                break
            proposal = run_coordinate_descent(rescore, searched[-1], keys)
            if (
                proposal in searched
                or rescore(proposal).wer > (1 - MIN_EXPECTED_GAIN) * rescore(searched[-1]).wer
            ):
                break
            searched.append(proposal)
        return min(searched, key=self.get_error_rates)


def list_tuned_keys(settings: DecodeSettings, fusion: ShallowFusion) -> list[str]:
    """List the keys of `SEARCH_GRID` that affect this search, in the order in which they are tuned."""
    scores_words = isinstance(fusion.ngram, WordNgram) and fusion.select_frame_search(settings)
    is_used = {
        "lm_weight": fusion.transformer,
        "ngram_weight": fusion.ngram,
        "ctc_weight": settings.search == "joint",
        "word_bonus": scores_words,
        "oov_penalty": scores_words,
    }
    return [key for key in SEARCH_GRID if is_used.get(key, True)]


def run_coordinate_descent(evaluate: Evaluate, best: DecodeSettings, keys: list[str]) -> DecodeSettings:
    """Change one of `keys` at a time until no change helps. A tie keeps the earlier setting."""
    previous = None
    while best != previous:
        previous = best
        for key in keys:
            current = getattr(best, key)
            lower = [value for value in reversed(SEARCH_GRID[key]) if value < current][:SEARCH_RADIUS]
            higher = [value for value in SEARCH_GRID[key] if value > current][:SEARCH_RADIUS]
            neighbours = [best.model_copy(update={key: value}) for value in lower + higher]
            best = min([best, *neighbours], key=evaluate)
    return best
