"""Estimates a job's memory and runtime from the size of its input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from voxmake.config.bundle import WEIGHTS_FILE
from voxmake.config.model import ModelSettings, PretrainedSettings
from voxmake.config.training import TrainSettings

FLAC_BYTES_PER_SAMPLE = 1.1
FLOAT32_BYTES = 4
# Seconds of audio per second on a slow GPU, times the model's parameter count. An underestimated runtime
# costs only a requeue.
TRAINING_THROUGHPUT = 2000 * 35e6


class Workload(NamedTuple):
    """What one job has to process."""

    source_gb: float  # its fraction of the source, or of the shards
    table_mb: float  # its other inputs: tables and weights
    arguments: Mapping[str, Any]
    inputs: Mapping[str, list[str]]


class ResourceEstimate(NamedTuple):
    memory_mb: float
    minutes: float


def estimate_table_memory_mb(workload: Workload) -> float:
    """Return the memory for the input tables. Short rows expand many times when loaded; long rows do not."""
    return 1500 + min(30 * workload.table_mb, 20_000 + 4 * workload.table_mb)


def estimate_table_job(workload: Workload) -> ResourceEstimate:
    """For a stage that loads its input tables and processes each row once."""
    return ResourceEstimate(estimate_table_memory_mb(workload), 15 + workload.table_mb / 10)


def estimate_manifest(workload: Workload) -> ResourceEstimate:
    table_mb = workload.table_mb
    if workload.arguments["manifest_options"]:
        # The source of a custom corpus's manifest is the text itself.
        table_mb += 50 * workload.source_gb
    return ResourceEstimate(1500 + 50 * table_mb, 15 + table_mb / 10)


def estimate_training(workload: Workload) -> ResourceEstimate:
    model: ModelSettings | PretrainedSettings = workload.arguments["model"]
    train: TrainSettings = workload.arguments["train"]
    parameter_count = estimate_parameter_count(model, workload.inputs["pretrained"])
    gpu_count, sample_rate = train.gpus or 1, model.frontend.sample_rate

    # Each rank holds its libraries, the compiler, a checkpoint as it loads, and the prefetched batches.
    prefetch_mb = 50 * train.batch_s / train.buckets / train.nodes * sample_rate * FLOAT32_BYTES / 1e6
    rank_mb = 2500 + min(4000, parameter_count / 1e4) + 20 * parameter_count / 1e6 + prefetch_mb
    memory_mb = 1000 + workload.table_mb + gpu_count * rank_mb
    if train.minutes:
        return ResourceEstimate(memory_mb, 15 + 1.5 * train.minutes)

    corpus_s = workload.source_gb * 1e9 / FLAC_BYTES_PER_SAMPLE / sample_rate
    audio_s = train.get_remaining_audio_s(corpus_s * len(train.augment.speeds) * train.epochs)
    training_s = audio_s * parameter_count / TRAINING_THROUGHPUT / (gpu_count * train.nodes)
    return ResourceEstimate(memory_mb, 30 + training_s / 60)


def estimate_averaging(workload: Workload) -> ResourceEstimate:
    parameter_count = estimate_parameter_count(workload.arguments["model"], workload.inputs["pretrained"])
    return ResourceEstimate(2000 + 32 * parameter_count / 1e6, 15 + parameter_count / 2e7)


def estimate_decoding(workload: Workload) -> ResourceEstimate:
    table_mb = workload.table_mb
    return ResourceEstimate(4000 + 4 * table_mb, 20 + workload.source_gb * (10 + table_mb / 2))


def estimate_parameter_count(model: ModelSettings | PretrainedSettings, pretrained_paths: list[str]) -> int:
    """A pretrained model that is not yet in `pretrained_paths[0]` is assumed to have the default size."""
    if isinstance(model, ModelSettings):
        return model.estimate_parameter_count()
    weights_path = Path(pretrained_paths[0], WEIGHTS_FILE)
    if weights_path.exists():
        return weights_path.stat().st_size // FLOAT32_BYTES
    return ModelSettings().estimate_parameter_count()
