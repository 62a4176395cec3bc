"""ESPnet's OWSM-CTC inference. It runs in a directory that holds a config."""

from types import SimpleNamespace
from typing import Any

import torch
from espnet2.bin.s2t_inference import Speech2Text
from random_weights import draw_weight

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

loaded = SimpleNamespace()


@torch.no_grad()
def load(config: str, device: str, waveforms: list[Any], recording: Any) -> dict[str, tuple[int, ...]]:
    """Build the model with random weights. Returns their shapes by name."""
    with torch.device(device):
        loaded.model = Speech2Text(config, device=device)
    loaded.device, loaded.waveforms, loaded.recording = device, waveforms, recording
    shapes = {}
    for name, parameter in loaded.model.s2t_model.named_parameters():
        shapes[name] = tuple(parameter.shape)
        parameter.copy_(draw_weight(name, shapes[name], device))
    return shapes


def autocast(precision: str) -> torch.autocast:
    return torch.autocast(loaded.device, HALF_DTYPES.get(precision), enabled=precision in HALF_DTYPES)


def short(size: int, precision: str) -> list[list[str]]:
    """Its batch_decode would run a beam search, so this calls the parts of its best_path on a batch."""
    model, waveforms, hypotheses = loaded.model, loaded.waveforms, []
    with torch.no_grad(), autocast(precision):
        for first in range(0, len(waveforms), size):
            padded = torch.cat(
                [model._pad_or_trim(torch.tensor(row)[None]) for row in waveforms[first:][:size]]
            )
            encoded, _ = model._encode(padded, [model.s2t_model.na], "<eng>", "<asr>")
            hypotheses += [model._collapse_ctc_path(row)[0][3].split() for row in encoded]
    return hypotheses


def long(size: int, precision: str) -> list[list[str]]:
    with autocast(precision):
        return [loaded.model.decode_long(loaded.recording, size)[0][2].split()]
