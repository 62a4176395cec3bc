"""Gives both sides the same training task, and times an epoch of voxmake's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Timing
from voxmake.cli.benchmark.hardware import time_call
from voxmake.cli.benchmark.training import TrainingSession
from voxmake.config.training import TrainSettings
from voxmake.data.batching import RankBatch
from voxmake.data.speech_dataset import create_waveform_split
from voxmake.data.utterances import UtteranceSet
from voxmake.models.nn.asr_model import AsrModel
from voxmake.training.loss import AsrLoss


def time_epoch(session: TrainingSession) -> Timing:
    """The time for as much audio as the training set holds, without validation or checkpoints."""
    trainer = session.trainer
    epoch_audio_s = trainer.data.train.dataset.lengths.sum() / trainer.data.modality.length_per_unit

    def run_epoch() -> float:
        audio_s = 0.0
        while audio_s < epoch_audio_s - 1e-3:
            audio_s += session.run_steps(1)
        return audio_s

    audio_s, seconds = time_call(run_epoch, trainer.model.device)
    return Timing(seconds * epoch_audio_s / audio_s)


@torch.no_grad()
def compute_first_loss(model: AsrModel, utterances: UtteranceSet, settings: TrainSettings) -> float:
    """Of the first utterance in fp32, with no dropout or augmentation."""
    rank_batch = RankBatch(np.arange(1), 1, int(utterances.sample_counts[0]))
    batch = create_waveform_split(utterances).read_batch(rank_batch).to(model.device)
    loss_module = AsrLoss(model.eval(), settings.model_copy(update={"mixed_precision": False}))
    return loss_module(batch).losses.item()


def compare_losses(voxmake_loss: float, espnet_loss: float) -> str:
    return f"First loss {voxmake_loss:.2f} and {espnet_loss:.2f}"


def build_espnet_rows(
    utterances: UtteranceSet, files: Sequence[Path], text: Callable[[list[int]], str]
) -> list[tuple[Any, ...]]:
    return [
        (
            str(file),
            int(utterances.sample_counts[index]),
            text(utterances.labels[index]),
            int(utterances.label_counts[index]),
        )
        for index, file in enumerate(files)
    ]


def build_espnet_options(settings: TrainSettings) -> dict[str, Any]:
    augment, optimizer = settings.augment, settings.optimizer
    return {
        "optim": "adam",
        "optim_conf": {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay},
        "scheduler": "warmuplr",
        "scheduler_conf": {"warmup_steps": optimizer.warmup_steps},
        "model_conf": {
            "ctc_weight": settings.ctc_weight,
            "lsm_weight": settings.label_smoothing,
            "report_cer": False,
            "report_wer": False,
        },
        "specaug": "specaug",
        "specaug_conf": {
            "time_warp_window": augment.time_warp,
            "freq_mask_width_range": [0, augment.frequency_mask_bins],
            "num_freq_mask": augment.frequency_masks,
            "time_mask_width_ratio_range": [0.0, augment.time_mask_share],
            "num_time_mask": augment.time_masks,
        },
    }
