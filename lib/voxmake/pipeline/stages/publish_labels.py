"""Publishes a round's labels as a table that is also valid as a training split."""

import json
from pathlib import Path

import pandas as pd

from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.unlabeled import UnlabeledListing
from voxmake.data.pseudo_labels import LABELS_FILE, MODEL_LABELLED, get_recording_id
from voxmake.evaluation.results.files import write_origin
from voxmake.evaluation.results.rounds import LABELS_TABLE, NO, YES, read_published_round
from voxmake.utils.errors import make_printable
from voxmake.utils.tables import read_table
from voxmake.utils.tsv import write_tsv


def run(bundle_directory: Path, selections: list[Path], recordings_json: str, origin_file: Path) -> None:
    """Write the labels of the bundle's round, or else those that round 0's model made for round 1.

    `selections` has an entry for each round from 1. `recordings_json` comes from `Targets.locate_unlabeled`,
    because the store does not record where the audio is.
    """
    published_round = read_published_round(bundle_directory)
    assert published_round
    labels = read_table(selections[max(1, int(published_round["round"])) - 1] / LABELS_FILE).sort_values("id")
    paths, options = json.loads(recordings_json)
    listing = UnlabeledListing.from_paths(paths, ManifestOptions.from_stored(options))
    rows_by_id = {row.id: row for row in listing.rows}
    rows = [rows_by_id.get(get_recording_id(segment_id)) for segment_id in labels["id"]]
    channels = [str(row.channel) if row and row.channel is not None else "" for row in rows]
    table = pd.DataFrame(
        {
            "id": labels["id"],
            "audio": list(map(_format_audio_path, rows)),
            **({"channel": channels} if any(channels) else {}),
            **labels[["start", "end", "text", "confidence"]],
            "kept": labels["is_kept"].map({True: YES, False: NO}),
            "label_source": MODEL_LABELLED,
        }
    )
    write_tsv(table, origin_file.with_name(LABELS_TABLE), decimals=3)
    write_origin(origin_file, [bundle_directory, recordings_json])


def _format_audio_path(row: InputRow | None) -> str:
    """It is empty for audio that a table cannot name, and for a recording that has just been removed."""
    if not row or row.command or row.embedded or row.other_channels or row.ark_offset is not None:
        return ""
    return make_printable(str(row.audio))
