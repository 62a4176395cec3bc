"""Converts the cells of a table to rows, independently of the file format."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from voxmake.audio.segment import ChannelSource, EmbeddedAudio
from voxmake.corpora.formats.cells import convert_cell
from voxmake.corpora.formats.channels import ChannelColumn
from voxmake.corpora.formats.columns import map_columns, normalize_column_name
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.paths import resolve_audio_path
from voxmake.corpora.formats.row import InputRow, RowError
from voxmake.corpora.formats.sidecars import read_sidecar_text
from voxmake.corpora.formats.times import parse_time_range
from voxmake.corpora.formats.unread_columns import UnreadColumnCheck
from voxmake.text.symbols import ASR, split_prefix

COMMON_VOICE_COLUMNS = frozenset({"clientid", "path", "sentence"})
# Those of Common Voice's corpora of spontaneous speech.
SPONTANEOUS_COLUMNS = frozenset({"clientid", "audiofile"})
SPONTANEOUS_AUDIO_DIRECTORY = "audios"


class TableParser:
    def __init__(
        self,
        path: Path,
        header: Sequence[str],
        options: ManifestOptions,
        has_decimal_comma: bool = False,
        audio_directory: Path | None = None,
    ) -> None:
        """Audio paths are relative to `audio_directory`, which is by default the table's directory."""
        self.columns = map_columns(header, options, path)
        self.unread_columns = UnreadColumnCheck(path, header, self.columns, options)
        names = set(map(normalize_column_name, header))
        self.is_common_voice = names >= COMMON_VOICE_COLUMNS
        self._bare_name_prefix = "clips/" if self.is_common_voice else ""
        if names >= SPONTANEOUS_COLUMNS and (path.parent / SPONTANEOUS_AUDIO_DIRECTORY).is_dir():
            self._bare_name_prefix = f"{SPONTANEOUS_AUDIO_DIRECTORY}/"
        self._channel_column = ChannelColumn(path, is_configured="channel" in dict(options.columns))
        self._path = path
        self._file_name = str(path)
        self._base_directory = path.parent
        self._has_decimal_comma = has_decimal_comma
        self._resolve_path = lru_cache(1024)(partial(resolve_audio_path, audio_directory or path.parent))

    def parse_row(
        self,
        line_number: int,
        cells: Sequence[object],
        error: RowError | None = None,
        embedded: EmbeddedAudio | None = None,
    ) -> InputRow:
        """An invalid row keeps its first error and its readable fields, so a test set can count its words.

        With `embedded`, the audio is in the table itself, and the audio cell has only its name.
        """
        if not error:
            self.unread_columns.check_row(cells)
        values: dict[str, str] = {}
        translations: dict[str, str] = {}
        for indices, texts in ((self.columns.roles, values), (self.columns.translations, translations)):
            for key, index in indices.items():
                try:
                    texts[key] = convert_cell(cells[index], key) if index < len(cells) else ""
                except RowError as cell_error:
                    error = error or cell_error
        raw_text = values.get("text")
        audio = text_file = end = None
        start, channels = 0.0, []
        try:
            if not raw_text and values.get("text_file"):
                text_file = resolve_audio_path(self._base_directory, values["text_file"])
                raw_text = read_sidecar_text(text_file)
            audio = self._path if embedded else self._resolve_audio(values.get("audio", ""))
            times = values.get("start", ""), values.get("end", ""), values.get("duration", "")
            start, end = parse_time_range(*times, self.columns.time_units, self._has_decimal_comma)
            channels = self._channel_column.parse_cell(
                values.get("channel", ""), embedded or audio, line_number
            )
        except RowError as value_error:
            error = error or value_error
        language, task, text = split_prefix(raw_text or "")
        row = InputRow(
            values.get("id", ""),
            f"{self._file_name}:{line_number}",
            audio,
            start,
            end,
            embedded=embedded,
            embedded_name=values.get("audio", "") if embedded else "",
            text=None if error and not raw_text else text,
            speaker=values.get("speaker", ""),
            lang=language or values.get("lang", ""),
            source_lang=values.get("source_lang", ""),
            split=values.get("split", ""),
            translations=translations,
            prompt=values.get("prompt", ""),
            task=task,
            transcript=text if task == ASR else "",
            text_file=text_file,
        )
        if not error:
            assert audio
            return row.with_channels([ChannelSource(audio, index) for index in channels]) if channels else row
        fallback_id = f"{audio.stem}-line-{line_number}" if audio else f"line-{line_number}"
        return row.with_audio_error(error)._replace(id=row.id or fallback_id)

    def _resolve_audio(self, name: str) -> Path:
        # Common Voice's tables have bare file names, which are relative to a subdirectory.
        if name and "/" not in name and "\\" not in name:
            name = self._bare_name_prefix + name
        return self._resolve_path(name)
