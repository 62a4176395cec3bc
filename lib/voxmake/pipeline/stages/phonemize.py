import logging
from pathlib import Path

import pandas as pd

from voxmake.config.data import PhonemeSettings
from voxmake.data.manifest import (
    MANIFEST_FILE,
    PHONEMES_FILE,
    REJECTED_FILE,
    Rejection,
    build_rejection_table,
)
from voxmake.pipeline.stages._corpus import log_rejections
from voxmake.text.phonemes import create_pronouncer, phonemize
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table

log = logging.getLogger(__name__)

# The `action` in rejected.tsv of a test utterance that cannot be phonemized.
SCORED_UNCHANGED = "scored as it stands"


def run(
    manifest: Path,
    phonemes: PhonemeSettings,
    split: str,
    is_test: bool,
    threads: int,
    output_directory: Path,
    has_tags: bool = False,
) -> None:
    """Replace a manifest's `text` with phonemes, and keep the orthography in the column `original`."""
    utterances = read_table(manifest / MANIFEST_FILE)
    pronunciation_by_text = phonemize(utterances["text"], phonemes, threads, has_tags)
    pronunciations = [pronunciation_by_text[text] for text in utterances["text"]]

    rejections = []
    for utterance_id, location, text in utterances[["id", "where", "text"]].itertuples(index=False):
        pronunciation = pronunciation_by_text[text]
        if pronunciation.unknown_words:
            reason = f"the dictionary lacks {', '.join(pronunciation.unknown_words)}"
            rejections.append(Rejection(utterance_id, location, reason, "Add the word to it."))
        elif text and not pronunciation.phonemes:
            reason = "its text gives no phonemes"
            rejections.append(Rejection(utterance_id, location, reason, "Spell it out in words."))
    if is_test:
        rejections = [rejection._replace(action=SCORED_UNCHANGED) for rejection in rejections]
    rejected = build_rejection_table(rejections)
    if 2 * log_rejections(rejected, split) > len(utterances):
        raise UserError(
            f"{len(rejections)} of {len(utterances)} {split} utterances cannot be pronounced. "
            "Check `phonemes`."
        )

    utterances = utterances.assign(
        original=utterances["text"],
        text=pd.array(
            [pronunciation.phonemes for pronunciation in pronunciations], dtype=utterances["text"].dtype
        ),
        has_switched=[pronunciation.has_switched for pronunciation in pronunciations],
    )
    if switch_count := utterances["has_switched"].sum():
        log.warning("%s: in %d utterances, eSpeak NG switched to another language.", split, switch_count)
    if not is_test:
        utterances = utterances[~utterances["id"].isin(rejected["id"])]
    write_table(utterances, output_directory / MANIFEST_FILE)
    all_rejected = pd.concat((read_table(manifest / REJECTED_FILE), rejected)).astype({"id": str})
    write_table(all_rejected, output_directory / REJECTED_FILE)
    (output_directory / PHONEMES_FILE).write_text(create_pronouncer(phonemes).name, encoding="utf-8")
