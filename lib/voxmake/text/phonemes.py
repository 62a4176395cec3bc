"""Parallel grapheme-to-phoneme conversion. No result depends on other texts or on the number of workers."""

import gc
import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from voxmake.config.data import PhonemeSettings, TextSettings
from voxmake.text.clean import clean_text
from voxmake.text.pronunciation import DictionaryPronouncer, FunctionPronouncer, Pronunciation
from voxmake.text.tags import split_at_tags

# Texts per task. Fewer than this do not justify another process.
TEXT_CHUNK_SIZE = 100


class Pronouncer(Protocol):
    name: str  # contains no path, because bundles record it

    def __call__(self, text: str) -> Pronunciation: ...


@cache
def create_pronouncer(settings: PhonemeSettings) -> Pronouncer:
    if settings.dictionary:
        return DictionaryPronouncer(Path(settings.dictionary).expanduser())
    if settings.function:
        return FunctionPronouncer(settings.function)
    from voxmake.text.espeak import EspeakPronouncer

    assert settings.espeak
    return EspeakPronouncer(settings.espeak)


def phonemize(
    texts: Iterable[str], settings: PhonemeSettings, workers: int = 1, keeps_tags: bool = True
) -> dict[str, Pronunciation]:
    """Map each of the cleaned `texts` to its pronunciation, using up to `workers` processes.

    With `keeps_tags`, non-speech tags are copied, and otherwise they are pronounced like words.
    """
    create_pronouncer(settings)  # Invalid settings fail here, and the workers inherit the cached instance.
    unique_texts = list(dict.fromkeys(texts))
    worker_count = min(workers, len(unique_texts) // TEXT_CHUNK_SIZE)
    phonemize_chunk = partial(_phonemize_chunk, settings=settings, keeps_tags=keeps_tags)
    if worker_count < 2:
        return phonemize_chunk(unique_texts)
    chunks = [
        unique_texts[start : start + TEXT_CHUNK_SIZE]
        for start in range(0, len(unique_texts), TEXT_CHUNK_SIZE)
    ]
    pronunciations: dict[str, Pronunciation] = {}
    # A worker that garbage-collected an eSpeak NG instance would deadlock on a thread that was not forked.
    gc.freeze()
    try:
        with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork")) as pool:
            for chunk_pronunciations in pool.map(phonemize_chunk, chunks):
                pronunciations.update(chunk_pronunciations)
    finally:
        gc.unfreeze()
    return pronunciations


def _phonemize_chunk(
    texts: list[str], settings: PhonemeSettings, keeps_tags: bool
) -> dict[str, Pronunciation]:
    pronounce = create_pronouncer(settings)
    minimal_cleaning = TextSettings.from_baselines()
    pronunciations = {}
    for text in texts:
        pronunciation = _pronounce_between_tags(split_at_tags(text) if keeps_tags else [text], pronounce)
        phonemes = clean_text(pronunciation.phonemes, minimal_cleaning)
        pronunciations[text] = pronunciation._replace(phonemes=phonemes)
    return pronunciations


def _pronounce_between_tags(parts: list[str], pronounce: Pronouncer) -> Pronunciation:
    """`parts` is the result of `split_at_tags`. Each tag becomes a word of its own."""
    pronunciations = [
        Pronunciation(part) if index % 2 else pronounce(part.strip())
        for index, part in enumerate(parts)
        if part.strip()
    ]
    return Pronunciation(
        " ".join(pronunciation.phonemes for pronunciation in pronunciations),
        any(pronunciation.has_switched for pronunciation in pronunciations),
        tuple(word for pronunciation in pronunciations for word in pronunciation.unknown_words),
    )
