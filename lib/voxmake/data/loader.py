"""Reads batches ahead of their use, in worker processes."""

import signal
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from voxmake.data.batch import Batch
from voxmake.data.batching import RankBatch
from voxmake.data.dataset import DataSplit
from voxmake.data.transport import BatchRing, PackedBatch
from voxmake.utils.devices import retain_freed_memory
from voxmake.utils.fast_gpu import uses_fast_paths

MAX_WORKERS = 15
PREFETCH_FACTOR = 2  # batches for each worker

# A split's name, and the batch to read from it.
BatchRequest = tuple[str, RankBatch]


@dataclass(frozen=True)
class _BatchReader(Dataset[PackedBatch | Batch]):
    splits: Mapping[str, DataSplit[Any]]
    ring: BatchRing | None

    def __getitem__(self, indexed_request: tuple[int, BatchRequest]) -> PackedBatch | Batch:
        batch_index, (split, rank_batch) = indexed_request
        batch = self.splits[split].read_batch(rank_batch)
        return self.ring.pack_batch(batch_index, batch) if self.ring else batch


def load_batches(
    splits: Mapping[str, DataSplit[Any]], requests: Iterable[BatchRequest], device: torch.device
) -> Generator[Batch]:
    """Yield the collated batch for each request, in order. Pass each to `DataSplit.transfer_batch`."""
    # On a CPU, a worker would only take a core from the model.
    if device.type == "cpu":
        yield from (splits[split].read_batch(rank_batch) for split, rank_batch in requests)
        return
    worker_count = max(1, min(MAX_WORKERS, torch.get_num_threads() - 1))
    ring = None
    if uses_fast_paths(device):
        # The loader requests a further batch as it returns one, whose slot is still to be read.
        ring = BatchRing(worker_count * PREFETCH_FACTOR + 1, torch.cuda.Stream(device))
    loader = DataLoader(
        _BatchReader(splits, ring),
        batch_size=None,
        sampler=enumerate(requests),
        num_workers=worker_count,
        prefetch_factor=PREFETCH_FACTOR,
        pin_memory=True,
        worker_init_fn=_initialize_worker,
        multiprocessing_context="fork",
    )
    batches = iter(loader)
    try:
        for batch in batches:
            yield ring.unpack_batch(batch) if ring and isinstance(batch, PackedBatch) else batch
    finally:
        # An exception keeps the iterator alive, so exiting would wait for workers that ignore SIGTERM.
        batches._shutdown_workers()  # type: ignore[attr-defined]


def _initialize_worker(_worker_index: int) -> None:
    retain_freed_memory(includes_large_blocks=True)
    # The scheduler signals every process, and the trainer needs its workers until it has saved a checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
