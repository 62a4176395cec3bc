"""Parses Parquet tables, whose audio is a path or is embedded as on the Hugging Face Hub."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxmake.audio.embedded import iter_column_values, open_parquet_file
from voxmake.audio.segment import EmbeddedAudio
from voxmake.corpora.formats.columns import TIME_ROLES
from voxmake.corpora.formats.options import ManifestOptions
from voxmake.corpora.formats.row import InputRow
from voxmake.corpora.formats.table import TableParser
from voxmake.utils.limits import check_expansion

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

# Small, because every row may repeat one long text that the file stores once.
ROW_CHUNK_SIZE = 256
# In a table with these columns, `id` identifies the sentence, which several speakers read.
FLEURS_COLUMNS = frozenset({"id", "num_samples", "raw_transcription", "transcription"})
# Embedded audio that is this close to the length of its time range has already been cut to it.
MAX_LENGTH_DIFFERENCE_S = 0.25
# The roles for which an integer is replaced by its name in a `ClassLabel` feature.
LABELED_ROLES = ("text", "lang", "source_lang", "split")


def read_parquet_rows(path: Path, options: ManifestOptions) -> Iterator[InputRow]:
    with open_parquet_file(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        unpacked_bytes = sum(group.total_byte_size + 8 * group.num_rows for group in groups)
        check_expansion(path, path.stat().st_size, unpacked_bytes)
        header = file.schema_arrow.names
        audio_columns = _find_embedded_columns(file)
        # Columns that the recipe configures take precedence over those that are inferred.
        # Plain bytes may be anything, so only a struct is taken for audio whatever its name.
        struct_names = [name for name, column in audio_columns.items() if column != name]
        inferred_columns = {"audio": struct_names[0]} if len(struct_names) == 1 else {}
        if FLEURS_COLUMNS.issubset(header):
            inferred_columns["id"] = ""
        parser = TableParser(path, header, _add_default_columns(options, inferred_columns))
        audio_column = audio_columns.get(header[parser.columns.roles["audio"]])
        if audio_column and _is_already_cut(file, path, parser, audio_column):
            inferred_columns |= dict.fromkeys(TIME_ROLES, "")
            parser = TableParser(path, header, _add_default_columns(options, inferred_columns))
        yield from _parse_rows(file, path, parser, audio_column)


def _parse_rows(
    file: "ParquetFile", path: Path, parser: TableParser, audio_column: str | None
) -> Iterator[InputRow]:
    """`audio_column` is the dotted path of the embedded bytes, which are not read."""
    has_bytes = _iter_presence_flags(file, audio_column) if audio_column else None
    for row_index, cells in enumerate(_iter_cells(file, path, parser)):
        if audio_column and has_bytes and next(has_bytes):
            yield parser.parse_row(row_index + 1, cells, embedded=EmbeddedAudio(audio_column, row_index))
        elif any(cell not in (None, "") for cell in cells):
            yield parser.parse_row(row_index + 1, cells)


def _iter_cells(file: "ParquetFile", path: Path, parser: TableParser) -> Iterator[tuple[object, ...]]:
    """Yield each row's cells. Those that `parser` does not use, and embedded bytes, are None."""
    header, file_size = file.schema_arrow.names, path.stat().st_size
    audio_name = header[parser.columns.roles["audio"]]
    names = {header[index] for index in (*parser.columns.indices, *parser.unread_columns.indices)}
    leaves = {column.path for column in file.schema}
    if f"{audio_name}.path" in leaves:
        names = names - {audio_name} | {f"{audio_name}.path"}
    elif audio_name in _find_embedded_columns(file):
        names.remove(audio_name)
    label_names = _read_label_names(file, parser)
    unpacked_bytes = 0
    for batch in file.iter_batches(ROW_CHUNK_SIZE, columns=sorted(names), use_threads=False):
        unpacked_bytes += batch.nbytes
        check_expansion(path, file_size, unpacked_bytes)
        columns = batch.to_pydict()
        for name, labels in label_names.items():
            columns[name] = [labels.get(value, value) for value in columns[name]]
        empty_column = [None] * len(batch)
        yield from zip(*(columns.get(name, empty_column) for name in header), strict=True)


def _find_embedded_columns(file: "ParquetFile") -> dict[str, str]:
    """Map the name of each column that may contain audio files to the dotted path of their bytes."""
    import pyarrow

    def is_binary(data_type: Any) -> bool:
        return data_type in (pyarrow.binary(), pyarrow.large_binary())

    features = _read_features(file)
    columns = {}
    for field in file.schema_arrow:
        if features.get(field.name, {}).get("_type") in ("Image", "Pdf"):
            continue
        if is_binary(field.type):
            columns[field.name] = field.name
        elif pyarrow.types.is_struct(field.type) and any(
            child.name == "bytes" and is_binary(child.type) for child in field.type
        ):
            columns[field.name] = f"{field.name}.bytes"
    return {name: column for name, column in columns.items() if _count_values(file, column) != 0}


def _count_values(file: "ParquetFile", column: str) -> int | None:
    """Return the number of non-empty values from the file's statistics, or None if they do not tell."""
    column_index = [leaf.path for leaf in file.schema].index(column)
    value_count = 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        statistics = group.column(column_index).statistics
        if not (statistics and statistics.has_null_count) or (statistics.has_min_max and not statistics.min):
            return None
        value_count += group.num_rows - statistics.null_count
    return value_count


def _iter_presence_flags(file: "ParquetFile", column: str) -> Iterator[bool]:
    """Yield whether each row has bytes. They are read only if some rows may have none."""
    if _count_values(file, column) == file.metadata.num_rows:
        return (True for _ in range(file.metadata.num_rows))
    return (bool(value) for value in iter_column_values(file, column))


def _is_already_cut(file: "ParquetFile", path: Path, parser: TableParser, audio_column: str) -> bool:
    """Return whether the times locate the embedded audio in a recording that the table does not have.

    GigaSpeech and AMI are published so. The first row with a time range and readable audio decides.
    """
    if not parser.columns.roles.keys() & TIME_ROLES:
        return False
    import soundfile

    rows = zip(
        range(ROW_CHUNK_SIZE),
        _iter_cells(file, path, parser),
        iter_column_values(file, audio_column),
        strict=False,
    )
    for row_index, cells, content in rows:
        row = parser.parse_row(row_index + 1, cells, embedded=EmbeddedAudio(audio_column, row_index))
        # A range that starts at zero selects the same audio either way.
        if content and row.end is not None and row.start > MAX_LENGTH_DIFFERENCE_S:
            try:
                duration_s = soundfile.info(io.BytesIO(content)).duration
            except soundfile.LibsndfileError:
                continue
            return abs(row.end - row.start - duration_s) < MAX_LENGTH_DIFFERENCE_S
    return False


def _read_features(file: "ParquetFile") -> dict[str, dict[str, Any]]:
    """Return the description of each column that Hugging Face's datasets stores in the schema."""
    try:
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _read_label_names(file: "ParquetFile", parser: TableParser) -> dict[str, dict[object, object]]:
    header, features = file.schema_arrow.names, _read_features(file)
    names = (header[index] for role, index in parser.columns.roles.items() if role in LABELED_ROLES)
    return {
        name: dict(enumerate(labels))
        for name in names
        if isinstance(labels := features.get(name, {}).get("names"), list)
    }


def _add_default_columns(options: ManifestOptions, columns: dict[str, str]) -> ManifestOptions:
    return options.model_copy(update={"columns": tuple((columns | dict[str, str](options.columns)).items())})
