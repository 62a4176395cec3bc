"""The per-utterance score table, from which reports and comparisons are built."""

from collections.abc import Container, Mapping

import pandas as pd

from voxmake.evaluation.scoring.errors import EditAlignment

# Copied from the manifest. The last three locate the audio.
MANIFEST_COLUMNS = ["id", "speaker", "text", "samples", "shard", "offset", "size"]
# For each scoring unit, the columns of the error count and of the reference length.
COUNT_COLUMNS = {"word": ("word_errors", "words"), "char": ("character_errors", "characters")}


def build_utterance_table(
    manifest: pd.DataFrame,
    hypotheses: Mapping[str, str],
    word_alignments: Mapping[str, EditAlignment],
    character_alignments: Mapping[str, EditAlignment],
    unspaced_ids: Container[str],
) -> pd.DataFrame:
    """Return a row for each utterance in `word_alignments`, whose `steps` column is that alignment's.

    The mappings are keyed by utterance id. `unspaced_ids` are those in languages written without spaces.
    """
    table = manifest.loc[manifest["id"].isin(word_alignments), MANIFEST_COLUMNS]
    utterance_ids = table["id"].tolist()
    columns: dict[str, object] = {
        "hypothesis": [hypotheses.get(utterance_id, "") for utterance_id in utterance_ids],
        "steps": [word_alignments[utterance_id].steps for utterance_id in utterance_ids],
        "is_unspaced": [utterance_id in unspaced_ids for utterance_id in utterance_ids],
    }
    for unit, alignments_by_id in (("word", word_alignments), ("char", character_alignments)):
        error_column, length_column = COUNT_COLUMNS[unit]
        alignments = [alignments_by_id[utterance_id] for utterance_id in utterance_ids]
        columns[error_column] = [alignment.error_count for alignment in alignments]
        columns[length_column] = [len(alignment.reference) for alignment in alignments]
    return table.assign(**columns)
