"""The key-value store through which ranks exchange their addresses. Its values are never unpickled."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from voxmake.training.distributed import DistributedContext

# A rank may wait for another that is compiling, saving a checkpoint or waiting for the run's lock.
PROCESS_GROUP_TIMEOUT = timedelta(minutes=30)


@contextmanager
def serve_store(address: str) -> Iterator[dict[str, str]]:
    """Listen on a free port of `address` alone. Yields the environment variables that locate the store."""
    # Without a socket that is already bound, TCPStore listens on every interface.
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.bind((address, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    del store


@contextmanager
def join_process_group(device: torch.device) -> Iterator[DistributedContext]:
    """Join the process group that the launcher's environment variables describe."""
    context = DistributedContext(
        *(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    )
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=PROCESS_GROUP_TIMEOUT
        ),
        rank=context.rank,
        world_size=context.world_size,
        timeout=PROCESS_GROUP_TIMEOUT,
    )
    yield context
    # Skipped after an exception, when it would deadlock with ranks that wait in a collective.
    dist.destroy_process_group()
