"""Checks that sources are reachable, and that the disk has space for the outputs still to be built."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import requests

from voxmake.cli.doctor import Finding
from voxmake.pipeline.planning.experiment import Experiment
from voxmake.pipeline.planning.names import STORE
from voxmake.pipeline.planning.resource_estimates import FLAC_BYTES_PER_SAMPLE, estimate_parameter_count
from voxmake.pipeline.planning.stage import Stage
from voxmake.utils.download import TIMEOUT_S

WAV_BYTES_PER_SAMPLE = 2
BYTES_PER_PARAMETER = 4
# FLAC takes up to this many times the bytes of the most compressed source format.
MAX_FLAC_TO_SOURCE_RATIO = 5
SYNTHETIC_UTTERANCE_S = 4
# Copies of the weights: three checkpoints (one is being written) with Adam's two moments, and two bundles.
CHECKPOINT_AND_BUNDLE_COPIES = 3 * 3 + 2


def check_downloads(stages: Sequence[Stage], download_sizes: dict[str, int]) -> Iterator[Finding]:
    """Request each archive that is not yet downloaded, and store its size in `download_sizes`, by path."""
    for stage in stages:
        url = stage.settings.get("url")
        if not url or Path(stage.path).exists():
            continue
        try:
            # Only the headers are read. Some servers reject HEAD.
            with requests.get(
                url, headers={"Accept-Encoding": "identity"}, stream=True, timeout=TIMEOUT_S
            ) as response:
                response.raise_for_status()
        except requests.RequestException as error:
            cause = error.response.status_code if error.response is not None else type(error).__name__
            hint = "Check the network, or set the corpus's entry under `sources` to a local copy."
            yield Finding("FAULT", "source", f"{url} cannot be fetched ({cause}). {hint}")
            continue
        size_bytes = int(response.headers.get("Content-Length", 0))
        download_sizes[stage.path] = size_bytes
        size_suffix = f", {size_bytes / 1e9:.1f} GB to download" if size_bytes else ""
        yield Finding("ok", "source", f"{url} is reachable{size_suffix}")


def check_disk(experiments: Sequence[Experiment], download_sizes: dict[str, int]) -> Finding:
    """Compare the store's free space with an estimate of what the experiments will write."""
    sample_counts = {
        experiment.name: _estimate_samples_to_convert(experiment, download_sizes)
        for experiment in experiments
    }
    bytes_by_purpose = {
        "downloads": sum(download_sizes.values()),
        "shards": FLAC_BYTES_PER_SAMPLE * sum(sample_counts.values()),
        "temporary WAV": WAV_BYTES_PER_SAMPLE * max(sample_counts.values(), default=0),
        "checkpoints": sum(map(_estimate_checkpoint_bytes, experiments)),
    }
    required_bytes = sum(bytes_by_purpose.values())
    store = Path(STORE).absolute()
    free_bytes = shutil.disk_usage(next(path for path in (store, *store.parents) if path.exists())).free
    details = ", ".join(f"{size / 1e9:.1f} for {purpose}" for purpose, size in bytes_by_purpose.items())
    message = f"{free_bytes / 1e9:.1f} GB free, and about {required_bytes / 1e9:.1f} GB needed: {details}."
    if free_bytes < required_bytes:
        return Finding("FAULT", "disk", f"{message} Free some space, or use another disk with --directory.")
    return Finding("ok", "disk", f"{message} A quota may allow less.")


def _estimate_samples_to_convert(experiment: Experiment, download_sizes: dict[str, int]) -> float:
    data = experiment.data
    shards = data.plan_split("train" if experiment.recipe.train else data.test_sets[0]).shards
    pending_fraction = sum(not Path(shard.path).exists() for shard in shards) / len(shards)
    if synthesis := experiment.recipe.corpus.synthesis:
        return pending_fraction * synthesis.train * SYNTHETIC_UTTERANCE_S * data.sample_rate
    source = shards[0].source
    published_hours = data.source.get_published_hours(experiment.language)
    if published_hours is None:
        return pending_fraction * (source.get_size_bytes() if source else 0) / FLAC_BYTES_PER_SAMPLE
    sample_count = published_hours * 3600 * data.sample_rate
    # The source may be only a subset of the corpus.
    source_bytes = (download_sizes.get(source.location) or source.get_size_bytes()) if source else 0
    if source_bytes:
        sample_count = min(sample_count, MAX_FLAC_TO_SOURCE_RATIO * source_bytes / FLAC_BYTES_PER_SAMPLE)
    return pending_fraction * sample_count


def _estimate_checkpoint_bytes(experiment: Experiment) -> float:
    if Path(experiment.model.acoustic_model.path).exists():
        return 0
    recipe = experiment.recipe
    copy_count = 2 * recipe.train.keep_best + CHECKPOINT_AND_BUNDLE_COPIES if recipe.train else 2
    pretrained_paths = [stage.path for stage in experiment.model.pretrained]
    return BYTES_PER_PARAMETER * estimate_parameter_count(recipe.model, pretrained_paths) * copy_count
