"""Runs an iterator in a background thread, so that reading audio overlaps with the model."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

import torch

from voxmake.utils.fast_gpu import uses_fast_paths

Item = TypeVar("Item")


def get_read_ahead_depth(device: torch.device) -> int:
    # On a CPU the model occupies every core, and a second thread would only add to the memory.
    return 1 if uses_fast_paths(device) else 0


def read_ahead(items: Generator[Item, None, None], device: torch.device) -> Generator[Item, None, None]:
    """Yield `items` in order, of which at most `get_read_ahead_depth(device)` are produced in advance.

    An exception in `items` is raised at its position. Closing this generator closes `items`.
    """
    if not (depth := get_read_ahead_depth(device)):
        yield from items
        return
    results: queue.SimpleQueue[tuple[Item] | BaseException] = queue.SimpleQueue()
    free_slots, is_closed = threading.Semaphore(depth), threading.Event()

    def produce_items() -> None:
        try:
            with closing(items):
                while free_slots.acquire() and not is_closed.is_set():
                    results.put((next(items),))
        except BaseException as error:  # StopIteration too
            results.put(error)

    # A daemon that is never joined, because a caller's iterator can block for ever, as a microphone's does.
    threading.Thread(target=produce_items, name="voxmake-read-ahead", daemon=True).start()
    try:
        while isinstance(result := results.get(), tuple):
            free_slots.release()
            yield result[0]
        if not isinstance(result, StopIteration):
            raise result
    finally:
        is_closed.set()
        free_slots.release()
