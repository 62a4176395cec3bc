"""The files under results/<recipe>/ that other code reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from voxmake.config.decoding import DecodeSettings
from voxmake.utils.files import read_versioned, write_text
from voxmake.utils.fingerprint import compute_file_digest

# The format version of the hidden JSON files beside the scores.
FORMAT = 1
METRICS = ("wer", "cer", "ter")
# The additional tables of a multitask recipe.
TASK_TABLES = ("bleu", "lid", "confusions", "languages")
NOTES_FILE = "notes.txt"
# The store paths of each split.
SPLITS_FILE = ".splits.json"
# The weights and search settings that produced a test set's scores.
PROVENANCE_FILE = ".provenance.json"
# The paths from which a directory was published.
ORIGIN_FILE = ".origin"
# In a test set's directory: the recipe, the values resolved by training and tuning, and per-utterance errors.
RECIPE_FILE = ".recipe.json"
RESOLVED_FILE = ".resolved.json"
UTTERANCES_FILE = "utterances.parquet"
# The first line of NOTES_FILE where `is_synthetic` holds.
SYNTHETIC_NOTE = "Synthetic speech (eSpeak NG): these scores say nothing about real speech."


def get_provenance(bundle_directory: Path, search: DecodeSettings) -> dict[str, object]:
    """Return the content of PROVENANCE_FILE."""
    weights = [compute_file_digest(path) for path in sorted(bundle_directory.glob("*.safetensors"))]
    return {"weights": weights, "search": search.to_hash_dict()}


def write_origin(origin_path: Path, sources: Iterable[object]) -> None:
    """Record the sources of published files, so that the planner can detect when they are stale."""
    write_text(origin_path, "".join(f"{source}\n" for source in sources))


def read_notes(directory: Path) -> list[str]:
    return (directory / NOTES_FILE).read_text(encoding="utf-8").splitlines()


def merge_notes(directories: Sequence[Path]) -> list[str]:
    """Return the distinct notes. One that holds for only some of `directories` starts with their names."""
    names_by_note: dict[str, list[str]] = {}
    for directory in directories:
        for note in read_notes(directory):
            names_by_note.setdefault(note, []).append(directory.name)
    return [
        note if len(names) == len(directories) else f"{', '.join(names)}: {note}"
        for note, names in names_by_note.items()
    ]


def is_synthetic(test_set_directory: Path) -> bool:
    """Whether the recipe behind these published scores synthesizes any of its corpora."""
    path = test_set_directory / RECIPE_FILE
    if not path.exists():
        return False
    recipe = read_versioned(path, FORMAT)
    return any(corpus["synthesis"] is not None for corpus in (recipe["corpus"], *recipe["mix"]))


def is_scored_in_characters(test_set_directory: Path) -> bool:
    """Whether wer.tsv counts only characters, as it does for a script without spaces."""
    # Imported here, because planning imports this module and does not need Arrow.
    from voxmake.utils.tables import read_arrow_table

    table = read_arrow_table(test_set_directory / UTTERANCES_FILE, ["is_unspaced"])
    return all(table["is_unspaced"].to_pylist())


def read_splits(directory: Path) -> dict[str, Any]:
    """Return the sample rate under `rate`, and each split's `manifest` and `shards` paths under `splits`."""
    return read_versioned(directory / SPLITS_FILE, FORMAT)
