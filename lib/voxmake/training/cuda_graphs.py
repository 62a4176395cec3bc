"""Replays a function of tensors as CUDA graphs, one for each combination of input shapes."""

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from voxmake.utils.graph_recorder import GraphRecorder

log = logging.getLogger(__name__)

# A graph takes about 10 MB of device memory beside the shared pool. Further shapes run eagerly.
MAX_GRAPH_COUNT = 256

TensorFunction = Callable[..., Tensor]


class CapturedCall(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    output: Tensor


class GraphCache:
    """Runs a function eagerly on the first call with given shapes, and replays a graph of it afterwards.

    The eager call compiles kernels and creates library plans, which a capture must not do. The function
    must not synchronise with the host, and any tensor that it reads besides its inputs must stay at its
    address. All graphs share one memory pool, since they never run at the same time.
    """

    def __init__(self, device: torch.device) -> None:
        self._recorder = GraphRecorder(device) if device.type == "cuda" else None
        self._calls: dict[Hashable, CapturedCall] = {}
        self._warm_keys: set[Hashable] = set()
        self._input_buffers: dict[tuple[int, torch.dtype], Tensor] = {}

    @property
    def is_enabled(self) -> bool:
        return self._recorder is not None

    def __len__(self) -> int:
        return len(self._calls)

    def call(self, function: TensorFunction, *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`."""
        key = function.__name__, *(tensor.shape for tensor in inputs)
        if self.is_enabled and key in self._warm_keys and len(self) < MAX_GRAPH_COUNT:
            self._warm_keys.remove(key)
            self._try_capture(key, function, inputs)
        if not (captured := self._calls.get(key)):
            output = function(*inputs)
            self._warm_keys.add(key)
            return output
        for static_input, tensor in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        captured.replay()
        # Another graph of the pool may use the output's memory for its intermediate values.
        return captured.output.clone()

    def disable(self) -> None:
        """Free the graphs and their memory. Later calls run eagerly."""
        torch.cuda.synchronize()
        self._recorder = None
        self._calls.clear()
        self._input_buffers.clear()
        torch.cuda.empty_cache()

    def _try_capture(self, key: Hashable, function: TensorFunction, inputs: Sequence[Tensor]) -> None:
        try:
            self._calls[key] = self._capture(function, inputs)
            return
        except torch.OutOfMemoryError:
            log.info("Out of memory while capturing a CUDA graph; continuing without CUDA graphs.")
        # The exception holds the capture's tensors until its block is left.
        self.disable()

    def _capture(self, function: TensorFunction, inputs: Sequence[Tensor]) -> CapturedCall:
        assert self._recorder
        static_inputs = [self._get_static_input(index, tensor) for index, tensor in enumerate(inputs)]
        if not self._calls:
            # The allocator cannot release its cache during a capture, and the first one fills the pool.
            torch.cuda.empty_cache()
        outputs: list[Tensor] = []
        replay = self._recorder.capture(lambda: outputs.append(function(*static_inputs)))
        return CapturedCall(replay, static_inputs, outputs[0])

    def _get_static_input(self, index: int, like: Tensor) -> Tensor:
        """A view of the buffer that all graphs share for the input at `index`."""
        key, size = (index, like.dtype), like.numel()
        if key not in self._input_buffers or len(self._input_buffers[key]) < size:
            self._input_buffers[key] = like.new_empty(math.ceil(1.5 * size))
        return self._input_buffers[key][:size].view(like.shape)
