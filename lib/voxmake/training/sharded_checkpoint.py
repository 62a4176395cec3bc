"""The directory format of a sharded checkpoint.

Tensors are in the safetensors format of torch.distributed.checkpoint, since its default format is pickled.
Each rank writes and reads on its own, so no plan is exchanged and a background thread needs no collective.
The library is imported only where tensors are moved, as that takes most of a second.

    rank-R-N.safetensors  rank R's shards, with their offsets in the full tensors
    rank-R.crc32.json     the checksums of rank R's files
    state.json            all that is not a tensor, and the number of ranks
    state.crc32.json      its checksum
"""

import json
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from voxmake.training.shards import get_local_shard, is_first_replica
from voxmake.utils.files import read_versioned, write_text

FORMAT = 1
STATE_FILE = "state.json"
# A file is serialised in memory, which also blocks the training thread meanwhile.
MAX_FILE_BYTES = 256 << 20
READ_CHUNK_BYTES = 16 << 20

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class ShardWriter:
    """Copies this rank's shards to host memory when it is created. `write` may then run in any thread."""

    def __init__(self, directory: Path, rank: int, tensors: Mapping[str, Tensor]) -> None:
        self.directory = directory
        self.prefix = f"rank-{rank}"
        # The library's own staging deep-copies each tensor's mesh, which takes a second for thousands.
        self._staged = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in tensors.items()
            if is_first_replica(tensor) and get_local_shard(tensor).numel()
        }

    def write(self) -> None:
        """Raises an OSError if a file cannot be written."""
        from torch.distributed.checkpoint.api import CheckpointException
        from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
        from torch.distributed.checkpoint.state_dict_saver import save

        # Without collectives, every rank's files get the same names, so each rank has its own directory.
        rank_directory = self.directory / self.prefix
        rank_directory.mkdir(parents=True)
        file_indices = _assign_file_indices(self._staged)
        storage = HuggingFaceStorageWriter(str(rank_directory), file_indices, save_distributed=True)
        storage.per_thread_copy_ahead = 0  # The default would synchronise a CUDA stream from this thread.
        try:
            if self._staged:
                save(self._staged, storage_writer=storage, no_dist=True)
        except CheckpointException as error:
            ((cause, _traceback),) = error.failures.values()
            raise cause from None
        paths = [
            path.rename(self.directory / f"{self.prefix}-{index}.safetensors")
            for index, path in enumerate(sorted(rank_directory.iterdir()))
        ]
        rank_directory.rmdir()
        _write_checksums(self.directory, self.prefix, paths)


def write_state(directory: Path, rank_count: int, state: Mapping[str, Any]) -> None:
    """Complete a checkpoint for which all ranks have written their shards."""
    write_text(directory / STATE_FILE, json.dumps({"format": FORMAT, "rank_count": rank_count, **state}))
    _write_checksums(directory, "state", [directory / STATE_FILE])
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # The files' names must be durable before the directory gets its own.
    finally:
        os.close(descriptor)


def read_state(directory: Path) -> dict[str, Any]:
    return read_versioned(directory / STATE_FILE, FORMAT)


def read_tensors(directory: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill `tensors` in place. They may be plain, or sharded over any number of ranks."""
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
    from torch.distributed.checkpoint.state_dict_loader import load

    targets = {name: tensor for name, tensor in tensors.items() if get_local_shard(tensor).numel()}
    load(targets, storage_reader=HuggingFaceStorageReader(str(directory)), no_dist=True)


def is_complete(directory: Path) -> bool:
    """Whether every file is present and has its checksum."""
    return _has_valid_checksums(directory, "state") and all(
        _has_valid_checksums(directory, f"rank-{rank}") for rank in range(read_state(directory)["rank_count"])
    )


def _assign_file_indices(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    indices, byte_count = {}, 0
    for name, tensor in tensors.items():
        indices[name] = 1 + byte_count // MAX_FILE_BYTES
        byte_count += get_local_shard(tensor).nbytes
    return indices


def _write_checksums(directory: Path, prefix: str, paths: Iterable[Path]) -> None:
    checksums = {path.name: _compute_checksum(path) for path in paths}
    write_text(directory / f"{prefix}.crc32.json", json.dumps(checksums))


def _has_valid_checksums(directory: Path, prefix: str) -> bool:
    try:
        checksums = json.loads((directory / f"{prefix}.crc32.json").read_bytes())
        return all(_compute_checksum(directory / name) == checksum for name, checksum in checksums.items())
    except (FileNotFoundError, ValueError):
        return False


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(READ_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
