"""Readers for line-oriented UTF-8 text, and for Kaldi-style files with a key and a value on each line."""

import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from voxmake.utils.errors import UserError
from voxmake.utils.limits import MAX_LINE_LENGTH, check_expansion

# The `surrogateescape` error handler decodes each byte that is invalid UTF-8 to one of these.
INVALID_BYTE_PATTERN = re.compile("[\udc80-\udcff]")
BYTE_ORDER_MARK = "\ufeff"
GZIP_CHUNK_BYTES = 1 << 20


class KeyedEntry(NamedTuple):
    value: str
    location: str  # path:line


def iter_numbered_lines(content: bytes, name: object) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line with its number, counted from 1. Error messages refer to `name`."""
    return _decode_lines(io.BytesIO(content), name)


def iter_file_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Stream each non-blank line of a file with its number. A .gz file is decompressed."""
    with path.open("rb") as file:
        yield from _decode_lines(_open_gzip(file, path) if path.suffix.lower() == ".gz" else file, path)


def iter_keyed_lines(path: Path) -> Iterator[tuple[str, KeyedEntry]]:
    """Stream keys and entries. A key ends at whitespace, is normalized to NFC, and may repeat."""
    name = str(path)
    for line_number, line in iter_file_lines(path):
        key, value = _split_keyed_line(line)
        yield unicodedata.normalize("NFC", key), KeyedEntry(value, f"{name}:{line_number}")


def read_keyed(path: Path) -> dict[str, KeyedEntry]:
    """Read entries by key. Raise UserError for a duplicate key.

    If every line has a tab, keys end at the tab and may contain spaces. Otherwise they end at any whitespace.
    """
    lines = list(iter_file_lines(path))
    separator = "\t" if all("\t" in line.lstrip() for _, line in lines) else None
    name = str(path)
    entries: dict[str, KeyedEntry] = {}
    for line_number, line in lines:
        key, value = _split_keyed_line(line, separator)
        location = f"{name}:{line_number}"
        if key in entries:
            raise UserError(
                f"{location}: the id {key} is also at {entries[key].location}. Remove one of the two."
            )
        entries[key] = KeyedEntry(value, location)
    return entries


def _split_keyed_line(line: str, separator: str | None = None) -> tuple[str, str]:
    key, *remainder = line.lstrip().split(separator, 1)
    return key.rstrip(), remainder[0].strip() if remainder else ""


def _decode_lines(stream: BinaryIO | gzip.GzipFile, name: object) -> Iterator[tuple[int, str]]:
    with io.TextIOWrapper(stream, "utf-8", "surrogateescape") as file:
        read_line = partial(file.readline, MAX_LINE_LENGTH + 1)
        for line_number, raw_line in enumerate(iter(read_line, ""), start=1):
            line = raw_line.removesuffix("\n")
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(
                    f"{name}, line {line_number}, has over {MAX_LINE_LENGTH:,} characters. "
                    "Check that it is a text file with one utterance on each line."
                )
            if not line.isascii():
                if INVALID_BYTE_PATTERN.search(line):
                    raise UserError(f"{name}, line {line_number}, is not UTF-8. Save the file as UTF-8.")
                # Concatenated files have a mark on later lines too, which the utf-8-sig codec would keep.
                line = line.removeprefix(BYTE_ORDER_MARK)
            if line and not line.isspace():
                yield line_number, line


def _open_gzip(file: BinaryIO, path: Path) -> gzip.GzipFile:
    """Check the stream's integrity and compression ratio, and return it rewound."""
    gzip_file = gzip.GzipFile(fileobj=file)
    try:
        while gzip_file.read(GZIP_CHUNK_BYTES):
            check_expansion(path, file.tell(), gzip_file.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a truncated or corrupt gzip file ({error}). Copy it again.") from None
    gzip_file.seek(0)
    return gzip_file
