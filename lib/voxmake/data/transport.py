"""Moves batches from the loader's workers to a GPU, through shared memory that is mapped once.

PyTorch's own transport maps a new file for each tensor. Its page faults and descriptor exchanges take longer
than a GPU needs for the batch.
"""

import math
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from voxmake.data.batch import Batch, BatchSpec

# Address space only: the system commits a page when it is first written.
SLOT_BYTES = 256 << 20
ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class PackedBatch:
    """A batch whose tensors lie in a slot of a `BatchRing`."""

    slot_index: int
    byte_count: int
    layouts: list[tuple[int, tuple[int, ...], torch.dtype]]  # each tensor's byte offset, shape and type
    spec: BatchSpec[Batch]

    def get_views(self, buffer: Tensor) -> list[Tensor]:
        """The batch's tensors, as views of a copy of its slot."""
        return [
            buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for offset, shape, dtype in self.layouts
        ]


class BatchRing:
    """Slots that forked workers share with their parent. Batch i uses slot i % `slot_count`."""

    def __init__(self, slot_count: int, copy_stream: torch.cuda.Stream | None = None) -> None:
        """With `copy_stream`, unpacked batches are on that stream's GPU."""
        self._copy_stream = copy_stream
        self._slots = [
            torch.frombuffer(mmap.mmap(-1, SLOT_BYTES), dtype=torch.uint8) for _ in range(slot_count)
        ]

    def pack_batch(self, batch_index: int, batch: Batch) -> PackedBatch | Batch:
        """Called in a worker. A batch that is larger than a slot is returned as it is."""
        spec, tensors = batch.flatten()
        layouts, byte_count = [], 0
        for tensor in tensors:
            layouts.append((byte_count, tuple(tensor.shape), tensor.dtype))
            byte_count += math.ceil(tensor.nbytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        if byte_count > SLOT_BYTES:
            return batch
        slot_index = batch_index % len(self._slots)
        packed = PackedBatch(slot_index, byte_count, layouts, spec)
        for view, tensor in zip(packed.get_views(self._slots[slot_index]), tensors, strict=True):
            view.copy_(tensor)
        return packed

    def unpack_batch(self, packed: PackedBatch) -> Batch:
        """Copy a batch out of its slot, which is then free."""
        copy_stream = self._copy_stream
        buffer = torch.empty(packed.byte_count, dtype=torch.uint8, pin_memory=copy_stream is not None)
        # NumPy copies on one thread. PyTorch's threads would compete with the workers for their cores.
        buffer.numpy()[:] = self._slots[packed.slot_index].numpy()[: packed.byte_count]
        if copy_stream is not None:
            with torch.cuda.stream(copy_stream):
                buffer = buffer.to(copy_stream.device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(copy_stream)
            buffer.record_stream(torch.cuda.current_stream())
        return packed.spec.unflatten(packed.get_views(buffer))
