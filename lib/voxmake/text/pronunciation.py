"""Pronunciations from a dictionary or from a user-defined function."""

import pkgutil
import re
import runpy
import unicodedata
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from voxmake.config.data import TextSettings
from voxmake.text.clean import clean_text
from voxmake.utils.errors import UserError
from voxmake.utils.lines import iter_file_lines

# CMUdict numbers a word's alternative pronunciations: READ(2)
VARIANT_SUFFIX_PATTERN = re.compile(r"(?<=.)\(\d+\)$")
# Kaldi's lexiconp.txt and Montreal Forced Aligner dictionaries have probabilities before the phones.
PROBABILITIES_PATTERN = re.compile(r"(\d+(\.\d*)?(e-?\d+)? +)*")
COMMENT_PREFIXES = (";;;", "# ")
# If every word contains one of these, the file is probably CSV.
CSV_CHARACTERS = frozenset(',;|"')


class Pronunciation(NamedTuple):
    phonemes: str
    has_switched: bool = False  # whether any word was pronounced as another language
    unknown_words: tuple[str, ...] = ()  # these keep their spelling in `phonemes`


class DictionaryPronouncer:
    """Reads lines of a word and its phones. A word's first entry is used, with its phones concatenated."""

    name = "a pronunciation dictionary"

    def __init__(self, path: Path) -> None:
        entries = _read_dictionary(path)
        # An exact match takes precedence, and then the first entry with the same case-folded form.
        case_folded = {_fold_case(word): phonemes for word, phonemes in reversed(entries.items())}
        self.entries = case_folded | entries

    def __call__(self, text: str) -> Pronunciation:
        pronunciations, unknown_words = [], []
        for word in text.split():
            if phonemes := self._look_up(word):
                pronunciations.append(phonemes)
                continue
            prefix, bare_word, suffix = _split_punctuation(word)
            phonemes = self._look_up(bare_word) if bare_word else None
            if bare_word and not phonemes:
                unknown_words.append(bare_word)
            pronunciations.append(prefix + (phonemes or bare_word) + suffix)
        return Pronunciation(" ".join(pronunciations), unknown_words=tuple(unknown_words))

    def _look_up(self, word: str) -> str | None:
        return self.entries.get(word) or self.entries.get(_fold_case(word))


class FunctionPronouncer:
    """Calls `module:name` or `file.py:name`, which takes a text and returns a string or a list of units."""

    def __init__(self, import_path: str) -> None:
        module, _, function_name = import_path.rpartition(":")
        self.name = f"the function {function_name}"
        self.import_path = import_path
        try:
            if module.endswith(".py"):
                self.function = runpy.run_path(str(Path(module).expanduser()))[function_name]
            else:
                self.function = pkgutil.resolve_name(import_path)
        except (ImportError, AttributeError, KeyError, ValueError, OSError, SyntaxError) as error:
            raise UserError(
                f"{import_path} cannot be loaded ({error!r}). Expected `module:function` for an installed "
                "module, or `file.py:function`."
            ) from None

    def __call__(self, text: str) -> Pronunciation:
        try:
            output = self.function(text)
            return Pronunciation(output if isinstance(output, str) else " ".join(output))
        except Exception as error:  # User code may raise any type.
            raise UserError(
                f"{self.import_path} failed on {text!r} ({error!r}). "
                "It must return a string or a list of strings."
            ) from error


def _read_dictionary(path: Path) -> dict[str, str]:
    entries: dict[str, str] = {}
    minimal_cleaning = TextSettings.from_baselines()
    for line_number, raw_line in iter_file_lines(path):
        line = raw_line.partition(" #")[0].strip()
        if not line or line.startswith(COMMENT_PREFIXES):
            continue
        fields = line.split("\t" if "\t" in line else None, 1)
        if len(fields) < 2:
            raise UserError(f"{path}:{line_number} must contain a word, a tab or a space, and its phones.")
        word, phones = (clean_text(field, minimal_cleaning) for field in fields)
        phonemes = PROBABILITIES_PATTERN.sub("", phones, 1).replace(" ", "")
        entries.setdefault(VARIANT_SUFFIX_PATTERN.sub("", word), phonemes)
    if all(CSV_CHARACTERS.intersection(word) for word in entries):
        raise UserError(
            f"{path} has no valid entries. Separate each word from its phones with a tab or a space, "
            "and do not quote it."
        )
    return entries


def _split_punctuation(word: str) -> tuple[str, str, str]:
    """Return the leading punctuation, the rest of the word, and the trailing punctuation."""
    runs = ["".join(run) for _, run in groupby(word, _is_punctuation)]
    prefix = runs.pop(0) if _is_punctuation(word[0]) else ""
    suffix = runs.pop() if runs and _is_punctuation(word[-1]) else ""
    return prefix, "".join(runs), suffix


def _fold_case(word: str) -> str:
    return word.casefold().replace("’", "'")


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
