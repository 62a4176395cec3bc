"""The size of inference batches in seconds of padded audio, and its reduction when memory runs out."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.search.cuda_graph import release_graph_recorders
from voxmake.models.nn.asr_model import AsrModel
from voxmake.utils.errors import UserError
from voxmake.utils.fast_gpu import uses_fast_paths

log = logging.getLogger(__name__)

DEFAULT_BATCH_S = {"cpu": 120.0, "cuda": 600.0}
# Beam search has small kernels, so a GPU gets one default batch for each DEFAULT_BATCH_GIB of its memory.
DEFAULT_BATCH_GIB = 20.0
MAX_BATCH_FACTOR = 4.0
# The decoder's cache grows with the beam, so beams wider than this get smaller batches.
REFERENCE_BEAM = 20
CTC_REFERENCE_BEAM = 64

Item = TypeVar("Item")
Result = TypeVar("Result")

_batch_limits_s: WeakKeyDictionary[AsrModel, float] = WeakKeyDictionary()


def get_batch_seconds(model: AsrModel, settings: DecodeSettings) -> float:
    """`settings.batch_s`, or a default that grows with the GPU's memory where `model` gains from that."""
    if settings.batch_s:
        return settings.batch_s
    device = model.device
    reference_beam = REFERENCE_BEAM if settings.search == "joint" else CTC_REFERENCE_BEAM
    batch_s = DEFAULT_BATCH_S[device.type] * min(1, reference_beam / settings.beam)
    # SSL and multitask encoders fill a GPU with the default batch, and take far more memory per second.
    has_large_encoder = model.settings.upstream or model.settings.multitask
    if not uses_fast_paths(device) or settings.search == "greedy" or has_large_encoder:
        return batch_s
    memory_gib = torch.cuda.get_device_properties(device).total_memory / 2**30
    return batch_s * min(max(1.0, memory_gib / DEFAULT_BATCH_GIB), MAX_BATCH_FACTOR)


def run_within_memory(
    model: AsrModel, run: Callable[[Sequence[Item]], Result], batch: Sequence[Item], item_s: float
) -> Iterator[Result]:
    """Yield `run(batch)`, or the results of its consecutive parts if the GPU's memory is too small.

    `item_s` is the padded duration of one item. A reduced limit holds for `model`'s later batches too.
    """
    while batch:
        part = batch[: max(1, int(min(len(batch), _batch_limits_s.get(model, math.inf) / item_s)))]
        try:
            results = [run(part)]
        except torch.OutOfMemoryError:
            results = []
        # The failed attempt's tensors are freed with its exception, and so only from here on.
        if results:
            batch = batch[len(part) :]
            yield results.pop()
        elif len(part) > 1:
            release_graph_recorders()
            _batch_limits_s[model] = limit_s = (len(part) + 1) // 2 * item_s
            log.warning("Out of GPU memory; reducing batch_s to %.0f.", limit_s)
        else:
            raise UserError(
                f"Out of GPU memory with a single input of {item_s:.0f} s. "
                "Use a smaller beam, half precision or the CPU."
            )
