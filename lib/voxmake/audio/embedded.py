"""Reads audio files that are embedded in a column of a Parquet table."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from voxmake.audio.segment import AudioSegment, EmbeddedAudio
from voxmake.utils.errors import UserError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

# Without a buffer size, PyArrow loads a column's whole row group.
READ_BUFFER_BYTES = 1 << 20
BATCH_BYTES = 1 << 24
MAX_BATCH_ROWS = 32


class EmbeddedAudioReader:
    """Keeps its position in a table, so that rows which are requested in order are read in one pass."""

    def __init__(self) -> None:
        self._source: tuple[Path, str] | None = None
        self._values: Generator[bytes | None] | None = None
        self._next_row_index = 0

    def extract_segments(self, segments: Iterable[AudioSegment], output_path: Path) -> list[AudioSegment]:
        """Return `segments`, with each embedded file replaced by its byte range in `output_path`."""
        segments = list(segments)
        rows = sorted({(segment.path, segment.embedded) for segment in segments if segment.embedded})
        if not rows:
            return segments
        byte_ranges = {}
        with output_path.open("wb") as output:
            for path, embedded in rows:
                offset = output.tell()
                byte_ranges[path, embedded] = offset, output.write(self._read_content(path, embedded))
        return [
            segment._replace(
                path=output_path, byte_range=byte_ranges[segment.path, segment.embedded], embedded=None
            )
            if segment.embedded
            else segment
            for segment in segments
        ]

    def _read_content(self, path: Path, embedded: EmbeddedAudio) -> bytes:
        column, row_index = embedded
        if not self._values or self._source != (path, column) or row_index < self._next_row_index:
            self._source, self._next_row_index = (path, column), row_index
            self._values = _iter_file_values(path, column, row_index)
        for _ in range(row_index - self._next_row_index):
            next(self._values, None)
        self._next_row_index = row_index + 1
        return next(self._values, None) or b""


@contextmanager
def open_parquet_file(path: Path) -> Iterator["ParquetFile"]:
    """Raises `UserError` if the file turns out to be invalid at any time while it is open."""
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"{path} is not a valid Parquet file ({error}). Write or download it again."
        ) from None


def iter_column_values(file: "ParquetFile", column: str, first_row_index: int = 0) -> Iterator[bytes | None]:
    """Stream the values of `column`, a dotted path. Row groups before `first_row_index` are not read."""
    skipped_count = first_row_index
    for group_index in range(file.num_row_groups):
        group = file.metadata.row_group(group_index)
        if skipped_count >= group.num_rows:
            skipped_count -= group.num_rows
            continue
        batch_size = max(
            1, min(MAX_BATCH_ROWS, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
        )
        for batch in file.iter_batches(batch_size, [group_index], [column], use_threads=False):
            values = batch.column(0)[skipped_count:]
            skipped_count = max(0, skipped_count - len(batch))
            # A struct has the one field that `column` selects.
            yield from (values.flatten()[0] if values.type.num_fields else values).to_pylist()


def _iter_file_values(path: Path, column: str, first_row_index: int) -> Generator[bytes | None]:
    with open_parquet_file(path) as file:
        yield from iter_column_values(file, column, first_row_index)
