"""Timing, profiling and peak FLOP/s, on a GPU or a CPU."""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import DeviceType, profile
from torch.utils.flop_counter import FlopCounterMode

from voxmake.training.profiling import get_activities, write_trace

MATRIX_SIZES = {"cpu": 1024, "cuda": 8192}
PRODUCT_COUNT = 10


class Activity(NamedTuple):
    """A GPU's activity during a profiled call. A CUDA graph is one launch of many kernels."""

    busy_s: float
    kernel_count: int
    launch_count: int


def time_call(function: Callable[[], float], device: torch.device) -> tuple[float, float]:
    """The result of `function`, and the seconds until the device has finished its work."""
    synchronize_device(device)
    started = time.perf_counter()
    result = function()
    synchronize_device(device)
    return result, time.perf_counter() - started


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def measure_matrix_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of large square matrix products."""
    size = MATRIX_SIZES[device.type]
    matrix = torch.randn(size, size, device=device, dtype=dtype)

    def multiply_matrices() -> float:
        for _ in range(PRODUCT_COUNT):
            torch.mm(matrix, matrix)
        return PRODUCT_COUNT * 2 * size**3

    multiply_matrices()
    flops, seconds = time_call(multiply_matrices, device)
    return flops / seconds


def count_flops(function: Callable[[], object]) -> int:
    """The operations in the products and convolutions of `function`."""
    # The counter has no formula for some fused attention kernels.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def profile_call(
    function: Callable[[], float], device: torch.device, trace_path: Path | None
) -> tuple[float, Activity]:
    """The result of `function`, and the GPU's activity meanwhile."""
    synchronize_device(device)
    with profile(activities=get_activities(device)) as profiler:
        result, _ = time_call(function, device)
    if trace_path:
        write_trace(profiler, trace_path)
    events = profiler.profiler.kineto_results.events()
    kernels = [
        event for event in events if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]
    busy_ns = measure_union((kernel.start_ns(), kernel.end_ns()) for kernel in kernels)
    launch_count = sum(
        event.name().startswith(("cudaLaunch", "cuLaunch", "cudaGraphLaunch")) for event in events
    )
    return result, Activity(busy_ns / 1e9, len(kernels), launch_count)


def measure_union(intervals: Iterable[tuple[float, float]]) -> float:
    """The total length that the intervals cover."""
    total, covered_until = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def get_peak_memory(device: torch.device) -> int:
    """In bytes: what PyTorch has reserved on a GPU, or the process's resident memory since its start."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
