"""IPA from eSpeak NG. phonemizer is under the GPL, and only this module imports it."""

import logging
from functools import lru_cache
from typing import Any

from phonemizer.backend import EspeakBackend
from phonemizer.punctuation import Punctuation
from phonemizer.separator import Separator

from voxmake.text.pronunciation import Pronunciation
from voxmake.utils.errors import UserError, format_unknown_name
from voxmake.utils.programs import format_install_hint

SEPARATOR = Separator(word=" ", syllable=None, phone="")
PUNCTUATION = Punctuation.default_marks() + "।॥،؛؟۔。，、！？"
PHRASE_CACHE_SIZE = 100_000


class _LanguageSwitchLogger(logging.Logger):
    """phonemizer reports a language switch only through its log."""

    has_switched = False

    def warning(self, msg: object, *_: object, **__: Any) -> None:
        self.has_switched |= "language switch" in str(msg)


class EspeakPronouncer:
    def __init__(self, language: str) -> None:
        if not EspeakBackend.is_available():
            raise UserError(format_install_hint("espeak-ng"))
        languages = EspeakBackend.supported_languages()
        if language not in languages:
            raise UserError(format_unknown_name("eSpeak NG language", language, languages))
        self.name = f"eSpeak NG {'.'.join(map(str, EspeakBackend.version()))}, {language}"
        self._logger = _LanguageSwitchLogger("phonemizer", logging.ERROR)
        self._backend = EspeakBackend(
            language,
            punctuation_marks=PUNCTUATION,
            preserve_punctuation=True,
            with_stress=True,
            language_switch="remove-flags",
            logger=self._logger,
        )
        # phonemizer converts each phrase between punctuation marks separately, and short phrases recur often.
        engine = self._backend._espeak
        engine.text_to_phonemes = lru_cache(PHRASE_CACHE_SIZE)(engine.text_to_phonemes)

    def __call__(self, text: str) -> Pronunciation:
        # One text per call: with a list, some releases drop or split lines, which misaligns the outputs.
        self._logger.has_switched = False
        phonemes = " ".join(self._backend.phonemize([text], SEPARATOR, strip=True))
        return Pronunciation(phonemes, self._logger.has_switched)
