"""Reads and writes the sentences on which a language model is trained and validated."""

import logging
from pathlib import Path

import pandas as pd

from voxmake.config.data import PhonemeSettings
from voxmake.models.ngram.encoding import encode_sentences
from voxmake.text.phonemes import phonemize
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table

log = logging.getLogger(__name__)

# The held-out sentences that are in `lm.text`, and whether the lines that have them were removed.
HELD_OUT_FILE = "held_out.parquet"
# A word list is stored like a split with one word in each sentence.
WORD_LIST_NAME = "words"


def write_sentences(sentences: list[str], directory: Path, split: str) -> None:
    write_table(pd.DataFrame({"text": sentences}), directory / f"{split}.parquet")


def read_sentences(directory: Path, split: str) -> list[str]:
    return read_table(directory / f"{split}.parquet")["text"].tolist()


def write_held_out_matches(is_removed_by_text: dict[str, bool], directory: Path) -> None:
    table = pd.DataFrame(sorted(is_removed_by_text.items()), columns=["text", "is_removed"])
    write_table(table.astype({"text": str, "is_removed": bool}), directory / HELD_OUT_FILE)


def count_held_out_matches(manifest: pd.DataFrame, directory: Path) -> tuple[int, int]:
    """Count the utterances of `manifest` whose lines were removed from `lm.text`, and those kept."""
    matches, texts = read_table(directory / HELD_OUT_FILE), get_orthography(manifest)
    is_removed = matches["is_removed"]
    return int(texts.isin(matches["text"][is_removed]).sum()), int(
        texts.isin(matches["text"][~is_removed]).sum()
    )


def get_orthography(manifest: pd.DataFrame) -> pd.Series:
    """Return the text as it was before any phonemizer."""
    return manifest["original" if "original" in manifest else "text"]


def select_usable_lines(
    lines: list[str], name: str, phonemes: PhonemeSettings | None, tokenizer: Tokenizer, threads: int
) -> list[tuple[str, str]]:
    """Return each line that the vocabulary covers, with its text for training, which may be phonemes."""
    targets = lines
    if phonemes:
        pronunciations = phonemize(lines, phonemes, threads, bool(tokenizer.tags))
        targets = [
            "" if pronunciations[line].unknown_words else pronunciations[line].phonemes for line in lines
        ]
    # A line with an out-of-vocabulary character would train the model to predict the unknown token.
    usable_lines = [
        (line, target)
        for line, target, token_ids in zip(lines, targets, encode_sentences(targets, tokenizer), strict=True)
        if target and UNKNOWN_ID not in token_ids
    ]
    if 2 * len(usable_lines) <= len(lines):
        raise UserError(
            f"The vocabulary covers only {len(usable_lines)} of the {len(lines)} lines in {name}. "
            "Give them the transcripts' letter case, punctuation and script; the `text` settings can help."
        )
    if skipped_count := len(lines) - len(usable_lines):
        log.warning("%s: %d lines are left out, as the vocabulary does not cover them.", name, skipped_count)
    return usable_lines
