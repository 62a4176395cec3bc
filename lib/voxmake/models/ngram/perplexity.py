"""Reports a language model's perplexity on the validation text."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from voxmake.config.bundle import PERPLEXITY_FILE
from voxmake.utils.tsv import write_tsv

log = logging.getLogger(__name__)

# `math.exp` overflows slightly above this.
MAX_LOG_PERPLEXITY = 700


def write_perplexity(
    name: str, log_prob: float, texts: Sequence[str], unit_count: int, unknown_count: int, directory: Path
) -> None:
    """Write the perplexity per unit and per word. Each sentence's end counts as one more of either.

    Args:
        name: The model's name in the table.
        log_prob: The natural log-probability of all `texts`.
        texts: The validation sentences.
        unit_count: The number of tokens or words in `texts`, whichever the model predicts.
        unknown_count: How many of those are out of the model's vocabulary.
        directory: Where to write `PERPLEXITY_FILE`.
    """
    word_count = sum(len(text.split()) for text in texts)
    unit_perplexity, word_perplexity = (
        math.exp(min(MAX_LOG_PERPLEXITY, -log_prob / (count + len(texts))))
        for count in (unit_count, word_count)
    )
    log.info(
        "The %s has a validation perplexity of %.2f, or %.2f per word.",
        name,
        unit_perplexity,
        word_perplexity,
    )
    row = {
        "lm": name,
        "units": unit_count,
        "unknown": unknown_count,
        "perplexity": unit_perplexity,
        "word_perplexity": word_perplexity,
    }
    write_tsv(pd.DataFrame([row]), directory / PERPLEXITY_FILE)
