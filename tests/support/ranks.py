"""Runs a function on several ranks over gloo."""

import multiprocessing
import os

import cloudpickle
import torch
import torch.distributed as dist
from voxmake.training.distributed import DistributedContext

# Ranks are forked from a server, because autograd fails in a fork of a process that has started its threads,
# as an earlier test may have. The server imports these modules once, which saves each rank seconds.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "voxmake.training.trainer"]
)


def reject_pickle(*_):
    raise AssertionError("A collective operation would unpickle data from the network.")


def run_rank(rank, world_size, directory, pickled_function):
    # All of PyTorch's collectives on objects call this, so every test on ranks shows that none is used.
    assert hasattr(dist.distributed_c10d, "_tensor_to_object")
    dist.distributed_c10d._tensor_to_object = reject_pickle
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=world_size)
    function = cloudpickle.loads(pickled_function)
    torch.save(function(DistributedContext(rank, world_size)), directory / f"{rank}.pt")


def run_on_ranks(world_size, directory, function):
    """Return each rank's result of `function(distributed_context)`. Ranks inherit no monkeypatch."""
    directory.mkdir()
    arguments = world_size, directory, cloudpickle.dumps(function)
    torch.multiprocessing.start_processes(run_rank, arguments, nprocs=world_size, start_method="forkserver")
    return [torch.load(directory / f"{rank}.pt", weights_only=False) for rank in range(world_size)]
