"""Finds the validation and test sentences in a language model's text, whatever their case and punctuation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import regex

from voxmake.config.data import TextSettings
from voxmake.text.clean import clean_text
from voxmake.text.folding import fold_text
from voxmake.text.scripts import UNSPACED_CHARACTERS, has_unspaced_script

# Words or, in an unspaced script, grapheme clusters.
Units = tuple[str, ...]

# In words. A shorter sentence occurs within unrelated lines by chance, so it matches only a whole line.
MIN_CONTAINED_LENGTH = 5
# In words. A longer sentence matches by any run of this length, since a text may break its lines elsewhere.
RUN_LENGTH = 10
GRAPHEMES_PER_WORD = 2
MATCHING_SETTINGS = TextSettings.from_baselines(lowercase=True, strip_punctuation=True)
UNIT_PATTERN = regex.compile(rf"(?=[{UNSPACED_CHARACTERS}])\X|[^\s{UNSPACED_CHARACTERS}]+")


class HeldOutFilter:
    """Removes the lines that reveal a held-out sentence, and records the sentences that it has found.

    A short sentence that is also a training transcript, such as a command, is common in the domain. Its lines
    are kept, because removing them would bias the language model against it.
    """

    def __init__(self, held_out_texts: Iterable[str], train_texts: Iterable[str]) -> None:
        # For each held-out text that has been found, whether its lines were removed.
        self.is_removed_by_text: dict[str, bool] = {}
        self._short_texts: dict[Units, set[str]] = defaultdict(set)
        # The runs of units that reveal a text, by their first MIN_CONTAINED_LENGTH units.
        self._runs_by_prefix: dict[Units, list[tuple[Units, str]]] = defaultdict(list)
        for text in set(held_out_texts):
            units = _split_units(text)
            if is_long_sentence(text):
                for run in _iter_runs(units, min(len(units), _get_units_per_word(text) * RUN_LENGTH)):
                    self._runs_by_prefix[run[:MIN_CONTAINED_LENGTH]].append((run, text))
            elif units:
                self._short_texts[units].add(text)
        self._common_units = self._short_texts.keys() & map(_split_units, train_texts)

    def keep_line(self, line: str) -> bool:
        """Return whether `line` may be trained on."""
        units = _split_units(line)
        is_kept = True
        if units in self._short_texts:
            is_kept = units in self._common_units
            self.is_removed_by_text.update(dict.fromkeys(self._short_texts[units], not is_kept))
        for start, prefix in enumerate(_iter_runs(units, MIN_CONTAINED_LENGTH)):
            for run, text in self._runs_by_prefix.get(prefix, ()):
                if units[start : start + len(run)] == run:
                    self.is_removed_by_text[text], is_kept = True, False
        return is_kept


def is_long_sentence(text: str) -> bool:
    """Return whether `text` is too long to recur by chance."""
    return len(_split_units(text)) >= _get_units_per_word(text) * MIN_CONTAINED_LENGTH


def _get_units_per_word(text: str) -> int:
    return GRAPHEMES_PER_WORD if has_unspaced_script(text) else 1


def _split_units(text: str) -> Units:
    text = fold_text(clean_text(text, MATCHING_SETTINGS), MATCHING_SETTINGS)
    # Without a language, Turkish I is lower-cased to i, so the dotless i must match that.
    text = text.replace("'", "").replace("ı", "i")
    return tuple(UNIT_PATTERN.findall(text) if has_unspaced_script(text) else text.split())


def _iter_runs(units: Units, length: int) -> Iterator[Units]:
    return zip(*(units[offset:] for offset in range(length)), strict=False)
