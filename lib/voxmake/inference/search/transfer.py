"""Copies between the host and a GPU that do not wait for the GPU's queued work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from voxmake.data.utterances import Waveform


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def stage_waveforms(waveforms: Sequence[Waveform], padded_length: int, device: torch.device) -> Tensor:
    """Pad with zeros to (B, `padded_length`) on `device`, by way of one pinned buffer for a GPU."""
    buffer = torch.empty(len(waveforms), padded_length, pin_memory=device.type == "cuda")
    for row, waveform in zip(buffer.numpy(), waveforms, strict=True):
        row[: len(waveform)] = waveform
        row[len(waveform) :] = 0.0
    return buffer.to(device, non_blocking=True)


class HostCopy:
    """An asynchronous copy of a tensor to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        """Block until this copy is complete, whatever has been queued after it."""
        if self._event:
            self._event.synchronize()
        return self._tensor
