"""The files in a run's directory: checkpoints to resume from, and the weights of the best epochs."""

import json
import logging
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.lora import merge_lora
from voxmake.training import sharded_checkpoint
from voxmake.training.optimizer import Optimizer
from voxmake.training.run_files import RUN_LOCK_FILE
from voxmake.training.shards import get_local_shard, is_sharded, select_local_shard
from voxmake.training.state import FORMAT, TrainerState
from voxmake.utils.errors import UserError
from voxmake.utils.files import (
    check_format,
    get_temp_path,
    remove_atomically,
    remove_temp_files,
    write_atomically,
    write_text,
)
from voxmake.utils.locks import hold_lock

log = logging.getLogger(__name__)

RETAINED_CHECKPOINT_COUNT = 2
# A checkpoint is a file `step-N.pt`, or with `train.shard` a directory that has this suffix.
SHARDS_SUFFIX = ".shards"
OWNER_FILE = "owner"
FINAL_STATE_FILE = "finished.json"


class CheckpointManager:
    """Reads and writes one run's directory. Writing requires `acquire_ownership`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._owner_token = uuid.uuid4().hex

    @contextmanager
    def acquire_ownership(self) -> Iterator[None]:
        """Become the directory's only writer."""
        with hold_lock(self.directory / RUN_LOCK_FILE, f"training {self.directory}"):
            remove_temp_files(self.directory)
            # Some cluster file systems lock within a node only. There, this token stops the earlier trainer.
            write_text(self.directory / OWNER_FILE, self._owner_token)
            yield

    def check_owner(self) -> None:
        if (self.directory / OWNER_FILE).read_text() != self._owner_token:
            raise UserError(f"Another job has taken over {self.directory}, so this one stops.")

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoints, oldest first."""
        paths = (path for path in self.directory.glob("step-*") if path.suffix in (".pt", SHARDS_SUFFIX))
        return sorted(paths, key=lambda path: (_parse_step(path), path.suffix))

    def list_valid_checkpoints(self) -> list[Path]:
        """Rename the corrupt checkpoints and return the rest, oldest first.

        Raises a UserError if there are several and all are corrupt, since a restart would then lose more
        than one checkpoint interval.
        """
        paths = self.list_checkpoints()
        corrupt_paths = [path for path in paths if not _is_valid_checkpoint(path)]
        if len(corrupt_paths) == len(paths) > 1:
            raise UserError(
                f"Every checkpoint in {self.directory} is corrupt. "
                "Restore one, or delete them to restart from step 0."
            )
        for path in corrupt_paths:
            renamed_path = path.with_suffix(".damaged")
            log.warning("Checkpoint %s is corrupt; renamed to %s.", path, renamed_path.name)
            if renamed_path.exists():
                remove_atomically(renamed_path)
            path.rename(renamed_path)
        return self.list_checkpoints()

    def get_latest_step(self) -> int:
        """Return the step of the newest checkpoint, or 0."""
        return max(map(_parse_step, self.list_checkpoints()), default=0)

    def save(self, model: TrainableModel, optimizer: Optimizer, state: TrainerState) -> None:
        """Write an unsharded checkpoint atomically, and delete the oldest."""
        checkpoint = {
            "progress": state.model_dump_json(),
            "network": model.get_checkpoint_state(),
            "optimizer": optimizer.state_dict(),
        }
        path = self.directory / f"step-{state.step}.pt"
        with self._write_atomically(path) as temp_path, temp_path.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # PyTorch hides a failed write behind its own failure to close.
                raise error.__context__ or error from None
        self._remove_old_checkpoints()

    def get_shards_path(self, step: int) -> Path:
        return self.directory / f"step-{step}{SHARDS_SUFFIX}"

    def get_temp_directory(self, step: int, token: str) -> Path:
        """Return where the ranks write their shards. If they are killed, the run's next owner removes it."""
        return get_temp_path(self.get_shards_path(step), token)

    def commit_shards(
        self, step: int, temp_directory: Path, rank_count: int, metadata: dict[str, Any]
    ) -> None:
        """Turn the shards that all ranks have written into a checkpoint, with one rename."""
        self.check_owner()
        sharded_checkpoint.write_state(temp_directory, rank_count, metadata)
        path = self.get_shards_path(step)
        if path.exists():
            # Only validation has run between the two saves, and replacing a directory is not atomic.
            remove_atomically(temp_directory)
        else:
            temp_directory.rename(path)
            self._remove_old_checkpoints()

    def resume(self, path: Path, model: TrainableModel, optimizer: Optimizer) -> TrainerState:
        """Load a checkpoint of either format into a model that is sharded or not."""
        state = self.read_state(path)
        if path.suffix == SHARDS_SUFFIX:
            sharded_checkpoint.read_tensors(path, get_state_tensors(model, optimizer))
            optimizer.load_scaler_state(sharded_checkpoint.read_state(path)["scaler"])
        elif is_sharded(optimizer.parameters[0]):
            _load_local_shards(_load_checkpoint(path, mmap=True), model, optimizer)
        else:
            checkpoint = _load_checkpoint(path)
            model.load_checkpoint_state(checkpoint["network"])
            optimizer.load_state_dict(checkpoint["optimizer"])
        return state

    def read_state(self, path: Path) -> TrainerState:
        """Return a checkpoint's state without loading its tensors."""
        has_shards = path.suffix == SHARDS_SUFFIX
        checkpoint = sharded_checkpoint.read_state(path) if has_shards else _load_checkpoint(path, mmap=True)
        return _parse_state(path, checkpoint["progress"])

    def read_all_states(self) -> list[TrainerState]:
        return [self.read_state(path) for path in self.list_checkpoints()]

    def mark_finished(self, state: TrainerState) -> None:
        """Store the final state, and delete the checkpoints."""
        with self._write_atomically(self.directory / FINAL_STATE_FILE) as temp_path:
            temp_path.write_text(state.model_dump_json(indent=2), encoding="utf-8")
        for path in list(self.directory.glob("step-*")):
            remove_atomically(path)

    def read_final_state(self) -> TrainerState | None:
        """Return None unless the run is finished."""
        path = self.directory / FINAL_STATE_FILE
        return _parse_state(path, path.read_text(encoding="utf-8")) if path.exists() else None

    def save_epoch_weights(self, epoch: int, model: TrainableModel) -> None:
        self.write_epoch_weights(epoch, model.get_epoch_state())

    def write_epoch_weights(self, epoch: int, weights: dict[str, Tensor]) -> None:
        """Low-rank updates are merged first, as the mean of products is not the product of means."""
        with self._write_atomically(self._get_weights_path(epoch)) as temp_path:
            temp_path.write_bytes(save(merge_lora(weights)))

    def retain_epochs(self, epochs: Iterable[int]) -> None:
        """Delete the weights of all other epochs."""
        self.check_owner()
        for path in set(self.directory.glob("epoch-*.safetensors")) - set(
            map(self._get_weights_path, epochs)
        ):
            path.unlink()

    def average_weights(self, epochs: list[int]) -> dict[str, Tensor]:
        """Return the mean of the weights of `epochs`, computed in float64."""
        sums: dict[str, Tensor] = {}
        for epoch in epochs:
            for name, tensor in load_file(self._get_weights_path(epoch)).items():
                sums[name] = sums.get(name, 0) + tensor.double()
        return {name: (total / len(epochs)).float() for name, total in sums.items()}

    @contextmanager
    def translate_write_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Could not write {path}: {error.strerror}. Earlier checkpoints are intact. "
                "Free disk space and run again: training resumes."
            ) from None

    @contextmanager
    def _write_atomically(self, path: Path) -> Iterator[Path]:
        with self.translate_write_errors(path), write_atomically(path) as temp_path:
            yield temp_path
            self.check_owner()

    def _remove_old_checkpoints(self) -> None:
        for path in self.list_checkpoints()[:-RETAINED_CHECKPOINT_COUNT]:
            remove_atomically(path)

    def _get_weights_path(self, epoch: int) -> Path:
        return self.directory / f"epoch-{epoch}.safetensors"


def get_state_tensors(model: TrainableModel, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return a checkpoint's tensors by flat names. They are not copies, so loading can fill them in place."""
    optimizer.allocate_state()
    return _flatten_state(model.get_checkpoint_state(), optimizer.state_dict())


def _flatten_state(weights: dict[str, Tensor], optimizer_state: dict[str, Any]) -> dict[str, Tensor]:
    return {f"network.{name}": tensor for name, tensor in weights.items()} | {
        f"optimizer.{optimizer_index}.{parameter_index}.{name}": tensor
        for optimizer_index, state_dict in enumerate(optimizer_state["parts"])
        for parameter_index, parameter_state in state_dict["state"].items()
        for name, tensor in parameter_state.items()
    }


@torch.no_grad()
def _load_local_shards(checkpoint: dict[str, Any], model: TrainableModel, optimizer: Optimizer) -> None:
    full_tensors = _flatten_state(checkpoint["network"], checkpoint["optimizer"])
    for name, tensor in get_state_tensors(model, optimizer).items():
        get_local_shard(tensor).copy_(select_local_shard(full_tensors[name], tensor))
    optimizer.load_scaler_state(checkpoint["optimizer"]["scaler"])


def _parse_step(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def _is_valid_checkpoint(path: Path) -> bool:
    if path.suffix == SHARDS_SUFFIX:
        return sharded_checkpoint.is_complete(path)
    # torch.save writes a zip file, whose checksums torch.load does not verify.
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False


def _load_checkpoint(path: Path, mmap: bool = False) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _parse_state(path: Path, text: str) -> TrainerState:
    values = json.loads(text)
    check_format(path, values["format"], FORMAT)
    return TrainerState.model_validate(values)
