import json
import shutil
from pathlib import Path
from typing import Any

from voxmake.config.bundle import BundleSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.evaluation.results.card import CARD_FILE, create_model_card
from voxmake.evaluation.results.files import write_origin
from voxmake.evaluation.results.rounds import describe_published_round

SYNTHETIC_WARNING = " That corpus is synthetic speech (eSpeak NG), so the model is of no use on real speech."


def run(bundle_directory: Path, description_json: str, origin_file: Path, output_directory: Path) -> None:
    """Copy a stored bundle, and add the recipe's decoding settings and a model card.

    `description_json` comes from `Targets.describe_model`.
    """
    description = json.loads(description_json)
    shutil.copytree(
        bundle_directory, output_directory, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True
    )
    settings = BundleSettings.read(bundle_directory)
    decode = DecodeSettings.from_stored(description["decode"]).with_tuned_weights(settings.decode)
    settings = settings.model_copy(update={"decode": decode})
    for directory in (output_directory, *output_directory.glob("by-*")):
        BundleSettings.read(directory).model_copy(update={"decode": decode}).write(directory)
    title = f"{description['recipe']}, {description['language']}"
    summary = "\n\n".join([_format_summary(description), *describe_published_round(bundle_directory)])
    card = create_model_card(title, summary, settings, description["training"])
    (output_directory / CARD_FILE).write_text(card, encoding="utf-8")
    write_origin(origin_file, [bundle_directory, description_json])


def _format_summary(description: dict[str, Any]) -> str:
    pretrained_name, corpus, recipe = description["start"], description["corpus"], description["recipe"]
    if description["training"]:
        method = f"fine-tuned from {pretrained_name}" if pretrained_name else "trained"
        summary = f"A speech recogniser, {method} on `{corpus}` by voxmake's `{recipe}` recipe."
        if description["synthetic"]:
            return summary + SYNTHETIC_WARNING
    else:
        summary = f"A speech recogniser, converted from {pretrained_name}. Its licence is the original's."
    if description["credit"]:
        summary += f"\n\nIt has learnt from {description['credit']}"
    return summary
