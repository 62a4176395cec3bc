"""The real training loop, loader included, driven step by step without validation or checkpoints."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

from voxmake.cli.benchmark.hardware import synchronize_device
from voxmake.config.training import TrainSettings
from voxmake.data.batch import Batch
from voxmake.data.utterances import UtteranceSet
from voxmake.models.nn.asr_model import AsrModel
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.sampler import StepPlan
from voxmake.training.speech_data import create_speech_data
from voxmake.training.trainer import Trainer

# Exceeds any benchmark's step count, so that its one epoch iterates over the utterances repeatedly.
STEP_LIMIT = 20_000


class TrainingSession:
    def __init__(self, trainer: Trainer, steps: Iterator[tuple[StepPlan, list[Batch], float]]) -> None:
        self.trainer = trainer
        self.step_count = 0
        self._steps = steps

    def run_steps(self, count: int) -> float:
        """Run `count` steps. Returns their seconds of audio, without padding."""
        audio_s = 0.0
        for plan, batches, _ in islice(self._steps, count):
            self.trainer.run_step(plan, batches)
            self.step_count += 1
            audio_s += plan.total_length / self.trainer.data.modality.length_per_unit
        return audio_s

    def run_for(self, seconds: float) -> float:
        """Take at least one step. Returns the seconds of audio."""
        deadline, audio_s = time.perf_counter() + seconds, self.run_steps(1)
        while time.perf_counter() < deadline:
            audio_s += self.run_steps(1)
        synchronize_device(self.trainer.model.device)
        return audio_s


@contextmanager
def open_training_session(
    model: AsrModel, utterances: UtteranceSet, settings: TrainSettings, temp_directory: Path
) -> Iterator[TrainingSession]:
    endless = settings.model_copy(update={"epochs": 1, "epoch_steps": STEP_LIMIT, "max_steps": None})
    data = create_speech_data(model, utterances, utterances, endless)
    trainer = Trainer(model, data, endless, CheckpointManager(temp_directory))
    trainer.prepare()
    with closing(trainer.iter_steps()) as steps:
        yield TrainingSession(trainer, steps)
