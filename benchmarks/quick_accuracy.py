"""Trains `quick` on a public corpus, given as tables, and prints its choices and its error rates.

Only the validation set is scored unless --test is given, so that settings are never tuned on the test set.
Runs in one directory share their prepared data.
"""

import argparse
from functools import partial
from pathlib import Path

import yaml
from corpus_tables import CONFIG_FILE, build_target, read_an4, read_asterisk, read_iban
from voxmake.config.merge import merge_nested

LANGUAGES = {"iban": "iba", "an4": "en", "asterisk-en": "en", "asterisk-es": "es"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=LANGUAGES)
    parser.add_argument("source", type=Path, help="Iban's directory, an4.tar.gz, or /usr/share for Asterisk")
    parser.add_argument("directory", type=Path, help="the working directory")
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--stride", type=int, default=1, help="train on every Nth utterance")
    parser.add_argument("--settings", type=yaml.safe_load, default={}, help="such as '{train: {seed: 1}}'")
    parser.add_argument("--test", action="store_true", help="score the test set too")
    parser.add_argument("--cores", default="all")
    arguments = parser.parse_args()
    source, directory = arguments.source.absolute(), arguments.directory.absolute()
    language, name = LANGUAGES[arguments.corpus], f"{arguments.corpus}-{arguments.stride}"
    directory.mkdir(parents=True, exist_ok=True)

    splits = {"train": f"{name}-train.csv", "test": f"{arguments.corpus}-test.csv"}
    recipe = {"extends": "quick", "languages": [language], "corpus": {"splits": splits}}
    recipe["train"] = {"minutes": arguments.minutes}
    if arguments.corpus == "iban":
        read_split = partial(read_iban, source)
    elif arguments.corpus == "an4":
        read_split = partial(read_an4, source, unpack_directory=directory / "an4")
    else:
        read_split = partial(read_asterisk, source, language=language)
        recipe["text"] = {"lowercase": True, "strip_punctuation": True}
    read_split("train")[:: arguments.stride].to_csv(directory / splits["train"], index=False)
    read_split("test").to_csv(directory / splits["test"], index=False)
    recipes = {name: merge_nested(recipe, arguments.settings)}
    (directory / CONFIG_FILE).write_text(yaml.safe_dump({"recipes": recipes}))

    for subdirectory in ("valid", "") if arguments.test else ("valid",):
        target = Path("results", name, language, subdirectory, "wer.tsv")
        table = build_target(directory, target, arguments.cores)
        print(f"{target}\n{table.read_text()}")


if __name__ == "__main__":
    main()
