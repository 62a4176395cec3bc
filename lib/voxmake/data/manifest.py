"""Joins a split's supervisions to its audio, and records the reason for each rejected utterance."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from voxmake.audio.segment import SEGMENT_TIMES_HINT
from voxmake.config.data import DurationSettings, TextSettings
from voxmake.corpora.supervision import LOCATION_FIELDS, REQUIRED_FIELDS, Supervision
from voxmake.data.shards import UTTERANCES_FILE
from voxmake.data.silence import find_silent_utterances
from voxmake.text.clean import clean_text
from voxmake.text.symbols import ASR, get_output_language
from voxmake.text.tags import split_at_tags
from voxmake.utils.tables import read_table

MANIFEST_FILE = "manifest.parquet"
REJECTED_FILE = "rejected.parquet"
HYPOTHESES_FILE = "hypotheses.parquet"
# Accompanies a manifest of phonemes, and describes the phonemizer.
PHONEMES_FILE = "phonemes.txt"
# Values of the `action` column.
LEFT_OUT = "left out"
SCORED_AS_DELETED = "scored as deleted"
# A manifest's audio columns, with the values for a test utterance that has no readable audio.
NO_AUDIO = {"digest": "", "sample_digest": "", "samples": 0, "shard": -1, "offset": 0, "size": 0}
# Python strings take several times the memory of Arrow strings, so rows are converted in chunks.
ROW_CHUNK_SIZE = 50_000
CLEANED_FIELDS = ("text", "transcript", "prompt")

# A row from `DataFrame.itertuples`.
TableRow = Any


class Rejection(NamedTuple):
    """A row of REJECTED_FILE."""

    id: str
    where: str
    reason: str
    fix: str
    action: str = LEFT_OUT
    is_fault: bool = True  # False if the data is valid, and a setting of the recipe excludes it


class _RowFilter:
    """Drops rows from tables, and collects a `Rejection` for each."""

    def __init__(self) -> None:
        self.rejections: list[Rejection] = []

    def keep(
        self, rows: pd.DataFrame, mask: pd.Series, reject: Callable[[TableRow], Rejection]
    ) -> pd.DataFrame:
        if mask.all():
            return rows
        self.rejections.extend(map(reject, rows[~mask].itertuples(index=False)))
        return rows[mask]

    def drop_excluded(self, supervisions: Iterable[Supervision]) -> Iterator[Supervision]:
        for supervision in supervisions:
            if supervision.is_excluded:
                self.rejections.append(_reject_supervision(supervision)._replace(is_fault=False))
            else:
                yield supervision

    def drop_duplicate_ids(
        self, rows: pd.DataFrame, location_column: str, reason: str, fix: str
    ) -> pd.DataFrame:
        """Keep the first row of each id. `reason` has a placeholder for that row's location."""
        is_duplicate = rows["id"].duplicated()
        originals = rows[~is_duplicate & rows["id"].isin(rows["id"][is_duplicate])]
        locations = dict(zip(originals["id"], originals[location_column], strict=True))
        return self.keep(
            rows,
            ~is_duplicate,
            lambda row: Rejection(
                row.id, getattr(row, location_column), reason.format(locations[row.id]), fix
            ),
        )


def read_shard_tables(shard_directories: Sequence[Path], detects_silence: bool) -> pd.DataFrame:
    """Return the utterances of all shards, with each one's index in `shard_directories` as `shard`.

    The column `is_silent` is false throughout unless `detects_silence`.
    """
    tables = []
    for shard_index, directory in enumerate(shard_directories):
        table = read_table(directory / UTTERANCES_FILE)
        # Older shards lack these columns, and one split may have both older and newer shards.
        missing_columns = {name: "" for name in ("sample_digest", "fix") if name not in table}
        is_silent = find_silent_utterances(table, directory) if detects_silence else False
        table = table.assign(shard=shard_index, is_silent=is_silent, **missing_columns)
        tables.append(table[["id", "file", "fault", "fix", "is_silent", *NO_AUDIO]])
    return pd.concat(tables)


def build_manifest(
    supervisions: Iterable[Supervision],
    audio: pd.DataFrame,
    *,
    optional_fields: Sequence[str],
    has_separate_audio: bool,
    text_settings: TextSettings,
    durations: DurationSettings | None,
    sample_rate: int,
    language: str = "",
    has_tags: bool = True,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the manifest, sorted by id, and the table of rejections.

    Args:
        supervisions: The split's supervisions, including invalid ones.
        audio: The table from `read_shard_tables`.
        optional_fields: The fields of `Supervision` that become columns besides the required ones.
        has_separate_audio: Whether the audio files were listed independently of the supervisions. Only then
            can a file be a duplicate or have no supervision, and errors in audio are reported at its file.
        text_settings: How the text is cleaned.
        durations: The limits for a training split. None for a test set, which keeps every utterance that has
            a reference.
        sample_rate: That of the shards.
        language: That of the supervisions that have none.
        has_tags: Whether brackets in the text mark non-speech tags.
    """
    row_filter = _RowFilter()
    fields = (*REQUIRED_FIELDS, *LOCATION_FIELDS, *optional_fields)
    supervisions = row_filter.drop_excluded(supervisions)
    rows = _build_supervision_table(supervisions, fields, text_settings, language, has_tags)
    rows = row_filter.keep(rows, rows["id"] != "", _reject_supervision)
    rows = row_filter.drop_duplicate_ids(
        rows, "where", "the id repeats that of {}, which is used", "Remove one of the two lines."
    )
    rows = row_filter.keep(rows, rows["text"].notna(), _reject_supervision)
    if has_separate_audio:
        audio = row_filter.drop_duplicate_ids(
            audio, "file", "{} has the same id, and is used", "Remove or rename one of the two."
        )
    else:
        audio = audio.drop_duplicates("id")
    audio = audio.astype({"id": rows["id"].dtype})
    rows = rows.merge(audio, "outer" if has_separate_audio else "left", on="id", sort=True)
    del audio
    rows = row_filter.keep(rows, rows["where"].notna(), _reject_untranscribed)
    rows = _mark_transcribed_silence(rows)

    is_usable = (rows["fault"].fillna("missing") == "") & (rows["error"] == "").to_numpy(bool)
    reject_unusable = partial(_reject_unusable, has_separate_audio=has_separate_audio)
    if durations:
        rows = row_filter.keep(rows, is_usable, reject_unusable)
        rows = row_filter.keep(rows, rows["text"] != "", _reject_empty_text)
        seconds = rows["samples"] / sample_rate
        is_within_limits = (durations.min_s < seconds) & (seconds < durations.max_s)
        rows = row_filter.keep(
            rows, is_within_limits, lambda row: reject_duration(row, sample_rate, durations)
        )
    else:
        # A test set reports these rows but keeps them, so that their words count as deletions.
        row_filter.keep(rows, is_usable, lambda row: reject_unusable(row)._replace(action=SCORED_AS_DELETED))
        rows = rows.assign(**{name: rows[name].where(is_usable, value) for name, value in NO_AUDIO.items()})
    rows = rows[["id", "speaker", "text", "where", *NO_AUDIO, *optional_fields]]
    integer_dtypes = {name: "int64" for name, value in NO_AUDIO.items() if isinstance(value, int)}
    return rows.astype(integer_dtypes), build_rejection_table(row_filter.rejections)


def build_rejection_table(rejections: list[Rejection]) -> pd.DataFrame:
    return pd.DataFrame(sorted(rejections), columns=Rejection._fields).astype({"is_fault": bool})


def read_phonemizer_description(manifest_directory: Path) -> str | None:
    """Return None unless the manifest's text is phonemes."""
    path = manifest_directory / PHONEMES_FILE
    return path.read_text(encoding="utf-8") if path.exists() else None


def get_hypothesis_text_settings(manifest_directory: Path, text_settings: TextSettings) -> TextSettings:
    """Phonemes are generated after cleaning, and lower-casing would corrupt some sets, such as ARPAbet."""
    return TextSettings.from_baselines() if read_phonemizer_description(manifest_directory) else text_settings


def list_text_languages(manifest: pd.DataFrame, default_language: str) -> list[str]:
    """Return the language of each row's `text`."""
    languages, tasks = (
        manifest[name].tolist() if name in manifest else [""] * len(manifest) for name in ("lang", "task")
    )
    return [
        _get_text_language(language or default_language, task)
        for language, task in zip(languages, tasks, strict=True)
    ]


def _get_text_language(spoken_language: str, task: str) -> str:
    return get_output_language(spoken_language, task or ASR)


def _build_supervision_table(
    supervisions: Iterable[Supervision],
    fields: Sequence[str],
    text_settings: TextSettings,
    language: str,
    has_tags: bool,
) -> pd.DataFrame:
    """Return a table of `fields`, with cleaned text."""
    tables, remaining = [], iter(supervisions)
    while chunk := list(islice(remaining, ROW_CHUNK_SIZE)):
        columns = {name: list(map(attrgetter(name), chunk)) for name in fields}
        for name in columns.keys() & CLEANED_FIELDS:
            # Only `transcript` is in the spoken language for every task.
            languages = (
                _get_text_language(row.lang or language, "" if name == "transcript" else row.task)
                for row in chunk
            )
            columns[name] = [
                text and clean_text(text, text_settings, text_language, has_tags)
                for text, text_language in zip(columns[name], languages, strict=True)
            ]
        tables.append(pd.DataFrame(columns, dtype="string[pyarrow]"))
    return pd.concat(tables or [pd.DataFrame(columns=fields, dtype="string[pyarrow]")], ignore_index=True)


def _mark_transcribed_silence(rows: pd.DataFrame) -> pd.DataFrame:
    """Give a `fault` to each silent utterance whose transcript has words, and not only non-speech tags."""
    silent_texts = rows["text"][rows["is_silent"].eq(True)]
    index = [label for label, text in silent_texts.items() if "".join(split_at_tags(text)[::2]).strip()]
    if index:
        rows.loc[index, "fault"] = [f"{file} is silent, but has a transcript" for file in rows["file"][index]]
        rows.loc[index, "fix"] = "Check the file, the row's times and its channel, or remove the row."
    return rows


def _reject_supervision(row: TableRow) -> Rejection:
    return Rejection(row.id, row.where, row.error, row.hint)


def _reject_untranscribed(row: TableRow) -> Rejection:
    return Rejection(
        row.id, row.file, "the audio has no transcript line", "Add its line, or remove the file."
    )


def _reject_unusable(row: TableRow, has_separate_audio: bool) -> Rejection:
    if row.error:
        return _reject_supervision(row)
    if pd.isna(row.file):
        return Rejection(row.id, row.where, "no audio has this id", "Add the audio, or correct the id.")
    if has_separate_audio:
        return Rejection(row.id, row.file, row.fault, f"Replace the file, or remove {row.where}.")
    location = row.segment_where if row.fix.startswith(SEGMENT_TIMES_HINT) else row.recording_where
    return Rejection(row.id, location or row.where, row.fault, row.fix)


def _reject_empty_text(row: TableRow) -> Rejection:
    return Rejection(row.id, row.where, "the transcript is empty", "Write it, or remove the line.")


def reject_duration(row: TableRow, sample_rate: int, durations: DurationSettings) -> Rejection:
    seconds = row.samples / sample_rate
    reason = f"its duration is {seconds:.2f} s, not between {durations.min_s:g} and {durations.max_s:g} s"
    return Rejection(row.id, row.where, reason, "To keep it, widen `durations`.", is_fault=False)
