"""The select_round stage: chooses the round of pseudo-labelling with the lowest validation error."""

import logging
from pathlib import Path

import pandas as pd

from voxmake.data.pseudo_labels import LABELS_FILE
from voxmake.evaluation.results.rounds import NO, ROUNDS_FILE, YES
from voxmake.training.run_files import RUN_NAME_FILE
from voxmake.utils.files import link_files
from voxmake.utils.tables import read_table
from voxmake.utils.tsv import read_tsv, write_tsv

log = logging.getLogger(__name__)


def run(
    models: list[Path],
    train_outputs: list[Path],
    scores: list[Path],
    selections: list[Path],
    sample_rate: int,
    output_directory: Path,
) -> None:
    """Link the best bundle, and add a table of all rounds. Of equally good rounds, the last is chosen.

    `selections` has an entry for each round from 1, and the other inputs one for each round from 0.
    """
    kept_lengths = [pd.Series(dtype=int), *map(_read_kept_lengths, selections)]
    table = pd.DataFrame(
        {
            "round": range(len(models)),
            "model_labelled_utterances": list(map(len, kept_lengths)),
            "model_labelled_hours": [f"{lengths.sum() / sample_rate / 3600:.4f}" for lengths in kept_lengths],
            "valid_wer": [float(read_tsv(directory / "wer.tsv")[0]["err"]) for directory in scores],
            "valid_cer": [float(read_tsv(directory / "cer.tsv")[0]["err"]) for directory in scores],
        }
    )
    best_round = table.sort_values(["valid_wer", "valid_cer", "round"], ascending=[True, True, False]).index[
        0
    ]
    table["published"] = [YES if index == best_round else NO for index in table.index]
    table["run"] = [(directory / RUN_NAME_FILE).read_text() for directory in train_outputs]
    link_files(models[best_round], output_directory)
    write_tsv(table, output_directory / ROUNDS_FILE)
    log.info("Round %d is the best on the validation set:\n%s", best_round, table.to_string(index=False))


def _read_kept_lengths(selection: Path) -> pd.Series:
    labels = read_table(selection / LABELS_FILE, ["samples", "is_kept"])
    return labels["samples"][labels["is_kept"]]
