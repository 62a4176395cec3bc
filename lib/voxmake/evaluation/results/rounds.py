"""The table of a bundle's pseudo-labelling rounds."""

from pathlib import Path

from voxmake.utils.tsv import read_tsv

ROUNDS_FILE = "rounds.tsv"
# The published table of model-labelled segments, in an experiment's directory.
LABELS_TABLE = "pseudo_labels.tsv"
# The cells of a column that says whether something holds.
YES, NO = "yes", "no"


def read_published_round(bundle_directory: Path) -> dict[str, str] | None:
    """Return the row of the round that gave the bundle, or None if its recipe has no `corpus.unlabeled`."""
    return next((row for row in read_tsv(bundle_directory / ROUNDS_FILE) if row["published"] == YES), None)


def describe_published_round(bundle_directory: Path) -> list[str]:
    """Return the note for scores and the model card, or no note if the recipe has no `corpus.unlabeled`."""
    row = read_published_round(bundle_directory)
    if not row:
        return []
    if row["round"] == "0":
        return ["The model has learnt from no model-labelled speech, which raised its validation error."]
    return [
        f"The model is from round {row['round']} of pseudo-labelling, which also trained on "
        f"{float(row['model_labelled_hours']):.3g} hours of model-labelled speech that no person has checked."
    ]
