"""Saves a sharded checkpoint in the background: all ranks write their shards, and rank 0 commits them."""

import os
import secrets
import shutil
from concurrent.futures import Future, ThreadPoolExecutor, wait
from errno import EIO
from pathlib import Path
from typing import Any, NamedTuple

from voxmake.models.nn.base import TrainableModel
from voxmake.training.checkpoint import CheckpointManager, get_state_tensors
from voxmake.training.distributed import DistributedContext
from voxmake.training.optimizer import Optimizer
from voxmake.training.sharded_checkpoint import ShardWriter
from voxmake.training.shards import gather_shards
from voxmake.training.state import TrainerState


class PendingSave(NamedTuple):
    step: int
    temp_directory: Path
    metadata: dict[str, Any]
    write: Future[None]


class ShardedSaver:
    """Every rank must call each method at the same point of training."""

    def __init__(self, checkpoints: CheckpointManager, distributed: DistributedContext) -> None:
        self.checkpoints = checkpoints
        self.distributed = distributed
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: PendingSave | None = None

    @property
    def is_writing(self) -> bool:
        """Whether this rank's shards are still being written."""
        return self._pending is not None and not self._pending.write.done()

    def start(self, model: TrainableModel, optimizer: Optimizer, state: TrainerState) -> None:
        """Returns once the shards are in host memory. An earlier save must have been committed."""
        assert not self._pending
        # With a random name, a trainer that has lost the run never writes into its successor's directory.
        directory = self.checkpoints.get_temp_directory(
            state.step, self.distributed.broadcast_text(secrets.token_hex(4))
        )
        writer = ShardWriter(directory, self.distributed.rank, get_state_tensors(model, optimizer))
        metadata = {"progress": state.model_dump_json(), "scaler": optimizer.scaler.state_dict()}
        self._pending = PendingSave(state.step, directory, metadata, self._executor.submit(writer.write))

    def commit(self) -> bool:
        """Wait for any pending save, and make it the newest checkpoint. Returns whether there was one."""
        pending, self._pending = self._pending, None
        if not pending:
            return False
        error_number = 0
        try:
            pending.write.result()
        except OSError as error:
            error_number = error.errno or EIO
        error_number = int(self.distributed.all_reduce_max([error_number])[0])
        with self.checkpoints.translate_write_errors(self.checkpoints.get_shards_path(pending.step)):
            if error_number:
                self._remove_temp_directory(pending)
                raise OSError(error_number, os.strerror(error_number))
            if self.distributed.is_main_process:
                self.checkpoints.commit_shards(
                    pending.step, pending.temp_directory, self.distributed.world_size, pending.metadata
                )
        return True

    def discard(self) -> None:
        """Drop any pending save, whether it succeeds or not. A finished run does not need it."""
        pending, self._pending = self._pending, None
        if pending:
            wait([pending.write])
            self.distributed.barrier()
            self._remove_temp_directory(pending)

    def save_epoch_weights(self, epoch: int, model: TrainableModel) -> None:
        """Gather the weights one tensor at a time, for rank 0 to write as one plain file."""
        weights = {}
        for name, tensor in model.get_epoch_state().items():
            full_tensor = gather_shards(tensor)
            if self.distributed.is_main_process:
                weights[name] = full_tensor.cpu()
        if self.distributed.is_main_process:
            self.checkpoints.write_epoch_weights(epoch, weights)

    def _remove_temp_directory(self, pending: PendingSave) -> None:
        if self.distributed.is_main_process:
            shutil.rmtree(pending.temp_directory, ignore_errors=True)
        self.distributed.barrier()  # The launcher ends all ranks as soon as one fails.
