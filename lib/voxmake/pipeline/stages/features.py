import logging
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from voxmake.config.bundle import WEIGHTS_FILE
from voxmake.config.upstream_architectures import UPSTREAM_SAMPLE_RATE
from voxmake.data.batch import SpeechBatch
from voxmake.data.batching import IntArray, RankBatch, batch_by_length
from voxmake.data.dataset import DataSplit
from voxmake.data.loader import load_batches
from voxmake.data.manifest import MANIFEST_FILE
from voxmake.data.speech_dataset import create_waveform_split
from voxmake.data.ssl_cache import SslFeatureCache
from voxmake.data.ssl_dataset import CACHE_DTYPE, SslLayerExtractor
from voxmake.data.stored_utterances import open_utterances
from voxmake.models.nn.upstreams.upstream import Upstream
from voxmake.pipeline.stages._model import read_upstream_info
from voxmake.utils.devices import acquire_device
from voxmake.utils.logs import show_progress
from voxmake.utils.tables import read_arrow_table

log = logging.getLogger(__name__)

GPU_BATCH_S = 300


@torch.inference_mode()
def run(
    upstream: Path,
    train_manifest: Path,
    valid_manifest: Path,
    train_shards: list[Path],
    valid_shards: list[Path],
    speeds: tuple[float, ...],
    cache_gb: float,
    output_directory: Path,
    summed_layers: int | None = None,
) -> None:
    """Cache a frozen upstream's layers, if they fit in `cache_gb` and in half the free disk space."""
    tables = {
        "train": read_arrow_table(train_manifest / MANIFEST_FILE),
        "valid": read_arrow_table(valid_manifest / MANIFEST_FILE),
    }
    utterances_and_speeds = {
        "train": (open_utterances(tables["train"], train_shards), speeds),
        "valid": (open_utterances(tables["valid"], valid_shards), (1.0,)),
    }
    splits = {name: create_waveform_split(*arguments) for name, arguments in utterances_and_speeds.items()}
    model = Upstream.create_empty(read_upstream_info(upstream), summed_layers).eval()
    frame_counts = {
        name: model.framing.count_feature_frames(split.dataset.lengths).clip(min=0)
        for name, split in splits.items()
    }
    total_frames = sum(counts.sum() for counts in frame_counts.values())
    size_gb = total_frames * np.prod(model.frame_shape) * CACHE_DTYPE.itemsize / 1e9
    max_gb = min(cache_gb, shutil.disk_usage(output_directory).free / 2e9)
    if size_gb > max_gb:
        log.info(
            "The upstream's layers would take %.1f GB, and train.cache_gb and the disk allow %.1f GB. "
            "Each epoch will compute them.",
            size_gb,
            max_gb,
        )
        return
    log.info("Caching %.2f GB of the upstream's layers, so that it runs only once.", size_gb)
    model.load_state_dict(load_file(upstream / WEIGHTS_FILE))
    with acquire_device(output_directory.parent.with_name("decode")) as device:
        model.to(device)
        for name, split in splits.items():
            ids = tables[name]["id"].to_pylist()
            cache = SslFeatureCache.create(
                output_directory / f"{name}.bin", ids, frame_counts[name], model.frame_shape
            )
            if device.type == "cpu":
                extractor = SslLayerExtractor(model, *utterances_and_speeds[name])
                _fill_cache_on_cpu(cache, extractor, name, frame_counts[name])
            else:
                _fill_cache_on_gpu(cache, model, name, split, frame_counts[name], device)


def _fill_cache_on_cpu(
    cache: SslFeatureCache, extractor: SslLayerExtractor, split_name: str, frame_counts: IntArray
) -> None:
    for index in show_progress(range(len(frame_counts)), split_name, len(frame_counts)):
        indices = np.array([index])
        layers = extractor.read(indices, frame_counts[indices], 1, max(1, int(frame_counts[index])))
        cache.write(indices, frame_counts[indices], layers)


def _fill_cache_on_gpu(
    cache: SslFeatureCache,
    model: Upstream,
    split_name: str,
    split: DataSplit[Any],
    frame_counts: IntArray,
    device: torch.device,
) -> None:
    """Run `model` on every example of `split`, longest first."""
    lengths = split.dataset.lengths
    rank_batches = [
        RankBatch(np.sort(indices), len(indices), max(model.framing.reach, int(lengths[indices].max())))
        for indices in reversed(batch_by_length(lengths, GPU_BATCH_S * UPSTREAM_SAMPLE_RATE))
    ]
    split.move_transform(device)
    requests = ((split_name, rank_batch) for rank_batch in rank_batches)
    with closing(load_batches({split_name: split}, requests, device)) as loader:
        tracked_batches = show_progress(rank_batches, split_name, len(rank_batches), "batch")
        for rank_batch, collated in zip(tracked_batches, loader, strict=True):
            batch = split.transfer_batch(collated, device)
            assert isinstance(batch, SpeechBatch)
            layers = model(batch.audio, batch.lengths)
            cache.write(rank_batch.indices, frame_counts[rank_batch.indices], layers)
