"""The pseudo_label stage: transcribes one part of `corpus.unlabeled`, and rates each transcript."""

from pathlib import Path

import pandas as pd

from voxmake.config.decoding import DecodeSettings
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.pseudo_labels import LABELS_FILE
from voxmake.data.stored_utterances import open_utterances
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.pseudo_labels import PseudoLabel, iter_pseudo_labels
from voxmake.models.bundle import Bundle
from voxmake.utils.devices import acquire_device
from voxmake.utils.logs import show_progress
from voxmake.utils.tables import read_arrow_table, write_table


def run(
    model: Path,
    manifest: Path,
    shards: list[Path],
    decode: DecodeSettings,
    search_version: int,
    output_directory: Path,
) -> None:
    """Add `text` and `confidence` to the `manifest` of a `screen` stage. `search_version` is only hashed."""
    bundle, rows = Bundle.load(model), read_arrow_table(manifest / MANIFEST_FILE)
    settings = decode.with_tuned_weights(bundle.settings.decode)
    # The decode stage's directory holds the locks, so that the two stages do not take the same GPU.
    with acquire_device(output_directory.parent.with_name("decode")) as device:
        results = iter_pseudo_labels(
            LoadedModel.from_bundle(bundle, device), open_utterances(rows, shards), settings
        )
        labels = pd.DataFrame(show_progress(results, "label", len(rows)), columns=PseudoLabel._fields)
    labels = labels.astype({"row": int, "text": str, "confidence": float}).set_index("row")
    write_table(rows.to_pandas().join(labels), output_directory / LABELS_FILE)
