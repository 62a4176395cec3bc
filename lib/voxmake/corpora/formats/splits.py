"""Reads a split from an input manifest of any format."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from voxmake.audio.segment import AudioSegment, RecordingKey
from voxmake.corpora.formats.detection import get_table_suffix, open_input_manifest
from voxmake.corpora.formats.kaldi import find_kaldi_directory
from voxmake.corpora.formats.options import DEFAULT_OPTIONS, ManifestOptions
from voxmake.corpora.formats.paths import get_manifest_directory, is_glob
from voxmake.corpora.formats.row import InputRow, RowError
from voxmake.corpora.formats.selection import count_row_groups, select_rows
from voxmake.corpora.formats.table_shards import list_parquet_shards
from voxmake.corpora.formats.utterance_ids import normalize_id
from voxmake.corpora.formats.windows import join_into_windows
from voxmake.corpora.supervision import Supervision
from voxmake.text.symbols import ASR
from voxmake.utils.errors import MAX_ERRORS_SHOWN, UserError, make_printable

MISSING_TEXT_ERROR = RowError("the audio has no transcript", "Add its text, or remove the line.")
TASKS_REQUIRED_ERROR = RowError("it is a translation, which needs a recipe with `tasks`", "Extend owsm-ctc.")


def is_split(path: Path) -> bool:
    """Return whether a command treats `path` as a split. It reads any other directory as all of its audio.

    A recipe, in contrast, treats every directory as a split.
    """
    if find_kaldi_directory(path):
        return True
    if not path.is_dir():
        return bool(get_table_suffix(path)) and (path.is_file() or is_glob(path))
    return bool(list_parquet_shards(path))


def read_split(path: Path) -> list[AudioSegment]:
    """Return the split's segments for transcription, in its order and with its ids."""
    row_iterator = map(
        _apply_test_error, open_input_manifest(path).read_rows(ManifestOptions(needs_text=False))
    )
    rows = list(_group_by_recording(row_iterator) if find_kaldi_directory(path) else row_iterator)
    if invalid_rows := [row for row in rows if not row.audio]:
        raise UserError(format_row_errors(invalid_rows, len(invalid_rows)))
    if not rows:
        raise UserError(f"{path} lists no recordings.")
    return [row.to_segment() for row in rows]


def iter_split_rows(
    path: Path,
    options: ManifestOptions = DEFAULT_OPTIONS,
    group_counts: Counter[tuple[str, str]] | None = None,
) -> Iterator[InputRow]:
    """Yield every row, including invalid ones. A recording's segments are adjacent, so it is decoded once.

    `group_counts` receives the number of rows of each split and language, before any are skipped.
    """
    rows = open_input_manifest(path).read_rows(options)
    if group_counts is not None:
        rows = count_row_groups(rows, group_counts)
    return _group_by_recording(map(_normalize_row_id, select_rows(rows, options)), options.window_s)


def iter_supervisions(
    path: Path, options: ManifestOptions, has_tasks: bool, is_test: bool
) -> Iterator[Supervision]:
    """Yield one supervision for each row, including invalid ones. A translation needs `has_tasks`."""
    # A stored result must not depend on the split's location.
    directory_prefix = f"{get_manifest_directory(path)}/"

    def format_location(location: str) -> str:
        return make_printable(location.removeprefix(directory_prefix))

    rows = iter_split_rows(path, options)
    for row in map(_apply_test_error, rows) if is_test else rows:
        if row.text is None:
            row = row.with_text_error(MISSING_TEXT_ERROR)
        elif not has_tasks and row.task not in ("", ASR):
            row = row._replace(text=None, error=TASKS_REQUIRED_ERROR)
        yield Supervision(
            row.id,
            row.text,
            row.speaker,
            format_location(row.location),
            make_printable(row.error.reason) if row.error else "",
            make_printable(row.error.hint) if row.error else "",
            row.lang,
            row.task,
            row.transcript,
            row.prompt,
            row.previous,
            json.dumps(dict(row.translations), ensure_ascii=False) if row.translations else "",
            format_location(row.recording_location),
            format_location(row.segment_location),
            row.is_excluded,
        )


def format_row_errors(rows: Sequence[InputRow], total_count: int) -> str:
    """Format the errors of the first `rows`, and state how many of `total_count` are omitted."""
    lines = [
        make_printable(f"{row.location}: {row.error.reason}. {row.error.hint}")
        for row in rows[:MAX_ERRORS_SHOWN]
        if row.error
    ]
    if total_count > MAX_ERRORS_SHOWN:
        lines.append(f"And {total_count - MAX_ERRORS_SHOWN} more.")
    return "\n".join(lines)


def _apply_test_error(row: InputRow) -> InputRow:
    return row.with_audio_error(row.test_error) if row.test_error and row.audio else row


def _normalize_row_id(row: InputRow) -> InputRow:
    normalized_id = normalize_id(row.id)
    return row if normalized_id == row.id else row._replace(id=normalized_id)


def _group_by_recording(rows: Iterator[InputRow], window_s: float = 0.0) -> Iterator[InputRow]:
    rows_by_recording: dict[RecordingKey, list[InputRow]] = {}
    for row in rows:
        if row.audio and not row.is_whole_recording:
            rows_by_recording.setdefault(row.to_segment().recording_key, []).append(row)
        else:
            yield row
    for group in rows_by_recording.values():
        yield from join_into_windows(group, window_s) if window_s else group
