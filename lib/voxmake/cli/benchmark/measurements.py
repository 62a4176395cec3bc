"""Measures the throughput, memory and utilization that `voxmake benchmark` reports."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from voxmake.cli.benchmark import hardware
from voxmake.cli.benchmark.training import open_training_session
from voxmake.cli.benchmark.workload import (
    TOKENS_PER_SECOND,
    generate_utterances,
    generate_waveforms,
    repeat_utterances,
    store_as_shard,
)
from voxmake.config.training import TrainSettings
from voxmake.data.batching import RankBatch
from voxmake.inference.batch_size import get_batch_seconds
from voxmake.inference.recognizer import Recognizer
from voxmake.models.bundle import Bundle
from voxmake.training.trainer import Trainer

# Approximately the range of Kathbath's utterances. A multitask model's durations are fractions of its window.
DURATION_RANGE_S = (3.0, 11.0)
WINDOW_FRACTIONS = (0.7, 0.9)
DISTINCT_UTTERANCES = 200
# Training on a CPU caches a small corpus's log-mels in memory, so this corpus must exceed that cache.
CORPUS_UTTERANCES = 20_000
PROFILED_STEPS = 4
DECODING_BATCHES = {"cpu": 0.25, "cuda": 4}


@dataclass(frozen=True)
class Measurement:
    audio_s_per_s: float
    peak_memory_bytes: int
    # On a GPU, the fraction of the wall time in which a kernel ran. On a CPU, the threads' mean utilization.
    busy_fraction: float
    # For training:
    peak_fraction: float | None = None
    step_s: float | None = None
    kernels_per_step: float | None = None
    launches_per_step: float | None = None


def get_durations(bundle: Bundle, count: int) -> np.ndarray:
    multitask = bundle.settings.model.multitask
    if multitask:
        return multitask.window_s * np.linspace(*WINDOW_FRACTIONS, count)
    return np.linspace(*DURATION_RANGE_S, count)


def measure_training(
    bundle: Bundle, settings: TrainSettings, seconds: float, temp_directory: Path, trace_path: Path | None
) -> Measurement:
    """Train for `seconds` to warm up, then time another `seconds`. It changes the bundle's weights."""
    model, device = bundle.model, bundle.model.device
    utterances = generate_utterances(bundle, get_durations(bundle, DISTINCT_UTTERANCES))
    utterances, _ = store_as_shard(utterances, model.sample_rate, temp_directory / "audio")
    utterances, _ = repeat_utterances(utterances, CORPUS_UTTERANCES)
    hardware.reset_peak_memory(device)
    with open_training_session(model, utterances, settings, temp_directory) as session:
        session.run_for(seconds)
        first_step = session.step_count
        throughput, busy_fraction, wall_s = _time_work(lambda: session.run_for(seconds), device)
        step_s = wall_s / (session.step_count - first_step)
        peak_memory = hardware.get_peak_memory(device)
        kernel_count = launch_count = None
        if device.type == "cuda":
            audio_s, activity = hardware.profile_call(
                lambda: session.run_steps(PROFILED_STEPS), device, trace_path
            )
            busy_fraction = min(1.0, activity.busy_s / audio_s * throughput)
            kernel_count, launch_count = (
                activity.kernel_count / PROFILED_STEPS,
                activity.launch_count / PROFILED_STEPS,
            )
        elif trace_path:
            hardware.profile_call(lambda: session.run_steps(1), device, trace_path)
    peak = hardware.measure_matrix_peak(
        device, session.trainer.train_step.loss_module.precision or torch.float32
    )
    peak_fraction = _count_flops_per_audio_s(session.trainer) * throughput / peak
    return Measurement(
        throughput, peak_memory, busy_fraction, peak_fraction, step_s, kernel_count, launch_count
    )


def measure_decoding(recognizer: Recognizer, seconds: float, trace_path: Path | None) -> Measurement:
    """Time transcription from arrays in memory to text, with the recipe's search."""
    bundle, device = recognizer.bundle, recognizer.model.device
    mean_s = float(get_durations(bundle, 2).mean())
    count = max(
        1,
        round(
            DECODING_BATCHES[device.type]
            * get_batch_seconds(recognizer.model, bundle.decode_settings)
            / mean_s
        ),
    )
    waveforms = generate_waveforms(get_durations(bundle, count), recognizer.sample_rate)
    audio_s = sum(map(len, waveforms)) / recognizer.sample_rate
    # Random weights never end a sentence, so a beam search stops at the length of a real one.
    is_greedy = bundle.decode_settings.search == "greedy"
    max_length_ratio = None if is_greedy else -round(TOKENS_PER_SECOND * mean_s)

    def decode_once() -> float:
        # The waveforms are noise, which would not be searched after voice activity detection.
        recognizer.transcribe(waveforms, words=False, vad=False, max_length_ratio=max_length_ratio)
        return audio_s

    def decode_repeatedly() -> float:
        deadline, total_s = time.perf_counter() + seconds, decode_once()
        while time.perf_counter() < deadline:
            total_s += decode_once()
        return total_s

    hardware.reset_peak_memory(device)
    decode_once()
    throughput, busy_fraction, _ = _time_work(decode_repeatedly, device)
    peak_memory = hardware.get_peak_memory(device)
    if device.type == "cuda" or trace_path:
        _, activity = hardware.profile_call(decode_once, device, trace_path)
        if device.type == "cuda":
            busy_fraction = min(1.0, activity.busy_s / audio_s * throughput)
    return Measurement(throughput, peak_memory, busy_fraction)


def _time_work(work: Callable[[], float], device: torch.device) -> tuple[float, float, float]:
    """Return the audio seconds per second, the mean utilization of the CPU threads, and the wall time."""
    cpu_started = time.process_time()
    audio_s, wall_s = hardware.time_call(work, device)
    cpu_fraction = (time.process_time() - cpu_started) / wall_s / torch.get_num_threads()
    return audio_s / wall_s, min(1.0, cpu_fraction), wall_s


def _count_flops_per_audio_s(trainer: Trainer) -> float:
    """Three times the forward pass of one utterance of median length: the backward pass costs twice that."""
    split, loss_module = trainer.data.valid, trainer.train_step.loss_module
    median = np.array([len(split.dataset.lengths) // 2])
    batch = split.read_batch(RankBatch(median, 1, int(split.dataset.lengths[median[0]])))
    batch = split.transfer_batch(batch, trainer.model.device)
    loss_module.eval().precision = None  # The FLOP counter omits the half-precision Triton kernels.
    with torch.compiler.set_stance("force_eager"):
        flops = hardware.count_flops(lambda: loss_module(batch))
    return 3 * flops * trainer.data.modality.length_per_unit / batch.row_cost
