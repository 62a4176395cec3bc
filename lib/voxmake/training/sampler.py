"""Plans a run's steps from any point to its end. They depend only on the settings and the seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from voxmake.config.training import TrainSettings
from voxmake.data.batching import IntArray, RankBatch, StepBatches, batch_by_length, get_rank_batches
from voxmake.data.dataset import TrainingData
from voxmake.training.distributed import DistributedContext
from voxmake.training.state import TrainerState


class StepPlan(NamedTuple):
    """The examples of a training step or a validation step."""

    split: str
    rank_batches: list[RankBatch]  # this rank's
    example_count: int  # over all ranks
    total_length: int  # over all ranks, without padding
    completed_fraction: float  # of the run, before this step
    ends_epoch: bool = False


@dataclass(frozen=True)
class DistributedBatchSampler:
    """Every rank plans the whole run with the training split's sampler, and takes its part of each step.

    A step then has the same examples for any number of ranks. Validation is in order of length.
    """

    data: TrainingData
    settings: TrainSettings
    distributed: DistributedContext
    sync_batch_norm: bool  # whether all ranks must work on each training batch at the same time

    @property
    def max_step_cost(self) -> float:
        return self.settings.batch_s * self.data.modality.length_per_unit

    @property
    def max_batch_cost(self) -> float:
        return self.max_step_cost / self.settings.buckets

    def iter_plans(self, start: TrainerState) -> Iterator[StepPlan]:
        """Yield the training steps after `start`, with the validation steps at the end of each epoch."""
        settings = self.settings
        step, step_in_epoch, last_step = start.step, start.steps_taken, settings.last_step
        valid_steps, first_epoch = self._plan_validation(), len(start.epochs)
        epochs = zip(range(first_epoch, settings.epochs), self._iter_epochs(first_epoch), strict=False)
        for epoch, steps in epochs:
            while True:
                fraction = max(
                    (epoch + step_in_epoch / len(steps)) / settings.epochs, step / max(1, last_step)
                )
                if step_in_epoch == len(steps) or step == last_step:
                    break
                yield self._create_plan("train", steps[step_in_epoch], fraction, step)
                step, step_in_epoch = step + 1, step_in_epoch + 1
            for index, batches in enumerate(valid_steps, 1):
                plan = self._create_plan("valid", batches, fraction)
                yield plan._replace(ends_epoch=index == len(valid_steps))
            if step == last_step:
                return
            step_in_epoch = 0

    def plan_iteration(self, rng: np.random.Generator) -> list[StepBatches]:
        """Return the steps of one iteration over the training set, for all ranks."""
        sampler, settings = self.data.train.sampler, self.settings
        return sampler.plan_steps(self.max_step_cost, settings.buckets, rng, settings.batch_multiple)

    def get_longest_example(self) -> RankBatch:
        lengths = self.data.train.dataset.lengths
        return RankBatch(lengths.argmax(0, keepdims=True), 1, int(lengths.max()))

    def get_worst_case_batches(self) -> list[RankBatch]:
        """Return a full batch of copies of each example that the dataset names as a worst case."""
        dataset, rank_batches = self.data.train.dataset, []
        for index in dict.fromkeys(dataset.get_worst_case_indices()):
            length = int(dataset.lengths[index])
            row_count = min(
                len(dataset.lengths), max(self.settings.batch_multiple, int(self.max_batch_cost // length))
            )
            rank_batches.append(RankBatch(np.full(row_count, index), row_count, length))
        return rank_batches

    def _iter_epochs(self, first_epoch: int) -> Iterator[list[StepBatches]]:
        """An epoch is one iteration over the dataset, or `epoch_steps` steps of consecutive iterations."""
        epoch_steps = self.settings.epoch_steps
        iterations = (
            self.plan_iteration(np.random.default_rng([self.settings.seed, iteration]))
            for iteration in count(0 if epoch_steps else first_epoch)
        )
        if not epoch_steps:
            return iterations
        steps = islice(chain.from_iterable(iterations), first_epoch * epoch_steps, None)
        return (list(islice(steps, epoch_steps)) for _ in count())

    def _plan_validation(self) -> list[StepBatches]:
        """Return steps of one batch for each rank."""
        batches = batch_by_length(self.data.valid.dataset.lengths, self.max_batch_cost)
        world_size = self.distributed.world_size
        return [batches[start : start + world_size] for start in range(0, len(batches), world_size)]

    def _create_plan(
        self, split: str, batches: Sequence[IntArray], completed_fraction: float, step: int | None = None
    ) -> StepPlan:
        lengths, distributed = self.data.splits[split].dataset.lengths, self.distributed
        sync_batch_norm = self.sync_batch_norm and split == "train"
        rank_batches = get_rank_batches(
            batches, lengths, distributed.rank, distributed.world_size, sync_batch_norm
        )
        indices = np.concatenate(batches)
        return StepPlan(
            split,
            [rank_batch._replace(step=step) for rank_batch in rank_batches],
            len(indices),
            int(lengths[indices].sum()),
            completed_fraction,
        )
