"""The training loop. It depends on a model, its batches and their costs, and not on audio or text."""

import logging
import math
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from itertools import islice, tee
from typing import NamedTuple

import torch
import torch.distributed as dist

from voxmake.config.training import TrainSettings
from voxmake.data.batch import Batch
from voxmake.data.dataset import Modality, TrainingData
from voxmake.data.loader import load_batches
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.kernels.selection import enable_triton_kernels
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.checkpointer import Checkpointer
from voxmake.training.collapse import (
    COLLAPSE_MESSAGE,
    RESTART_LR_FACTOR,
    describe_collapse,
    describe_unfinished_learning,
    has_collapsed,
    should_restart,
)
from voxmake.training.distributed import DistributedContext
from voxmake.training.metrics_logger import MetricsLogger
from voxmake.training.optimizer import compute_lr_factor
from voxmake.training.pacing import should_skip_step
from voxmake.training.profiling import create_step_profiler
from voxmake.training.sampler import DistributedBatchSampler, StepPlan
from voxmake.training.signals import StopCondition
from voxmake.training.state import EpochResult, TrainerState
from voxmake.training.step import PendingStep, StepResult, TrainStep
from voxmake.training.threaded_step import ThreadedTrainStep, prefers_threads
from voxmake.training.validation import Validator
from voxmake.utils.devices import supports_triton
from voxmake.utils.errors import UserError
from voxmake.utils.fast_gpu import uses_fast_paths

log = logging.getLogger(__name__)

MAX_NONFINITE_STEPS = 10  # consecutive ones
# Compiling takes a minute or two, which a GPU recovers over about this many units of `batch_s`.
MIN_UNITS_TO_COMPILE = 2_000_000


class _QueuedStep(NamedTuple):
    pending: PendingStep
    plan: StepPlan
    step: int
    learning_rate: float


class Trainer:
    """Trains `model` on `data`. Every rank runs the same loop over its part of each step.

    Args:
        model: on the device that trains it.
        data: a dataset, a sampler and a collate function for each split, as from `create_speech_data` or
            `create_text_data`.
        settings: `batch_s` and `pass_s` are in the unit of `data.modality`.
        checkpoints: the run's directory, from which training resumes.
        distributed: this process's rank, or None for a single process.
    """

    def __init__(
        self,
        model: TrainableModel,
        data: TrainingData,
        settings: TrainSettings,
        checkpoints: CheckpointManager,
        distributed: DistributedContext | None = None,
    ) -> None:
        self.model = model
        self.data = data
        self.settings = settings
        self.checkpoints = checkpoints
        self.distributed = distributed = distributed or DistributedContext()
        # A single process has no process group, and nothing to shard over.
        self.is_sharded = settings.shard and dist.is_initialized()
        self.train_step = _create_train_step(model, data.modality, settings, distributed, self.is_sharded)
        self.validator = Validator(self.train_step.loss_module, distributed)
        self.sampler = DistributedBatchSampler(data, settings, distributed, bool(self.train_step.batch_norms))
        self.state = TrainerState()
        self._initial_weights: dict[str, torch.Tensor] = {}
        if settings.max_restarts and not self.is_sharded:
            weights = model.get_checkpoint_state()
            self._initial_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        for split in data.splits.values():
            split.move_transform(model.device)
        self._checkpointer = Checkpointer(checkpoints, settings, distributed, self.is_sharded)
        self._metrics_logger: MetricsLogger | None = None
        self._queued_step: _QueuedStep | None = None
        self._last_save_time = self._last_clock_time = time.monotonic()

    def train(self, stop: StopCondition | None = None) -> TrainerState:
        """Start or resume the run, unless it is finished. On `stop`, save a checkpoint and return early."""
        with self.checkpoints.acquire_ownership() if self.distributed.is_main_process else nullcontext():
            if final_state := self._checkpointer.read_final_state():
                return final_state
            self._resume_and_prepare()
            stop = stop or StopCondition()
            # A scheduler's second signal must not interrupt the last save on any rank.
            with stop.catch_signals():
                if finish_reason := self._run_loop(stop):
                    if self.distributed.is_main_process:
                        self._log_finish(finish_reason)
                    self._checkpointer.finish_run(self.state)
                else:
                    self._save_checkpoint()
                    self._checkpointer.commit_checkpoint()
                    log.info("Stopped and saved after step %d.", self.state.step)
                # One rank's exit terminates the others, so none returns before rank 0 has written its files.
                self.distributed.barrier()
        return self.state

    def prepare(self) -> None:
        """Find the micro-batch size, enable the GPU's fast paths, and set up DDP or sharding."""
        device, split = self.model.device, self.data.train
        use_compile = supports_triton(device) and self._should_compile()
        if self.settings.compile and not use_compile:
            log.warning("train.compile has no effect here, as it needs a GPU on which Triton runs.")
        precision = self.train_step.loss_module.precision
        if precision and uses_fast_paths(device) and supports_triton(device):
            enable_triton_kernels(self.model, precision)
        if device.type == "cpu":
            # Its micro-batches are small, and a full one takes seconds. Only a long example can be too large.
            rank_batches = [self.sampler.get_longest_example()]
        else:
            rank_batches = self.sampler.get_worst_case_batches()
        batches = [split.transfer_batch(split.read_batch(rank_batch), device) for rank_batch in rank_batches]
        self.train_step.prepare(batches, use_compile)

    def iter_steps(self) -> Generator[tuple[StepPlan, list[Batch], float]]:
        """Yield each remaining plan, its batches on the device, and the seconds spent waiting for them.

        Prefetching continues across validation and epochs.
        """
        device, splits = self.model.device, self.data.splits
        plans, prefetch_plans = tee(self.sampler.iter_plans(self.state.model_copy(deep=True)))
        requests = ((plan.split, rank_batch) for plan in prefetch_plans for rank_batch in plan.rank_batches)
        with self._reserve_threads(), closing(load_batches(splits, requests, device)) as loader:
            for plan in plans:
                start_time = time.monotonic()
                batches = list(islice(loader, len(plan.rank_batches)))
                wait_s = time.monotonic() - start_time
                yield plan, [splits[plan.split].transfer_batch(batch, device) for batch in batches], wait_s

    def run_step(self, plan: StepPlan, batches: list[Batch]) -> None:
        """Queue one optimizer step on the device."""
        if not self.model.training:
            self.model.train()
        step = self.state.step + 1
        lr_factor = compute_lr_factor(
            self.settings.optimizer, step - self.state.start_step, plan.completed_fraction
        )
        lr_factor *= RESTART_LR_FACTOR ** len(self.state.restart_steps)
        pending = self.train_step.update(batches, plan.example_count, step, lr_factor)
        # The previous step's result is read only now, so that the device always has work queued.
        self._collect_step_result()
        self._queued_step = _QueuedStep(pending, plan, step, self.settings.optimizer.lr * lr_factor)
        self.state.advance_step()

    def _reserve_threads(self) -> AbstractContextManager[None]:
        step, split = self.train_step, self.data.train
        if not isinstance(step, ThreadedTrainStep):
            return nullcontext()
        batch = split.read_batch(self.sampler.get_longest_example())
        return step.reserve_threads(split.transfer_batch(batch, self.model.device))

    def _should_compile(self) -> bool:
        settings, data = self.settings, self.data
        if settings.compile is not None:
            return settings.compile
        dataset_units = data.train.dataset.lengths.sum() / data.modality.length_per_unit
        remaining_epochs = settings.epochs - len(self.state.epochs)
        remaining_units = settings.get_remaining_audio_s(dataset_units * remaining_epochs, self.state.step)
        return remaining_units / self.distributed.world_size >= MIN_UNITS_TO_COMPILE

    def _resume_and_prepare(self) -> None:
        path = self._checkpointer.find_latest_checkpoint()
        if path:
            self.state = self.checkpoints.read_state(path)
            log.info("Resuming after step %d.", self.state.step)
        # Shards exist only after `prepare`, while CUDA graphs need the optimizer's state before it.
        if self.is_sharded:
            self.prepare()
        if path:
            self.checkpoints.resume(path, self.model, self.train_step.optimizer)
        if not self.is_sharded:
            self.prepare()

    def _run_loop(self, stop: StopCondition) -> str | None:
        """Return the reason why training has finished, or None if `stop` interrupted it."""
        is_main_process = self.distributed.is_main_process
        with ExitStack() as stack:
            self._last_save_time = self._last_clock_time = time.monotonic()
            profiler, is_late = None, 0.0
            if self.settings.profile and is_main_process:
                profiler = stack.enter_context(
                    create_step_profiler(self.model.device, self.checkpoints.directory)
                )
            for plan, batches, wait_s in stack.enter_context(closing(self.iter_steps())):
                if is_main_process and not self._metrics_logger:
                    self._metrics_logger = MetricsLogger(
                        self.checkpoints, self.state, plan.completed_fraction, self.data.modality.unit_name
                    )
                    stack.callback(self._metrics_logger.close)
                if plan.split != "train":
                    self._validate_batches(batches)
                elif is_late:
                    self.state.advance_step(is_skipped=True)
                else:
                    self.run_step(plan, batches)
                    if profiler:
                        profiler.step()
                self._update_elapsed_time()
                is_late = should_skip_step(self.state, self.settings, plan.completed_fraction)
                since_save_s = time.monotonic() - self._last_save_time if is_main_process else 0.0
                should_stop, wait_s, since_save_s, is_writing, is_late = self.distributed.all_reduce_max(
                    [stop.should_stop(), wait_s, since_save_s, self._checkpointer.is_writing, is_late]
                )
                if self._metrics_logger:
                    self._metrics_logger.record_progress(plan.completed_fraction, wait_s)
                if plan.ends_epoch:
                    self._end_epoch()
                    if finish_reason := self.state.get_stop_reason(self.settings):
                        return finish_reason
                    if self._initial_weights and should_restart(
                        self.state, self.settings, plan.completed_fraction
                    ):
                        self._restart()
                    elif is_main_process and has_collapsed(self.state):
                        log.warning(describe_collapse(self.state, self.settings, self.model))
                if should_stop:
                    break
                if not is_writing:
                    self._checkpointer.commit_checkpoint()
                if since_save_s >= self.settings.save_every_s:
                    self._save_checkpoint()
            self._collect_step_result()
        return None

    def _log_finish(self, reason: str) -> None:
        if skipped_count := self.state.skipped_step_count:
            log.info(
                "Skipped %d of %d steps to keep to train.minutes, as the machine was slower than when timed.",
                skipped_count,
                self.state.step,
            )
        log.info("Training has finished: %s.", reason)
        if has_collapsed(self.state):
            log.warning(describe_collapse(self.state, self.settings, self.model))
        elif warning := describe_unfinished_learning(self.state, self.settings):
            log.warning(warning)

    def _collect_step_result(self) -> None:
        """Wait for the queued step, if there is one, and add its result to the state and the metrics."""
        queued, self._queued_step = self._queued_step, None
        if not queued:
            return
        state, plan, result = self.state, queued.plan, queued.pending.wait()
        if not result.is_finite:
            self._record_nonfinite_step(queued, result)
            return
        state.bad_steps = 0
        state.loss_sum += result.loss_sum
        state.utterances += plan.example_count
        if self._metrics_logger:
            self._metrics_logger.record_step(
                step=queued.step,
                epoch=len(state.epochs) + 1,
                learning_rate=queued.learning_rate,
                loss_sum=result.loss_sum,
                example_count=plan.example_count,
                unit_count=plan.total_length / self.data.modality.length_per_unit,
            )

    def _record_nonfinite_step(self, queued: _QueuedStep, result: StepResult) -> None:
        modality = self.data.modality
        self.state.bad_steps += 1
        if result.nonfinite_ids:
            ids = ", ".join(result.nonfinite_ids)
            log.warning("Step %d is skipped: the loss is not finite for %s.", queued.step, ids)
        elif math.isfinite(result.loss_sum):
            # With float16, dynamic loss scaling causes an occasional overflow by design.
            level = logging.DEBUG if self.train_step.optimizer.scaler.is_enabled() else logging.WARNING
            ids = ", ".join(queued.pending.ids)
            log.log(
                level, "Step %d is skipped: its gradient is not finite. Its batch had %s.", queued.step, ids
            )
        if self.state.bad_steps >= MAX_NONFINITE_STEPS:
            raise UserError(
                f"{MAX_NONFINITE_STEPS} consecutive steps had a loss or gradient that is not finite. "
                f"Check the {modality.example_name}s named in the log, "
                f"or lower {modality.settings_key}.optimizer.lr."
            )

    def _validate_batches(self, batches: list[Batch]) -> None:
        self._collect_step_result()
        if self.model.training:
            self.model.eval()
        # Compiling the blocks once more, for evaluation, would cost more than it saves.
        with torch.compiler.set_stance("force_eager"):
            for sums in self.train_step.map_micro_batches(self.validator.evaluate_batch, batches):
                self.validator.add_sums(sums)
        self.train_step.reshard()

    def _end_epoch(self) -> None:
        metrics, state = self.validator.compute_metrics(), self.state
        result = EpochResult(
            epoch=len(state.epochs) + 1,
            step=state.step,
            seconds=state.seconds,
            train_loss=state.loss_sum / state.utterances if state.utterances else math.nan,
            valid_loss=metrics.loss,
            valid_accuracy=metrics.accuracy,
            valid_ctc_error=metrics.ctc_error,
        )
        if not math.isfinite(metrics.loss):
            raise UserError(
                f"The validation loss of epoch {result.epoch} is not finite. "
                f"Lower {self.data.modality.settings_key}.optimizer.lr."
            )
        state.end_epoch(result)
        if self._metrics_logger:
            self._metrics_logger.record_epoch(result)
        self._checkpointer.update_best_epochs(self.model, state)

    def _restart(self) -> None:
        """Return to the initial weights, for the steps that remain."""
        log.warning(
            "%s Restarting after step %d, with a third of the learning rate.",
            COLLAPSE_MESSAGE,
            self.state.step,
        )
        self.model.load_checkpoint_state(self._initial_weights)
        self.train_step.optimizer.reset_state()
        self.state.restart_steps = [*self.state.restart_steps, self.state.step]

    def _save_checkpoint(self) -> None:
        self._collect_step_result()
        self._update_elapsed_time()
        self._checkpointer.save_checkpoint(self.model, self.train_step.optimizer, self.state)
        self._last_save_time = time.monotonic()

    def _update_elapsed_time(self) -> None:
        now = time.monotonic()
        self.state.seconds += now - self._last_clock_time
        self._last_clock_time = now


def _create_train_step(
    model: TrainableModel,
    modality: Modality,
    settings: TrainSettings,
    distributed: DistributedContext,
    is_sharded: bool,
) -> TrainStep:
    if not is_sharded:
        is_threaded = distributed.world_size == 1 and prefers_threads(model)
        return (ThreadedTrainStep if is_threaded else TrainStep)(model, modality, settings, distributed)
    from voxmake.training.sharded_step import ShardedTrainStep  # FSDP is slow to import.

    return ShardedTrainStep(model, modality, settings, distributed)
