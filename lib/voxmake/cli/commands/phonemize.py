"""`voxmake phonemize`."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from voxmake.cli.commands.arguments import TextFile
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)


def phonemize(
    text: TextFile,
    lang: Annotated[str | None, Option(help="One of eSpeak NG's. Default: en-us.")] = None,
    dictionary: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="In place of eSpeak NG.")
    ] = None,
    function: Annotated[str | None, Option(help="Your own, as module:name or file.py:name.")] = None,
    workers: Annotated[int | None, Option(min=1, help="Default: one for each core.")] = None,
) -> None:
    """Print `id<TAB>phonemes` for each line, as the recipes make them.

    Example: voxmake phonemize text.txt --lang hi
    """
    from voxmake.config.data import PhonemeSettings, TextSettings
    from voxmake.text.clean import clean_text
    from voxmake.text.phonemes import create_pronouncer
    from voxmake.text.phonemes import phonemize as pronounce
    from voxmake.utils.lines import read_keyed

    if sum(map(bool, (lang, dictionary, function))) > 1:
        raise UserError("Give only one of --lang, --dictionary and --function.")
    espeak = None if dictionary or function else (lang or "en-us").lower()
    way = PhonemeSettings(
        espeak=espeak, dictionary=str(dictionary) if dictionary else None, function=function
    )
    entries, plain = read_keyed(text), TextSettings.from_baselines()
    texts = {name: clean_text(entry.value, plain) for name, entry in entries.items()}
    if not any(texts.values()):
        raise UserError(f"{text} has no words. Each line must hold an id, white space and a text.")
    by_text = pronounce(texts.values(), way, workers or os.cpu_count() or 1)
    for name, line in texts.items():
        said = by_text[line]
        print(f"{name}\t{said.phonemes}")
        if said.unknown_words:
            log.warning("%s: the dictionary lacks %s.", entries[name].location, ", ".join(said.unknown_words))
        elif not said.phonemes:
            log.warning("%s: %s has no text to pronounce.", entries[name].location, name)
    switches = sum(by_text[line].has_switched for line in texts.values())
    log.info("Made by %s. Lines with a switch of language: %d.", create_pronouncer(way).name, switches)
