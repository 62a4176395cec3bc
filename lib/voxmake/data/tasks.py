"""Expands a manifest to one row for each task, and writes OWSM's three text files."""

import json
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from voxmake.config.data import TextSettings
from voxmake.data.manifest import ROW_CHUNK_SIZE
from voxmake.text.clean import clean_text
from voxmake.text.symbols import ASR, NO_TEXT, TRANSLATE, format_symbol

TEXT_FILES = ("text", "text.ctc", "text.prev")


def expand_tasks(manifest: pd.DataFrame, text_settings: TextSettings) -> pd.DataFrame:
    """Give each row a task, and add a row with the same audio for each translation.

    A row without a prompt gets the text of the preceding window for the same task.
    """
    missing_columns = [
        name for name in ("task", "transcript", "prompt", "translations") if name not in manifest
    ]
    rows = manifest.assign(**dict.fromkeys(missing_columns, "")).reset_index(drop=True)
    has_no_task = rows["task"] == ""
    rows = rows.assign(
        task=rows["task"].mask(has_no_task, ASR),
        transcript=rows["transcript"].mask(has_no_task, rows["text"]),
    )
    indices, tasks, texts = [], [], []
    for index, translations in rows["translations"][has_no_task & (rows["translations"] != "")].items():
        for language, translation in json.loads(translations).items():
            if text := clean_text(translation, text_settings, language):
                indices.append(index)
                tasks.append(TRANSLATE + language)
                texts.append(text)
    if indices:
        translation_rows = rows.loc[indices].assign(task=tasks, text=texts, prompt="")
        for name in ("id", "previous"):
            ids = translation_rows[name]
            translation_rows[name] = (ids + "_" + translation_rows["task"]).where(ids != "", "")
        rows = pd.concat((rows, translation_rows), ignore_index=True).sort_values("id")
    needs_prompt = (rows["previous"] != "") & (rows["prompt"] == "")
    if needs_prompt.any():
        texts_by_id = rows.drop_duplicates("id").set_index("id")["text"]
        rows.loc[needs_prompt, "prompt"] = rows["previous"][needs_prompt].map(texts_by_id).fillna("")
    return rows.drop(columns=["previous", "translations"])


def write_text_files(rows: pd.DataFrame, output_directory: Path) -> None:
    """Write TEXT_FILES, all with the same ids in the same order."""
    with ExitStack() as stack:
        files = [
            stack.enter_context((output_directory / name).open("w", encoding="utf-8")) for name in TEXT_FILES
        ]
        for start in range(0, len(rows), ROW_CHUNK_SIZE):
            chunk = rows.iloc[start : start + ROW_CHUNK_SIZE]
            targets = ("<" + chunk["lang"] + "><" + chunk["task"] + "> " + chunk["text"]).str.rstrip()
            transcripts, prompts = (
                chunk[name].replace("", format_symbol(NO_TEXT)) for name in ("transcript", "prompt")
            )
            for file, values in zip(files, (targets, transcripts, prompts), strict=True):
                file.writelines((chunk["id"] + " " + values + "\n").tolist())
