"""Content digests of files, which do not change when a file is moved or touched."""

import hashlib
import json
import stat
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from voxmake.utils.errors import UnreadableFileError
from voxmake.utils.file_monitor import SourceChangedError, read_status, wait_for_next_timestamp
from voxmake.utils.files import write_text

# For a larger file, only its size and evenly spaced blocks are hashed: reading 85 GB would stall a dry run.
MAX_FULL_READ_BYTES = 1 << 30
SAMPLED_BLOCKS = 1024
BLOCK_BYTES = 1 << 16
MIN_FILES_FOR_NOTICE = 10_000
READER_THREADS = 8


def compute_file_digest(path: Path) -> str:
    """Return the first 16 hexadecimal digits of a SHA-256 of the file's content."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= MAX_FULL_READ_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
        hasher = hashlib.sha256(str(size).encode())
        for block_index in range(SAMPLED_BLOCKS):
            file.seek((size - BLOCK_BYTES) * block_index // (SAMPLED_BLOCKS - 1))
            hasher.update(file.read(BLOCK_BYTES))
        return hasher.hexdigest()[:16]


def compute_cached_digests(paths: Sequence[Path], cache_path: Path) -> tuple[list[str], int]:
    """Return each file's digest and their total size in bytes, reading only the files that are not cached.

    The digest is empty if a path is missing or is not a regular file. An unreadable file raises UserError.
    """
    digests: dict[str, str] = json.loads(cache_path.read_bytes()) if cache_path.exists() else {}
    keys = [_get_cache_key(path) for path in paths]
    uncached = {key: path for key, path in zip(keys, paths, strict=True) if key and key not in digests}
    if uncached:
        if len(uncached) >= MIN_FILES_FOR_NOTICE:
            print(f"Hashing {len(uncached)} new or changed files for {cache_path.stem}.", file=sys.stderr)
        wait_for_next_timestamp(int(key.split()[3]) for key in uncached)
        with ThreadPoolExecutor(READER_THREADS) as pool:
            digests.update(zip(uncached, pool.map(_compute_verified_digest, uncached.items()), strict=True))
        write_text(cache_path, json.dumps({key: digests[key] for key in keys if key}))
    total_bytes = sum(int(key.split()[1]) for key in keys if key)
    return [digests.get(key, "") for key in keys], total_bytes


def _compute_verified_digest(key_and_path: tuple[str, Path]) -> str:
    """Return the digest of the version of the file that the cache key identifies."""
    key, path = key_and_path
    try:
        digest = compute_file_digest(path)
    except OSError as error:
        raise UnreadableFileError(path, error) from None
    if _get_cache_key(path) != key:
        raise SourceChangedError(f"{path} changed while it was being read")
    return digest


def _get_cache_key(path: Path) -> str:
    """Return `inode size mtime ctime`, or an empty string unless `path` is a regular file.

    Any edit changes the key, even one that restores the modification time.
    """
    status = read_status(path)
    if not (status and stat.S_ISREG(status.st_mode)):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
