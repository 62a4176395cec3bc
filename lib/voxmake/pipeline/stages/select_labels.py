"""The select_labels stage: makes a round's training manifest, from transcripts and a model's labels."""

import logging
from pathlib import Path

import pandas as pd

from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.pseudo_labels import ID_PREFIX, LABELS_FILE, compute_sampling_weight, select_confident
from voxmake.utils.errors import UserError
from voxmake.utils.tables import read_table, write_table

log = logging.getLogger(__name__)


def run(
    manifest: Path,
    pseudo_labels: list[Path],
    corpus_name: str,
    first_shard: int,
    keep: float,
    min_transcribed: float,
    output_directory: Path,
) -> None:
    """Append the most confident `pseudo_labels` to `manifest`, and give each row a sampling `weight`.

    The audio of `pseudo_labels[i]` is in the round's shard `first_shard + i`.
    """
    tables = (read_table(directory / LABELS_FILE) for directory in pseudo_labels)
    labels = pd.concat(
        [table.assign(shard=index) for index, table in enumerate(tables, first_shard)], ignore_index=True
    )
    if not len(labels):
        raise UserError(
            "corpus.unlabeled has no usable speech outside the recipe's splits. Request data.tsv, and see "
            "rejected.tsv beside it for the reasons. Then add other recordings, or remove corpus.unlabeled."
        )
    labels["is_kept"] = select_confident(labels, keep)
    write_table(labels, output_directory / LABELS_FILE)

    transcribed, kept = read_table(manifest / MANIFEST_FILE), labels[labels["is_kept"]]
    if "corpus" in transcribed:
        # `train.weights` treats the segments as utterances of the recipe's own corpus.
        languages = transcribed["lang"][transcribed["corpus"] == corpus_name]
        kept = kept.assign(corpus=corpus_name, lang=next(iter(languages), ""))
    weight = compute_sampling_weight(transcribed["samples"].sum(), kept["samples"].sum(), min_transcribed)
    kept = kept.assign(id=ID_PREFIX + kept["id"], speaker="", weight=weight)
    transcribed = transcribed.assign(weight=1.0)
    columns = transcribed.columns.intersection(kept.columns)
    write_table(pd.concat([transcribed[columns], kept[columns]]), output_directory / MANIFEST_FILE)
    if len(kept):
        log.info(
            "Keeping %d of %d model-labelled segments, which have a confidence of at least %.3f.",
            len(kept),
            len(labels),
            kept["confidence"].min(),
        )
    else:
        log.warning(
            "The model recognises no word in corpus.unlabeled, so this round has only the transcripts."
        )
