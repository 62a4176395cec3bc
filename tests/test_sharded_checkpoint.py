"""Sharded checkpoints resume on any number of ranks, and survive corruption and a full disk."""

import json
import resource
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file
from support.models import TINY_MODEL, make_tiny_model, make_tone_dataset
from support.ranks import run_on_ranks
from support.training import AUGMENT, StopAtStep, make_trainer
from voxmake.training import sharded_checkpoint
from voxmake.training.checkpoint import CheckpointManager, get_state_tensors
from voxmake.training.sharded_checkpoint import ShardWriter
from voxmake.training.shards import gather_shards
from voxmake.utils.errors import UserError

pytestmark = [
    pytest.mark.xdist_group("sharded_checkpoint"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

# An epoch has three steps.
SETTINGS = {"augment": AUGMENT, "epochs": 2, "keep_best": 1, "criterion": "latest", "shard": True}


def create_trainer(directory, distributed=None, seed=0, **overrides):
    """Without `distributed` there is no process group, so the model is not sharded."""
    model = make_tiny_model(
        seed=seed, encoder=TINY_MODEL["encoder"] | {"block": "conformer", "blocks": 1}, decoder=None
    )
    return make_trainer(directory, model, make_tone_dataset(7), distributed, **SETTINGS | overrides)


def train_until(step, directory, distributed=None, **overrides):
    trainer = create_trainer(directory, distributed, **overrides)
    trainer.train(StopAtStep(trainer, step))
    return gather_state(trainer)


def load_newest_checkpoint(directory, distributed=None):
    trainer = create_trainer(directory, distributed, seed=1)
    trainer.prepare()
    trainer.checkpoints.resume(
        trainer.checkpoints.list_checkpoints()[-1], trainer.model, trainer.train_step.optimizer
    )
    return gather_state(trainer)


def gather_state(trainer):
    tensors = get_state_tensors(trainer.model, trainer.train_step.optimizer)
    return {name: gather_shards(tensor).detach() for name, tensor in tensors.items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def list_checkpoint_names(directory):
    return sorted(path.name for path in directory.glob("*step-*"))


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """A run of two ranks with checkpoints of steps 1 and 2, and its state after step 2."""
    directory = tmp_path_factory.mktemp("sharded")

    def train_two_steps(distributed):
        sharded_checkpoint.MAX_FILE_BYTES = 5_000
        return train_until(2, directory / "run", distributed, save_every_s=1e-9)

    return directory / "run", run_on_ranks(2, directory / "ranks", train_two_steps)[0]


@pytest.fixture
def run_directory(saved_run, tmp_path):
    return shutil.copytree(saved_run[0], tmp_path / "run")


def test_a_resumed_sharded_run_ends_with_the_weights_of_an_uninterrupted_one(run_directory, tmp_path):
    def train_both(distributed):
        create_trainer(tmp_path / "uninterrupted", distributed, save_every_s=1e-9).train()
        create_trainer(run_directory, distributed, seed=1).train()

    run_on_ranks(2, tmp_path / "ranks", train_both)
    actual, expected = (
        load_file(tmp_path / name / "epoch-2.safetensors") for name in ("run", "uninterrupted")
    )
    assert_identical(actual, expected)
    assert list_checkpoint_names(run_directory) == list_checkpoint_names(tmp_path / "uninterrupted") == []


def test_checkpoints_load_with_any_number_of_ranks_and_with_or_without_sharding(saved_run, tmp_path):
    sharded_directory, sharded_state = saved_run
    assert_identical(load_newest_checkpoint(sharded_directory), sharded_state)
    plain_state = train_until(2, tmp_path / "plain")
    assert list_checkpoint_names(tmp_path / "plain") == ["step-2.pt"]

    def load_both(distributed):
        return [load_newest_checkpoint(path, distributed) for path in (sharded_directory, tmp_path / "plain")]

    for actual in run_on_ranks(3, tmp_path / "ranks", load_both):
        assert_identical(actual, [sharded_state, plain_state])


def test_one_process_continues_a_sharded_run_and_prunes_its_checkpoints(run_directory):
    train_until(3, run_directory)
    assert list_checkpoint_names(run_directory) == ["step-2.shards", "step-3.pt"]


def test_a_sharded_checkpoint_holds_each_value_once_and_no_pickle(saved_run):
    directory, state = saved_run
    paths = list((directory / "step-2.shards").iterdir())
    assert {path.suffix for path in paths} == {".safetensors", ".json"}
    shards = [shard for path in paths if path.suffix == ".safetensors" for shard in load_file(path).values()]
    assert sum(map(torch.numel, shards)) == sum(map(torch.numel, state.values()))


def overwrite_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("name", ["rank-1-1.safetensors", "rank-1.crc32.json", "state.json"])
@pytest.mark.parametrize("corrupt", [overwrite_last_byte, lambda path: path.unlink()], ids=["flip", "delete"])
def test_a_corrupt_sharded_checkpoint_is_renamed(run_directory, name, corrupt):
    corrupt(run_directory / "step-2.shards" / name)
    assert CheckpointManager(run_directory).list_valid_checkpoints() == [run_directory / "step-1.shards"]
    assert list_checkpoint_names(run_directory) == ["step-1.shards", "step-2.damaged"]


def test_a_sharded_checkpoint_of_a_later_format_is_refused_by_name(run_directory):
    (run_directory / "step-2.shards/state.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match=r"state\.json has format version 99"):
        CheckpointManager(run_directory).read_all_states()


def test_a_full_disk_on_one_rank_stops_all_and_loses_no_earlier_checkpoint(run_directory, tmp_path):
    def train_with_full_disk(distributed):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if distributed.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        with pytest.raises(UserError, match=r"Could not write .*step-3\.shards: File too large"):
            train_until(3, run_directory, distributed)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    run_on_ranks(2, tmp_path / "ranks", train_with_full_disk)
    assert list_checkpoint_names(run_directory) == ["step-1.shards", "step-2.shards"]
    assert len(CheckpointManager(run_directory).list_valid_checkpoints()) == 2


def test_training_continues_during_a_save_that_holds_the_state_of_its_own_step(saved_run, tmp_path):
    def train_with_slow_disk(distributed):
        trainer = create_trainer(tmp_path / "run", distributed)
        step, write, may_write = trainer.run_step, ShardWriter.write, threading.Event()
        ShardWriter.write = lambda writer: may_write.wait(60) and write(writer)

        def step_and_save(plan, batches):
            step(plan, batches)
            if trainer.state.step == 2:
                trainer._save_checkpoint()
            elif trainer.state.step == 4:
                assert trainer.checkpoints.list_checkpoints() == []
                distributed.barrier()
                may_write.set()

        trainer.run_step = step_and_save
        trainer.train(StopAtStep(trainer, 4))

    run_on_ranks(2, tmp_path / "ranks", train_with_slow_disk)
    assert list_checkpoint_names(tmp_path / "run") == ["step-2.shards", "step-4.shards"]
    shutil.rmtree(tmp_path / "run/step-4.shards")
    assert_identical(load_newest_checkpoint(tmp_path / "run"), saved_run[1])
