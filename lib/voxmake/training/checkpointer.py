"""Coordinates the ranks' checkpoint operations, and decides which epochs' weights are retained."""

from pathlib import Path

from voxmake.config.training import TrainSettings
from voxmake.models.nn.base import TrainableModel
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.distributed import DistributedContext
from voxmake.training.optimizer import Optimizer
from voxmake.training.sharded_saver import ShardedSaver
from voxmake.training.state import TrainerState


class Checkpointer:
    """Every rank must call each method at the same point of training.

    Without sharding, only rank 0 writes. With it, all ranks write their shards in the background.
    """

    def __init__(
        self,
        checkpoints: CheckpointManager,
        settings: TrainSettings,
        distributed: DistributedContext,
        is_sharded: bool,
    ) -> None:
        self.checkpoints = checkpoints
        self.settings = settings
        self.distributed = distributed
        self.is_sharded = is_sharded
        self._sharded_saver = ShardedSaver(checkpoints, distributed)
        # The best epochs of every stored checkpoint. After a crash, any of those may be the one that resumes.
        self._referenced_epochs: set[int] = set()

    @property
    def is_writing(self) -> bool:
        """Whether this rank is still writing a checkpoint in the background."""
        return self._sharded_saver.is_writing

    def read_final_state(self) -> TrainerState | None:
        """Return the state of a finished run as rank 0 reads it, or None if the run is not finished."""
        state = self.checkpoints.read_final_state() if self.distributed.is_main_process else None
        text = self.distributed.broadcast_text(state.model_dump_json() if state else "")
        return TrainerState.model_validate_json(text) if text else None

    def find_latest_checkpoint(self) -> Path | None:
        """Return the newest checkpoint that rank 0 finds valid."""
        paths = []
        if self.distributed.is_main_process:
            paths = self.checkpoints.list_valid_checkpoints()
            self._refresh_referenced_epochs()
        name = self.distributed.broadcast_text(paths[-1].name if paths else "")
        return self.checkpoints.directory / name if name else None

    def save_checkpoint(self, model: TrainableModel, optimizer: Optimizer, state: TrainerState) -> None:
        """Save a checkpoint. A sharded one is written in the background until `commit_checkpoint`."""
        if self.is_sharded:
            self.commit_checkpoint()
            self._sharded_saver.start(model, optimizer, state)
            self._referenced_epochs |= self._get_best_epochs(state)
        elif self.distributed.is_main_process:
            self.checkpoints.save(model, optimizer, state)
            self._refresh_referenced_epochs()

    def commit_checkpoint(self) -> None:
        """Wait for any background save, and make it the newest checkpoint."""
        if self._sharded_saver.commit() and self.distributed.is_main_process:
            self._refresh_referenced_epochs()

    def update_best_epochs(self, model: TrainableModel, state: TrainerState) -> None:
        """Save the weights of the epoch that has just ended if it is among the best, and delete the worst."""
        epoch, best_epochs = state.epochs[-1].epoch, self._get_best_epochs(state)
        if epoch in best_epochs:
            if self.is_sharded:
                self._sharded_saver.save_epoch_weights(epoch, model)
            elif self.distributed.is_main_process:
                self.checkpoints.save_epoch_weights(epoch, model)
        if self.distributed.is_main_process:
            self.checkpoints.retain_epochs(best_epochs | self._referenced_epochs)

    def finish_run(self, state: TrainerState) -> None:
        """Mark the run as finished, and delete everything but the best epochs' weights."""
        self._sharded_saver.discard()
        if self.distributed.is_main_process:
            self.checkpoints.mark_finished(state)
            self.checkpoints.retain_epochs(self._get_best_epochs(state))

    def _refresh_referenced_epochs(self) -> None:
        states = self.checkpoints.read_all_states()
        self._referenced_epochs = {epoch for state in states for epoch in self._get_best_epochs(state)}

    def _get_best_epochs(self, state: TrainerState) -> set[int]:
        return {
            result.epoch
            for criterion in self.settings.criteria
            for result in state.get_best_epochs(criterion, self.settings.keep_best)
        }
