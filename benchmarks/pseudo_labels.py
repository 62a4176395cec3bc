"""Trains `quick` on one hour of Iban, alone and with the other six hours as `corpus.unlabeled`.

The hour is every seventh training clip. The other clips are given without their text, except those of the
speakers that `quick` holds out for validation, whom no round may train on. The test set is scored once for
each of the two recipes, which share their first training. Repeating the command resumes it.
"""

import argparse
from pathlib import Path

import yaml
from corpus_tables import CONFIG_FILE, build_target, read_iban
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.evaluation.results.files import read_splits
from voxmake.evaluation.results.rounds import LABELS_TABLE, ROUNDS_FILE
from voxmake.utils.tables import read_table
from voxmake.utils.tsv import read_tsv

LANGUAGE = "iba"
CLIPS_PER_LABELLED_CLIP = 7
BASELINE, SELF_TRAINED = "hour", "hour-and-unlabeled"


def write_config(arguments: argparse.Namespace) -> None:
    baseline = {
        "extends": "quick",
        "languages": [LANGUAGE],
        "corpus": {"splits": {"train": "train.csv", "test": "test.csv"}},
        "train": {"minutes": arguments.minutes},
    }
    self_trained = {
        "extends": BASELINE,
        "corpus": {"unlabeled": "unlabeled.csv", "unlabeled_parts": 2},
        "pseudo_labels": arguments.pseudo_labels,
    }
    config = {"recipes": {BASELINE: baseline, SELF_TRAINED: self_trained}}
    (arguments.directory / CONFIG_FILE).write_text(yaml.safe_dump(config))


def build_result(arguments: argparse.Namespace, recipe: str, name: str) -> Path:
    return build_target(arguments.directory, Path("results", recipe, LANGUAGE, name), arguments.cores)


def list_held_out_speakers(working_directory: Path, experiment_directory: Path) -> set[str]:
    splits = read_splits(experiment_directory)["splits"]
    train, valid = (
        set(read_table(working_directory / splits[name]["manifest"] / MANIFEST_FILE)["speaker"])
        for name in ("train", "valid")
    )
    return valid - train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the unpacked corpus, which has data/train and data/wav")
    parser.add_argument("directory", type=Path, help="the working directory to create")
    parser.add_argument("--minutes", type=float, default=10, help="train.minutes, which each round takes")
    parser.add_argument("--pseudo-labels", type=yaml.safe_load, default={}, help="such as '{rounds: 2}'")
    parser.add_argument("--cores", default="all")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth clip of each table, to try it")
    arguments = parser.parse_args()
    directory = arguments.directory = arguments.directory.absolute()
    directory.mkdir(parents=True, exist_ok=True)
    write_config(arguments)

    train, test = (read_iban(arguments.corpus.absolute(), split) for split in ("train", "test"))
    is_labelled = train.index % CLIPS_PER_LABELLED_CLIP == 0
    train[is_labelled][:: arguments.stride].to_csv(directory / "train.csv", index=False)
    test[:: arguments.stride].to_csv(directory / "test.csv", index=False)
    held_out = list_held_out_speakers(directory, build_result(arguments, BASELINE, "data.tsv").parent)
    unlabeled = train[~is_labelled & ~train["speaker"].isin(held_out)][:: arguments.stride]
    unlabeled[["audio"]].to_csv(directory / "unlabeled.csv", index=False)

    tables = [build_result(arguments, recipe, "wer.tsv") for recipe in (BASELINE, SELF_TRAINED)]
    baseline_wer, self_trained_wer = (float(read_tsv(table)[0]["err"]) for table in tables)
    print(f"Speakers held out for validation, also from the unlabelled clips: {', '.join(sorted(held_out))}")
    for name in ("data.tsv", f"model/{ROUNDS_FILE}"):
        print((tables[1].parent / name).read_text())
    print(f"The labels are in {tables[1].with_name(LABELS_TABLE)}.")
    print(
        f"Test WER: {baseline_wer:.2f} from the labelled clips alone, and {self_trained_wer:.2f} with the "
        f"unlabelled ones, which is {1 - self_trained_wer / baseline_wer:.1%} fewer word errors."
    )


if __name__ == "__main__":
    main()
