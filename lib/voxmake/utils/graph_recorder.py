"""CUDA stream capture, for the graphs of training and of beam search."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch


class GraphRecorder:
    """Captures CUDA graphs on one side stream, into one memory pool that lives as long as the recorder.

    The graphs reuse each other's temporary memory, so a replay may overwrite another graph's outputs.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._create_pool()

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Record the kernels of `function` without running them. Returns the function that replays them."""
        graph, replay_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        # `capture_begin` resets the random generator's seed and offset on the side stream. Replays read
        # those tensors, so the reset must run after the queued replays and before the later ones.
        self._stream.wait_stream(replay_stream)
        # `torch.cuda.graph` would synchronise and empty the allocator's cache, which costs many steps' time.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream), _disable_garbage_collection():
            # The loader's thread allocates pinned memory meanwhile, which the global mode forbids.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function()
            except BaseException:
                self._abort_capture(graph)
                raise
            graph.capture_end()
        replay_stream.wait_stream(self._stream)
        return graph.replay

    def _create_pool(self) -> None:
        self._stream = torch.cuda.Stream(self.device)
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch retires a pool with its last graph, so this one keeps the cached blocks usable.
        # The first capture also allocates the random generator's state, which training's graphs update.
        with torch.inference_mode(False):
            self._pool_owner = self.capture(torch.zeros(1, device=self.device).zero_)

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # After an invalidated capture, PyTorch can still be routing allocations to the pool.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
            # Its random generator also stays in capture mode until a capture succeeds, such as this one.
            self._create_pool()


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
