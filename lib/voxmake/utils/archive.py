"""Reads archives in place, through an index. A member's name is never used as a path on disk."""

import lzma
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, cast

import pyarrow.compute as pc

from voxmake.utils.archive_member import ArchiveMember
from voxmake.utils.errors import UserError
from voxmake.utils.limits import EXPANSION_ERROR, get_max_unpacked_bytes
from voxmake.utils.tables import build_table_from_rows, read_arrow_table, write_arrow_table

INDEX_FILE = "members.parquet"
# A compressed archive cannot be read at an offset, so its index includes an uncompressed copy.
UNCOMPRESSED_FILE = "plain.tar"
READ_CHUNK_SIZE = 1 << 20
# Members of these types contain the next member's long name or attributes. tarfile loads them into memory.
EXTENDED_HEADER_TYPES = (b"x", b"X", b"g", tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
MAX_EXTENDED_HEADER_BYTES = 1 << 20


class InvalidArchiveError(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is not a valid archive: {cause}. "
            "Download or copy it again, or unpack it and set `sources` to the directory."
        )
        self.cause = cause


class _SizeLimitedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile offers this method as a hook for subclasses, despite its underscore."""
        if self.type in EXTENDED_HEADER_TYPES and self.size > MAX_EXTENDED_HEADER_BYTES:
            raise InvalidArchiveError(Path(str(archive.name)), f"a header declares {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def scan_tar(path: Path) -> dict[str, tuple[int, int]]:
    """Return each file's offset and size in the uncompressed archive. Raises unless it is complete."""
    byte_ranges: dict[str, tuple[int, int]] = {}
    with _open_tar(path) as archive:
        while member := archive.next():
            # Check before the next call skips the member's data, which decompresses it.
            _check_expansion(path, archive, archive.offset)
            name = posixpath.normpath(member.name)
            if member.isreg() and not member.issparse():
                byte_ranges[name] = (member.offset_data, member.size)
            elif member.islnk() and (target := byte_ranges.get(posixpath.normpath(member.linkname))):
                byte_ranges[name] = target
            # tarfile retains every header, which takes gigabytes for a million files.
            archive.members.clear()  # type: ignore[attr-defined]
        # tarfile also stops silently at a truncation or a corrupt header, so verify the closing zero blocks.
        stream = archive.fileobj
        stream.seek(archive.offset)
        trailer_bytes = 0
        while chunk := stream.read(READ_CHUNK_SIZE):
            if chunk.strip(b"\0"):
                raise InvalidArchiveError(path, f"it is corrupt at byte {archive.offset}")
            trailer_bytes += len(chunk)
            _check_expansion(path, archive, archive.offset + trailer_bytes)
        if trailer_bytes < tarfile.BLOCKSIZE:
            raise InvalidArchiveError(path, "it is truncated")
    return byte_ranges


def validate_archive(path: Path) -> None:
    """Raise `InvalidArchiveError` unless `path` is a complete tar or zip file."""
    if not _is_zip(path):
        scan_tar(path)
    elif not zipfile.is_zipfile(path):
        raise InvalidArchiveError(path, "it is truncated")


def write_index(path: Path, label: str, output_directory: Path) -> None:
    """Write the index of the archive at `path`, with each member named `<label>/<its path>`."""
    uncompressed_path = output_directory / UNCOMPRESSED_FILE
    if _is_zip(path):
        _convert_zip_to_tar(path, uncompressed_path)
        path = uncompressed_path
    byte_ranges = scan_tar(path)
    with _open_tar(path) as archive:
        if _is_compressed(archive):
            archive.fileobj.seek(0)
            with uncompressed_path.open("wb") as file:
                shutil.copyfileobj(cast(BinaryIO, archive.fileobj), file, READ_CHUNK_SIZE)
    rows = ((f"{label}/{name}", *byte_range) for name, byte_range in byte_ranges.items())
    write_arrow_table(
        build_table_from_rows(rows, {"name": str, "offset": int, "size": int}), output_directory / INDEX_FILE
    )


def iter_archive_members(archive: Path, index_directory: Path, path: str) -> Iterator[ArchiveMember]:
    """Yield the file at `path` in `archive`, or all the files in the directory at `path`."""
    uncompressed_path = index_directory / UNCOMPRESSED_FILE
    container = uncompressed_path if uncompressed_path.exists() else archive
    table = read_arrow_table(index_directory / INDEX_FILE)
    is_selected = pc.or_(
        pc.match_substring(table["name"], f"/{path}/"), pc.ends_with(table["name"], f"/{path}")
    )
    for name, offset, size in zip(*table.filter(is_selected).to_pydict().values(), strict=True):
        yield ArchiveMember(name, container, (offset, size))


@contextmanager
def _open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, tarinfo=_SizeLimitedTarInfo, encoding="utf-8", errors="replace") as archive:
            yield archive
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # The gzip and bz2 modules raise an OSError with no number for corrupt data.
        if isinstance(error, OSError) and error.errno:
            raise
        cause = "it is not a tar or zip file" if "could not be opened" in str(error) else str(error)
        raise InvalidArchiveError(path, cause) from None


def _is_compressed(archive: tarfile.TarFile) -> bool:
    return not isinstance(archive.fileobj, BufferedReader)


def _check_expansion(path: Path, archive: tarfile.TarFile, uncompressed_bytes: int) -> None:
    if _is_compressed(archive) and uncompressed_bytes > get_max_unpacked_bytes(path.stat().st_size):
        raise InvalidArchiveError(path, EXPANSION_ERROR)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _convert_zip_to_tar(zip_path: Path, tar_path: Path) -> None:
    try:
        with zipfile.ZipFile(zip_path) as source, tarfile.open(tar_path, "w", encoding="utf-8") as archive:
            if sum(entry.file_size for entry in source.infolist()) > get_max_unpacked_bytes(
                zip_path.stat().st_size
            ):
                raise InvalidArchiveError(zip_path, EXPANSION_ERROR)
            for entry in source.infolist():
                if not entry.is_dir():
                    member = tarfile.TarInfo(entry.filename.replace("\\", "/"))
                    member.size = entry.file_size
                    with source.open(entry) as content:
                        archive.addfile(member, content)
    # RuntimeError is for a password, or for a compression method that Python does not support.
    except (zipfile.BadZipFile, EOFError, zlib.error, RuntimeError) as error:
        raise InvalidArchiveError(zip_path, str(error)) from None
