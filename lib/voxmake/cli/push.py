"""Selects the files that `voxmake push` uploads to the Hub."""

import json
from pathlib import Path

from voxmake.config.bundle import SETTINGS_FILE
from voxmake.evaluation.results.card import CARD_FILE, add_scores_to_card, create_model_card
from voxmake.evaluation.results.files import (
    PROVENANCE_FILE,
    get_provenance,
    is_scored_in_characters,
    merge_notes,
)
from voxmake.models.bundle import Bundle
from voxmake.utils.errors import UserError
from voxmake.utils.tsv import read_tsv


def collect_files_to_push(bundle_directory: Path) -> dict[str, Path | bytes]:
    """Return, by file name, only the files that the bundle lists, and a card with its current scores."""
    if not (bundle_directory / SETTINGS_FILE).is_file():
        raise UserError(
            f"{bundle_directory} is not a bundle. Specify results/<recipe>/<lang>/model, "
            "or convert it with `voxmake import`."
        )
    bundle = Bundle.load(bundle_directory)
    if (bundle_directory / CARD_FILE).exists():
        card = (bundle_directory / CARD_FILE).read_text(encoding="utf-8")
    else:
        card = create_model_card("A speech recogniser", "A voxmake bundle.", bundle.settings)
    # The experiment directory may also contain stale scores of an earlier model or search.
    provenance = get_provenance(bundle_directory, bundle.decode_settings)
    test_set_directories = [
        path.parent
        for path in sorted(bundle_directory.resolve().parent.glob(f"*/{PROVENANCE_FILE}"))
        if json.loads(path.read_bytes()) == provenance and read_tsv(path.with_name("wer.tsv"))
    ]
    if test_set_directories:
        rows = tabulate_scores(test_set_directories)
        card = add_scores_to_card(card, rows, merge_notes(test_set_directories))
    files: dict[str, Path | bytes] = {name: bundle_directory / name for name in bundle.settings.list_files()}
    return files | {CARD_FILE: card.encode()}


def tabulate_scores(test_set_directories: list[Path]) -> list[list[str]]:
    """Return the card's table with its header. A test set in a script without spaces has no WER."""
    has_words = not all(map(is_scored_in_characters, test_set_directories))
    rows = [["Test set", "Utterances", "WER" if has_words else "CER", "95% interval", "CER"]]
    for directory in test_set_directories:
        wer, cer = (read_tsv(directory / name)[0] for name in ("wer.tsv", "cer.tsv"))
        suffix = " (CER)" if has_words and is_scored_in_characters(directory) else ""
        interval = f"{wer['err_low']} to {wer['err_high']}"
        rows.append([wer["testset"], wer["sentences"], wer["err"] + suffix, interval, cer["err"]])
    return rows if has_words else [row[:-1] for row in rows]
