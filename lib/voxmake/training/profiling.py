"""Writes a profiler trace of a few training steps, for Perfetto or chrome://tracing."""

import logging
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from voxmake.utils.files import write_atomically

log = logging.getLogger(__name__)

TRACE_FILE = "trace.json"
# By then the kernels are compiled, and the common shapes have their CUDA graphs.
SKIPPED_STEP_COUNT = 50
TRACED_STEP_COUNT = 3


def get_activities(device: torch.device) -> list[ProfilerActivity]:
    if device.type == "cuda":
        return [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    return [ProfilerActivity.CPU]


def write_trace(profiler: profile, path: Path) -> None:
    with write_atomically(path) as temp_path:
        profiler.export_chrome_trace(str(temp_path))
    log.info("Wrote a profiler trace to %s.", path)


def create_step_profiler(device: torch.device, output_directory: Path) -> profile:
    """A profiler on which to call `step()` after each training step."""
    return profile(
        activities=get_activities(device),
        schedule=schedule(wait=SKIPPED_STEP_COUNT - 1, warmup=1, active=TRACED_STEP_COUNT, repeat=1),
        on_trace_ready=lambda profiler: write_trace(profiler, output_directory / TRACE_FILE),
    )
