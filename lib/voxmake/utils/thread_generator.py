"""A random generator for each thread, so that concurrent micro-batches draw reproducibly."""

import threading

import torch

_local = threading.local()


def seed_thread_generator(seed: int) -> None:
    """Give the calling thread a CPU generator of its own."""
    _local.generator = torch.Generator().manual_seed(seed)


def get_thread_generator() -> torch.Generator | None:
    """Return the calling thread's generator. None stands for the device's default generator."""
    return getattr(_local, "generator", None)
