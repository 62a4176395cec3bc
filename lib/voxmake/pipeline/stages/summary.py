import json
from pathlib import Path

import pandas as pd

from voxmake.corpora.reader import TRAINING_SPLITS
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.leakage import OverlapCounter, recover_sample_digests
from voxmake.data.manifest import LEFT_OUT, MANIFEST_FILE, REJECTED_FILE, SCORED_AS_DELETED
from voxmake.data.pseudo_labels import MODEL_LABELLED, TRANSCRIBED, UNLABELED_SPLIT
from voxmake.data.validation_split import HELD_OUT_COLUMN
from voxmake.evaluation.results.files import FORMAT, SPLITS_FILE
from voxmake.utils.tables import read_arrow_table, read_table
from voxmake.utils.tsv import write_tsv


def run(
    manifests: list[Path],
    labels: list[Path],
    unlabeled_manifests: list[Path],
    shards_by_split: dict[str, list[str]],
    sample_rate: int,
    output_directory: Path,
) -> None:
    """Write data.tsv and rejected.tsv. `shards_by_split` has the splits in the order of `manifests`."""
    manifests_by_split = dict(zip(shards_by_split, manifests, strict=True))
    rows, rejection_tables, overlap_counter = [], [], None
    for split, directory in manifests_by_split.items():
        if split in TRAINING_SPLITS and labels:
            # The labels stage rejects further utterances.
            stage_directories, utterances = [directory, labels[0] / split], read_examples(labels[0] / split)
        else:
            stage_directories, utterances = [directory], read_arrow_table(directory / MANIFEST_FILE)
        rejected = pd.concat(read_table(path / REJECTED_FILE) for path in stage_directories)
        rejected_count = int((rejected["action"] == LEFT_OUT).sum())
        row = {
            "split": split,
            "utterances": len(utterances),
            "hours": utterances["samples"].to_numpy().sum() / sample_rate / 3600,
            "speakers": len(set(utterances["speaker"].unique().to_pylist()) - {""}),
            "read": len(utterances) + rejected_count,
            "rejected": rejected_count,
            "unreadable": int((rejected["action"] == SCORED_AS_DELETED).sum()),
        }
        manifest = read_table(directory / MANIFEST_FILE)
        if "has_switched" in manifest:
            row["language_switches"] = int(manifest["has_switched"].sum())
        if split == "valid" and HELD_OUT_COLUMN in manifest:
            # Each corpus of a mix has its own unit, and one with a `valid` split has none.
            row[HELD_OUT_COLUMN] = ", ".join(sorted(set(manifest[HELD_OUT_COLUMN].unique()) - {""}))
        if split == "train":
            overlap_counter = OverlapCounter(manifest)
        elif overlap_counter:
            shards = (list(map(Path, shards_by_split[name])) for name in ("train", split))
            row |= overlap_counter.count(manifest, recover_sample_digests(*shards))
        rows.append(row)
        rejection_tables.append(rejected.assign(split=split))
    if unlabeled_manifests:
        row, rejected = _summarize_unlabeled(unlabeled_manifests, sample_rate)
        rows.append(row)
        rejection_tables.append(rejected)
    summary = pd.DataFrame(rows).convert_dtypes().astype({"hours": float})
    if unlabeled_manifests:
        summary["label_source"] = [TRANSCRIBED] * len(manifests) + [MODEL_LABELLED]
    write_tsv(summary, output_directory / "data.tsv", decimals=4)
    all_rejected = pd.concat(rejection_tables)[["split", "id", "action", "reason", "where", "fix"]]
    write_tsv(all_rejected, output_directory / "rejected.tsv")
    splits = {
        split: {"manifest": str(directory), "shards": shards_by_split[split]}
        for split, directory in manifests_by_split.items()
    }
    (output_directory / SPLITS_FILE).write_text(
        json.dumps({"format": FORMAT, "rate": sample_rate, "splits": splits})
    )


def _summarize_unlabeled(manifests: list[Path], sample_rate: int) -> tuple[dict[str, object], pd.DataFrame]:
    """Return the row of the segments that each round of pseudo-labelling labels, and their rejections."""
    lengths = pd.concat(read_table(directory / MANIFEST_FILE, ["samples"]) for directory in manifests)[
        "samples"
    ]
    rejected = pd.concat(read_table(directory / REJECTED_FILE) for directory in manifests)
    row = {
        "split": UNLABELED_SPLIT,
        "utterances": len(lengths),
        "hours": lengths.sum() / sample_rate / 3600,
        "read": len(lengths) + len(rejected),
        "rejected": len(rejected),
    }
    return row, rejected.assign(split=UNLABELED_SPLIT).sort_values("id")
