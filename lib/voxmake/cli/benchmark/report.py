"""Runs the benchmark of a recipe, and formats its figures."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from voxmake.cli.benchmark.measurements import Measurement, measure_decoding, measure_training
from voxmake.cli.benchmark.workload import create_random_bundle
from voxmake.config.recipe import Recipe
from voxmake.config.training import TrainSettings
from voxmake.inference.recognizer import Recognizer
from voxmake.utils.devices import get_device_name, get_half_dtype, supports_triton
from voxmake.utils.errors import UserError
from voxmake.utils.fast_gpu import FAST_GPU_VARIABLE, uses_fast_paths

# A recipe's full batch takes minutes on a CPU, and runs in micro-batches of this size at equal throughput.
MAX_CPU_BATCH_S = 60.0
# In fp32: a weight, its gradient and Adam's two moments, and about as much again for the activations.
TRAINING_BYTES_PER_PARAMETER = 32


def run_benchmark(
    recipe: Recipe, device: torch.device, seconds: float, trace_directory: Path | None
) -> Iterator[tuple[str, str]]:
    """Yield each figure's name and value as soon as it is known."""
    bundle = create_random_bundle(recipe, device)
    assert recipe.train
    parameter_count = sum(parameter.numel() for parameter in bundle.model.parameters())
    _check_memory(parameter_count, device)
    settings = _get_device_settings(recipe.train, device)
    thread_count = torch.get_num_threads()
    instructions = torch.backends.cpu.get_cpu_capability()
    yield (
        "Device",
        f"{get_device_name(device)}; {thread_count} {instructions} threads; PyTorch {torch.__version__}",
    )
    if device.type == "cuda":
        yield "Fast paths", "on" if uses_fast_paths(device) else f"off; {FAST_GPU_VARIABLE}=1 enables them"
    yield "Model", f"{parameter_count / 1e6:,.1f}M parameters, random weights; synthetic audio"

    search = bundle.decode_settings
    yield (
        "Decoding",
        f"{search.search} search" + ("" if search.search == "greedy" else f", beam {search.beam}"),
    )
    trace_path = trace_directory / "decoding.json" if trace_directory else None
    yield from _format_figures(measure_decoding(Recognizer(bundle, device), seconds / 2, trace_path))

    dtype = (settings.mixed_precision and get_half_dtype(device)) or torch.float32
    description = f"{settings.batch_s:g} s of audio a step, {str(dtype).removeprefix('torch.')}"
    yield "Training", description + (", compiled" if settings.compile else "")
    trace_path = trace_directory / "training.json" if trace_directory else None
    with tempfile.TemporaryDirectory() as temp_directory:
        yield from _format_figures(
            measure_training(bundle, settings, seconds, Path(temp_directory), trace_path)
        )


def _check_memory(parameter_count: int, device: torch.device) -> None:
    """A GPU reports a lack of memory, whereas on a CPU the system would kill the process."""
    required_bytes = TRAINING_BYTES_PER_PARAMETER * parameter_count
    available_bytes = psutil.virtual_memory().available
    if device.type == "cpu" and required_bytes > available_bytes:
        raise UserError(
            f"Training {parameter_count / 1e6:,.0f}M parameters takes about {required_bytes / 1e9:.0f} GB of "
            f"memory, and {available_bytes / 1e9:.0f} GB are available. Use a GPU, or a smaller recipe."
        )


def _get_device_settings(settings: TrainSettings, device: torch.device) -> TrainSettings:
    """The settings for one device's part of a step, in a run that is long enough to compile for."""
    batch_s = settings.batch_s / (settings.nodes * (settings.gpus or 1))
    if device.type == "cpu" and batch_s > MAX_CPU_BATCH_S:
        return settings.model_copy(update={"batch_s": MAX_CPU_BATCH_S, "buckets": 1, "compile": False})
    compiles = supports_triton(device) and settings.compile is not False
    return settings.model_copy(update={"batch_s": batch_s, "compile": compiles})


def _format_figures(measurement: Measurement) -> Iterator[tuple[str, str]]:
    yield "  throughput", f"{measurement.audio_s_per_s:,.1f} s of audio a second"
    if measurement.step_s is not None:
        yield "  step time", f"{1000 * measurement.step_s:,.1f} ms"
    if measurement.peak_fraction is not None:
        yield "  fraction of matrix peak", f"{measurement.peak_fraction:.1%}"
    yield "  device busy", f"{measurement.busy_fraction:.0%}"
    if measurement.launches_per_step is not None:
        counts = f"{measurement.launches_per_step:,.0f}, for {measurement.kernels_per_step:,.0f} kernels"
        yield "  launches a step", counts
    yield "  peak memory", f"{measurement.peak_memory_bytes / 1e9:.1f} GB"
