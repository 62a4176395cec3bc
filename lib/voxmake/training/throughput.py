"""Measures the speed of training on this machine."""

import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

from voxmake.training.trainer import Trainer
from voxmake.utils.fast_gpu import uses_fast_paths

MIN_TIMED_STEPS = 3


class Throughput(NamedTuple):
    step_s: float  # the duration of a mean step
    units_per_step: float  # its data without padding, in the unit of `batch_s`


def measure_throughput(trainer: Trainer, duration_s: float) -> Throughput:
    """Time training steps for about `duration_s`. They change the weights of the trainer's model."""
    dataset, length_per_unit = trainer.data.train.dataset, trainer.data.modality.length_per_unit
    if uses_fast_paths(trainer.model.device):
        trainer.prepare()  # The timed steps must use the CUDA graphs that the training will.
    with closing(trainer.iter_steps()) as steps:
        timestamps, unit_counts, excluded_s = [time.monotonic()], [], 0.0
        for plan, batches, wait_s in steps:
            if plan.split != "train":
                continue
            trainer.run_step(plan, batches)
            if dataset.caches_examples:
                excluded_s += wait_s
            timestamps.append(time.monotonic() - excluded_s)
            unit_counts.append(plan.total_length / length_per_unit)
            if len(unit_counts) >= MIN_TIMED_STEPS and timestamps[-1] - timestamps[0] >= duration_s:
                break
    # The first steps also prepare kernels and allocate memory.
    warmup_count = len(unit_counts) // 3
    units_per_s = sum(unit_counts[warmup_count:]) / (timestamps[-1] - timestamps[warmup_count])
    # A few steps may miss the long examples, so their speed is applied to the mean step of a whole iteration.
    planned_steps = trainer.sampler.plan_iteration(np.random.default_rng(0))
    total_length = sum(dataset.lengths[batch].sum() for batches in planned_steps for batch in batches)
    units_per_step = total_length / len(planned_steps) / length_per_unit
    return Throughput(units_per_step / units_per_s, units_per_step)
