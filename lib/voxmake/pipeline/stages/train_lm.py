from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from voxmake.config.base import compute_hash
from voxmake.config.bundle import LM_FILE, TOKENIZER_FILE
from voxmake.config.lm import LmTrainSettings, TransformerLmSettings
from voxmake.config.training import TrainSettings
from voxmake.data.batching import RankBatch, batch_by_length
from voxmake.data.lm_dataset import TextDataset, create_text_split
from voxmake.data.lm_text import read_sentences
from voxmake.models.ngram.perplexity import write_perplexity
from voxmake.models.nn.lm import LanguageModel
from voxmake.pipeline.planning.stage_specs import STAGE_SPECS
from voxmake.pipeline.stages._deleted_runs import copy_averaged_output, list_run_outputs
from voxmake.pipeline.stages._training import train_until_finished
from voxmake.text.tokenizer import UNKNOWN_ID, Tokenizer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.job import TextTask, TrainingJob
from voxmake.training.loss import LanguageModelLoss
from voxmake.utils.devices import select_device
from voxmake.utils.files import create_symlink
from voxmake.utils.fingerprint import compute_file_digest


def run(
    experiment_name: str,
    lm: TransformerLmSettings,
    lm_train: LmTrainSettings,
    lm_text: Path,
    tokenizer: Path,
    runs_directory: Path,
    threads: int,
    output_directory: Path,
    is_submitted: bool = False,
    run_link: Path | None = None,
) -> None:
    """Train the Transformer LM, average its best epochs, and measure its validation perplexity."""
    train_sentences, valid_sentences = (read_sentences(lm_text, split) for split in ("train", "valid"))
    settings = lm_train.to_train_settings()
    run_hash = compute_hash(
        STAGE_SPECS["train_lm"].version,
        lm,
        settings,
        [train_sentences, valid_sentences],
        compute_file_digest(tokenizer / TOKENIZER_FILE),
    )
    run_directory = runs_directory / f"{experiment_name}-lm-{run_hash}"
    if run_link:
        create_symlink(run_link, run_directory)
    run_outputs = [] if run_directory.exists() else list_run_outputs("train_lm", run_directory.name)
    if copy_averaged_output("train_lm", run_outputs, locals(), output_directory):
        return
    task = TextTask(lm=lm, text=lm_text)
    job = TrainingJob(task=task, train=settings, tokenizer=tokenizer, run_directory=run_directory)
    state = train_until_finished(job, threads, output_directory, is_submitted)

    loaded_tokenizer = Tokenizer.load(tokenizer)
    model = LanguageModel(lm, len(loaded_tokenizer)).eval()
    best_epochs = [result.epoch for result in state.get_best_epochs("loss", lm_train.average)]
    model.load_checkpoint_state(CheckpointManager(run_directory).average_weights(best_epochs))
    (output_directory / LM_FILE).write_bytes(save(model.state_dict()))

    dataset = TextDataset.from_sentences(valid_sentences, loaded_tokenizer)
    log_probability, unknown_count = _score_dataset(model.to(select_device()), dataset, settings)
    token_count = int(dataset.label_counts.sum())
    write_perplexity(
        "Transformer", log_probability, valid_sentences, token_count, unknown_count, output_directory
    )


@torch.inference_mode()
def _score_dataset(model: LanguageModel, dataset: TextDataset, settings: TrainSettings) -> tuple[float, int]:
    """Return the total log probability of `dataset`, and its number of unknown tokens."""
    split, loss_module = create_text_split(dataset), LanguageModelLoss(model, settings)
    loss_sum, unknown_count = 0.0, 0
    for indices in batch_by_length(dataset.lengths, settings.batch_s):
        batch = split.read_batch(
            RankBatch(np.sort(indices), len(indices), int(dataset.lengths[indices].max()))
        )
        loss_sum += loss_module(split.transfer_batch(batch, model.device)).losses.sum().item()
        unknown_count += int((batch.labels == UNKNOWN_ID).sum())
    return -loss_sum, unknown_count
