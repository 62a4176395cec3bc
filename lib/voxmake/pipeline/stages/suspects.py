"""The suspects stage: finds the training utterances whose text is probably wrong."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.stored_utterances import open_utterances
from voxmake.inference.label_check import iter_label_scores
from voxmake.inference.loaded_model import LoadedModel
from voxmake.models.bundle import Bundle
from voxmake.utils.devices import acquire_device
from voxmake.utils.logs import show_progress
from voxmake.utils.tables import read_arrow_table
from voxmake.utils.tsv import write_tsv

SUSPECTS_FILE = "suspects.tsv"


def run(model: Path, manifests: list[Path], shards: list[Path], output_directory: Path) -> None:
    """Rank the utterances by the mismatch between their text and their audio, worst first."""
    bundle = Bundle.load(model)
    bundle.settings.model.require_ctc(SUSPECTS_FILE)
    rows = pa.concat_tables(read_arrow_table(manifest / MANIFEST_FILE) for manifest in manifests)
    if "task" in rows.column_names:
        rows = rows.filter(pc.field("task") == "asr")
    table = rows.select(["id", "text", "where"]).to_pandas()
    # The decode stage's directory holds the locks, so that the two stages do not take the same GPU.
    with acquire_device(output_directory.parent.with_name("decode")) as device:
        loaded = LoadedModel.from_bundle(bundle, device)
        label_scores = iter_label_scores(loaded, open_utterances(rows, shards), table["text"])
        scores = pd.DataFrame(show_progress(label_scores, "suspects", len(table)))
    table = table.join(scores.set_index("row")).sort_values(["score", "id"], ascending=[False, True])
    write_tsv(
        table[["id", "score", "text", "hypothesis", "where"]], output_directory / SUSPECTS_FILE, decimals=3
    )
