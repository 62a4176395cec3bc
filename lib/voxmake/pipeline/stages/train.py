import logging
import shutil
from pathlib import Path

import pandas as pd

from voxmake.config.bundle import WEIGHTS_FILE, BundleSettings
from voxmake.config.model import ModelSettings, PretrainedSettings
from voxmake.config.resolved import ResolvedConfig
from voxmake.config.training import COMPOSITES_UNSUPPORTED_MESSAGE, LOG_MELS_REQUIRED_MESSAGE, TrainSettings
from voxmake.config.unused import find_unused_keys, flatten_settings, reject_unused_keys
from voxmake.data.arrow_dataset import content_digest
from voxmake.pipeline.stages._budget import inherit_config, resolve_config, store_step_count
from voxmake.pipeline.stages._deleted_runs import list_run_outputs
from voxmake.pipeline.stages._model import resolve_model_settings
from voxmake.pipeline.stages._run_identity import RunIdentity
from voxmake.pipeline.stages._training import train_until_finished
from voxmake.text.whisper_tokenizer import load_tokenizer
from voxmake.training.job import SpeechTask, TrainingJob
from voxmake.training.run_files import EPOCHS_FILE, RUN_NAME_FILE
from voxmake.utils.errors import UserError
from voxmake.utils.files import create_symlink
from voxmake.utils.fingerprint import compute_file_digest
from voxmake.utils.tsv import write_tsv

log = logging.getLogger(__name__)


def run(
    experiment_name: str,
    model: ModelSettings | PretrainedSettings,
    train: TrainSettings,
    tokenizer: Path,
    labels: Path,
    statistics: list[Path],
    pretrained: list[Path],
    upstream: list[Path],
    features: list[Path],
    initial_model: list[Path],
    train_shards: list[Path],
    valid_shards: list[Path],
    runs_directory: Path,
    threads: int,
    output_directory: Path,
    is_submitted: bool = False,
    run_link: Path | None = None,
    explicit_keys: list[str] | None = None,
    unchecked_keys: tuple[str, ...] = (),
) -> None:
    """Train a model in a directory under `runs_directory`, and write its name to `output_directory`.

    Snakemake deletes a job's outputs before a rerun and after a failure, so the checkpoints are not among
    them. The run's name hashes the content of the utterances, so the same corpus from another mirror, or
    unpacked, finds its finished run. `unchecked_keys` are the user's settings that may have no effect on the
    model that `model.from` or `adapt` gives.

    `initial_model` has the bundle of an earlier training with the same settings, or is empty. This run starts
    from its weights, and repeats its resolved schedule.
    """
    vocab_size = len(load_tokenizer(tokenizer))
    hashed_inputs = [content_digest(labels / split) for split in ("train", "valid")]
    hashed_inputs += [
        compute_file_digest(directory / name)
        for directory in pretrained
        for name in (WEIGHTS_FILE, BundleSettings.read(directory).tokenizer_file)
    ]
    hashed_inputs += [compute_file_digest(directory / WEIGHTS_FILE) for directory in upstream + initial_model]
    model = resolve_model_settings(model, pretrained, upstream)
    if "accuracy" in train.criteria and not (model.decoder or model.whisper):
        raise UserError("The criterion accuracy needs a model with a decoder. Set train.criterion to loss.")
    if model.upstream and train.augment.needs_log_mels:
        raise UserError(LOG_MELS_REQUIRED_MESSAGE)
    if train.augment.adds_composites and not model.accepts_composites:
        raise UserError(COMPOSITES_UNSUPPORTED_MESSAGE)
    identity = RunIdentity(model, train, (vocab_size, *hashed_inputs), explicit_keys)
    run_directory = runs_directory / f"{experiment_name}-{identity.compute_hash()}"
    if run_link:
        create_symlink(run_link, run_directory)
    if not run_directory.exists() and (earlier_outputs := list_run_outputs("train", run_directory.name)):
        log.info("The same settings and data were already trained for %s.", earlier_outputs[0])
        for name in (EPOCHS_FILE, RUN_NAME_FILE):
            shutil.copy(earlier_outputs[0] / name, output_directory)
        return
    task = SpeechTask(
        model=model,
        pretrained=initial_model or pretrained,
        upstream=upstream,
        labels=labels,
        statistics=statistics,
        features=features,
        shards={"train": train_shards, "valid": valid_shards},
    )
    if train.minutes:
        for directory in initial_model:
            inherit_config(directory, run_directory, train.augment.speeds)
        resolved = resolve_config(
            task,
            ResolvedConfig(model=model, train=train),
            identity,
            load_tokenizer(tokenizer),
            run_directory,
        )
        task, train = task.model_copy(update={"model": resolved.model}), resolved.train
        if identity.has_replicates(runs_directory):  # They must take equal steps, and so may skip none.
            train = train.model_copy(update={"minutes": None})
    values = flatten_settings({"model": task.model.model_dump(), "train": train.model_dump()})
    reject_unused_keys(find_unused_keys(unchecked_keys, values), "The recipe")
    job = TrainingJob(task=task, train=train, tokenizer=tokenizer, run_directory=run_directory)
    state = train_until_finished(job, threads, output_directory, is_submitted)
    store_step_count(run_directory, state)
    write_tsv(
        pd.DataFrame([epoch.model_dump() for epoch in state.epochs]),
        output_directory / EPOCHS_FILE,
        decimals=3,
    )
    (output_directory / RUN_NAME_FILE).write_text(run_directory.name)
