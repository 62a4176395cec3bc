"""Groups examples into batches, and divides batches among ranks.

The cost of a batch is its row count times its longest length, in the unit of the lengths.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
# The example indices of each batch in one optimizer step.
StepBatches = list[IntArray]

# Lengths are scaled by up to this fraction before sorting, so that batches differ between epochs.
LENGTH_JITTER = 0.05
# In a larger set, consecutive examples share one jitter factor. They are adjacent in the shards, so a
# batch then takes a few long reads, which suits a network file system.
MAX_JITTER_FACTORS = 3000


class RankBatch(NamedTuple):
    """One rank's part of a batch. All parts have one shape, so ranks run equally many micro-batches."""

    indices: IntArray  # Empty rows pad these examples to `row_count`.
    row_count: int
    padded_length: int
    step: int | None = None  # seeds the dataset's augmentation; None disables it


class BatchSampler(Protocol):
    def plan_steps(
        self, max_cost: float, bucket_count: int, rng: np.random.Generator, row_multiple: int = 1
    ) -> list[StepBatches]:
        """Return the steps of one iteration over the dataset. Each costs at most `max_cost`."""


@dataclass(frozen=True)
class BucketingSampler:
    """Batches examples of similar length, to minimise padding."""

    lengths: IntArray
    weights: NDArray[np.float32] | None = None  # the expected number of draws of each example

    def plan_steps(
        self, max_cost: float, bucket_count: int, rng: np.random.Generator, row_multiple: int = 1
    ) -> list[StepBatches]:
        """Return steps in random order. Each has `bucket_count` batches, which share `max_cost` equally."""
        indices = None if self.weights is None else sample_by_weight(self.weights, rng)
        lengths = self.lengths if indices is None else self.lengths[indices]
        batches = batch_by_length(lengths, max_cost / bucket_count, rng, row_multiple)
        batches = [batches[index] for index in rng.permutation(len(batches))]
        if indices is not None:
            batches = [indices[batch] for batch in batches]
        return [batches[start : start + bucket_count] for start in range(0, len(batches), bucket_count)]


@dataclass(frozen=True)
class FixedLengthSampler:
    """Batches examples at random. They all have one length, so they need no sorting and no buckets."""

    example_count: int
    length: int
    weights: NDArray[np.float32] | None = None  # the expected number of draws of each example

    def plan_steps(
        self, max_cost: float, bucket_count: int, rng: np.random.Generator, row_multiple: int = 1
    ) -> list[StepBatches]:
        indices = (
            np.arange(self.example_count) if self.weights is None else sample_by_weight(self.weights, rng)
        )
        rng.shuffle(indices)
        batch_size = max(1, int(max_cost // self.length))
        return [[indices[start : start + batch_size]] for start in range(0, len(indices), batch_size)]


def batch_by_length(
    lengths: NDArray[Any], max_cost: float, rng: np.random.Generator | None = None, row_multiple: int = 1
) -> list[IntArray]:
    """Group indices by length, shortest first. An example longer than `max_cost` gets a batch of its own.

    With `rng`, the lengths are jittered before sorting. Every batch but the last has a multiple of
    `row_multiple` examples, even if that exceeds `max_cost`.
    """
    sort_keys = lengths if rng is None else lengths * _sample_jitter(len(lengths), rng)
    order = np.argsort(sort_keys, kind="stable")
    # Examples join a batch in groups of `row_multiple`.
    group_lengths = np.maximum.reduceat(lengths[order], np.arange(0, len(order), row_multiple))
    boundaries, start, max_length = [], 0, 0
    for position, length in enumerate(group_lengths.data):
        max_length = max(max_length, length)
        if position > start and max_length * (position - start + 1) * row_multiple > max_cost:
            boundaries.append(position * row_multiple)
            start, max_length = position, length
    return np.split(order, boundaries) if len(order) else []


def sample_by_weight(weights: NDArray[np.float32], rng: np.random.Generator) -> IntArray:
    """Return indices with repeats: a weight of 2.3 gives two copies, and a third with probability 0.3.

    The copies of an index are far apart, and the result is never empty.
    """
    counts = (weights + rng.random(len(weights), np.float32)).astype(np.int16)
    counts[weights.argmax()] = max(1, counts[weights.argmax()])
    return np.concatenate([np.flatnonzero(counts > copy_index) for copy_index in range(counts.max())])


def get_rank_batches(
    batches: Sequence[IntArray], lengths: IntArray, rank: int, world_size: int, sync_batch_norm: bool
) -> list[RankBatch]:
    """Return `rank`'s part of one step's `batches`.

    Large micro-batches are faster, so a batch is split only as far as it takes to give all ranks equally
    many parts. With `sync_batch_norm`, every batch is split over all ranks.
    """
    part_count = world_size if sync_batch_norm else world_size // math.gcd(world_size, len(batches))
    rank_group, part_index = divmod(rank, part_count)
    rank_batches = []
    for batch in batches[rank_group :: world_size // part_count]:
        row_count = math.ceil(len(batch) / part_count)
        indices = np.sort(batch)[part_index * row_count : (part_index + 1) * row_count]
        rank_batches.append(RankBatch(indices, row_count, int(lengths[batch].max())))
    return rank_batches


def _sample_jitter(count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    run_length = math.ceil(count / MAX_JITTER_FACTORS)
    factors = rng.uniform(1 - LENGTH_JITTER, 1 + LENGTH_JITTER, count // run_length + 2)
    offset = rng.integers(run_length)
    return factors.repeat(run_length)[offset : offset + count]
