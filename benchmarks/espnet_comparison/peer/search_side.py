"""ESPnet's joint search."""

import logging
import os
from types import SimpleNamespace
from typing import Any

from espnet2.bin.asr_inference import Speech2Text

# ESPnet warns of every hypothesis that reaches the maximum length.
logging.disable(logging.WARNING)
loaded = SimpleNamespace()


def load(model_directory: str, options: dict[str, Any], waveforms: list[Any], margin: int) -> None:
    os.chdir(model_directory)  # A config's paths are relative to it.
    loaded.waveforms = waveforms
    loaded.search = Speech2Text(
        **options, beam_size=20, ctc_weight=0.3, lm_weight=0.3, ctc_window_margin=margin
    )


def transcribe(size: int) -> list[list[str]]:
    """Clips of like length share a batch."""
    waveforms, search, hypotheses = loaded.waveforms, loaded.search, {}
    order = sorted(range(len(waveforms)), key=lambda row: len(waveforms[row]))
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        batch = (
            search.batch_decode([waveforms[row] for row in rows])
            if size > 1
            else [search(waveforms[rows[0]])]
        )
        hypotheses.update(zip(rows, batch, strict=True))
    return [hypotheses[row][0][0].split() for row in range(len(waveforms))]


def warm_up() -> None:
    loaded.search.batch_decode(loaded.waveforms[:2])
