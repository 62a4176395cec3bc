"""Resolves a recipe's `train.minutes` once for all the runs that differ only in their seed."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from voxmake.config.bundle import RESOLVED_CONFIG_FILE
from voxmake.config.resolved import ResolvedConfig, read_resolved_config
from voxmake.data.arrow_dataset import read_examples
from voxmake.data.labels import count_min_ctc_frames
from voxmake.data.utterances import UtteranceSet
from voxmake.pipeline.stages._run_identity import RunIdentity
from voxmake.text.tokenizer import Tokenizer
from voxmake.training.auto_config import adapt_config, limit_steps_to_budget
from voxmake.training.auto_model import CorpusProfile
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.job import SPLITS, SpeechTask
from voxmake.training.run_files import RUN_LOCK_FILE
from voxmake.training.speech_data import create_speech_data
from voxmake.training.state import TrainerState
from voxmake.training.throughput import Throughput, measure_throughput
from voxmake.training.trainer import Trainer
from voxmake.utils.devices import select_device
from voxmake.utils.locks import get_lock_path, hold_lock

log = logging.getLogger(__name__)


def resolve_config(
    task: SpeechTask,
    requested: ResolvedConfig,
    identity: RunIdentity,
    tokenizer: Tokenizer,
    run_directory: Path,
) -> ResolvedConfig:
    """Return the run's stored configuration. If it has none, store a replicate's, or else choose one."""
    with hold_lock(run_directory / RUN_LOCK_FILE, f"training {run_directory}"):
        resolved = read_resolved_config(run_directory)
        if not resolved:
            # Of the replicates that start together, only the first measures the machine.
            lock_path = get_lock_path(
                run_directory.with_name(f"replicates-{identity.compute_replicate_hash()}")
            )
            with hold_lock(lock_path, "choosing the settings for this recipe's seeds"):
                resolved = next(identity.iter_replicate_configs(run_directory.parent), None)
                if resolved:
                    log.info("Taking the steps and settings of the run with seed %d.", resolved.train.seed)
                    resolved = resolved.with_overrides({"train": {"seed": requested.train.seed}}, ())
                else:
                    resolved = _choose_config(task, requested, identity.explicit_keys, tokenizer)
                resolved.write(run_directory)
    # The settings outside the hash may change between a run's jobs, so they come from the recipe.
    unhashed = {name: getattr(requested.train, name) for name in requested.train.HASH_EXCLUDED}
    return resolved.model_copy(update={"train": resolved.train.model_copy(update=unhashed)})


def inherit_config(bundle_directory: Path, run_directory: Path, speeds: tuple[float, ...]) -> None:
    """Give a new run the configuration that the bundle was trained with, for `resolve_config` to find.

    It takes the recipe's own `speeds`, as any that were chosen suit only the bundle's smaller corpus.
    """
    inherited = read_resolved_config(bundle_directory)
    assert inherited
    if not (run_directory / RESOLVED_CONFIG_FILE).exists():
        config = inherited.with_overrides({"train": {"augment": {"speeds": speeds}}}, ())
        config.write(run_directory)


def store_step_count(run_directory: Path, state: TrainerState) -> None:
    """Subtract a finished run's skipped steps from its configuration, which later replicates take."""
    resolved = read_resolved_config(run_directory)
    if resolved and state.skipped_step_count:
        config = resolved.with_overrides({"train": {"max_steps": state.step - state.skipped_step_count}}, ())
        config.write(run_directory)


def _choose_config(
    task: SpeechTask, requested: ResolvedConfig, explicit_keys: list[str] | None, tokenizer: Tokenizer
) -> ResolvedConfig:
    utterances = task.load_utterances("train", tokenizer, requested.train)
    measure = partial(_measure_candidate, task, utterances, tokenizer)
    if explicit_keys is None:
        return limit_steps_to_budget(requested, measure)
    examples = pa.concat_tables(
        read_examples(task.labels / split).select(["samples", "labels"]) for split in SPLITS
    )
    corpus = CorpusProfile(
        utterances.sample_counts.sum() / requested.model.frontend.sample_rate,
        examples["samples"].to_numpy(),
        np.concatenate([count_min_ctc_frames(chunk) for chunk in examples["labels"].chunks]),
    )
    thread_count = torch.get_num_threads() if select_device().type == "cpu" else 1
    return adapt_config(requested, explicit_keys, corpus, bool(task.pretrained), measure, thread_count)


def _measure_candidate(
    task: SpeechTask,
    utterances: UtteranceSet,
    tokenizer: Tokenizer,
    candidate: ResolvedConfig,
    duration_s: float,
) -> Throughput:
    torch.manual_seed(0)
    model = task.model_copy(update={"model": candidate.model}).create_model(tokenizer, candidate.train)
    # The step limit must not end the measurement early.
    settings = candidate.train.model_copy(update={"epoch_steps": 1000, "max_steps": None, "compile": False})
    data = create_speech_data(model.to(select_device()), utterances, utterances, settings)
    with tempfile.TemporaryDirectory() as temp_directory:
        trainer = Trainer(model, data, settings, CheckpointManager(Path(temp_directory)))
        return measure_throughput(trainer, duration_s)
