"""Captures one step of an iterative computation as a CUDA graph."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from voxmake.utils.graph_recorder import GraphRecorder

Step = Callable[[], None]


def run_in_place(step: Step, state_owners: Sequence[object]) -> None:
    """Run `step`, and copy each tensor attribute that it rebinds into that attribute's previous tensor.

    A graph replays fixed addresses, so the next replay then reads the state that this one wrote.
    """
    buffers = [
        (owner, name, value)
        for owner in state_owners
        for name, value in vars(owner).items()
        if isinstance(value, Tensor)
    ]
    step()
    for owner, name, buffer in buffers:
        if (value := getattr(owner, name)) is not buffer:
            setattr(owner, name, buffer.copy_(value))


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorders: dict[torch.device, GraphRecorder] = {}


_thread_state = _ThreadState()


def get_graph_recorder(device: torch.device) -> GraphRecorder:
    """Return this thread's recorder. Each of its graphs must be released before the next is captured."""
    if device not in _thread_state.recorders:
        _thread_state.recorders[device] = GraphRecorder(device)
    return _thread_state.recorders[device]


def release_graph_recorders() -> None:
    """Let the allocator reclaim the memory pools of this thread's graphs."""
    _thread_state.recorders.clear()
