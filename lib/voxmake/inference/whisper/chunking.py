"""Cuts recordings at their pauses into chunks that fill Whisper's window, and leaves out the non-speech."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from voxmake.audio.recordings import Audio
from voxmake.config.decoding import DecodeSettings
from voxmake.config.whisper import WHISPER_WINDOW_S
from voxmake.inference.batch_size import DEFAULT_BATCH_S
from voxmake.inference.chunking import ChunkAudio, InputRecording, PauseChunker
from voxmake.inference.segmentation import MAX_SEGMENT_S, Segment, merge_segments, segment_recording
from voxmake.models.nn.asr_model import AsrModel, IntermediateHook

# On a CPU, the rows of a batch share the reading of the decoder's weights. By default there are as many as
# keep the keys and values of cross-attention within this size, up to MAX_CPU_BATCH_SIZE.
CPU_CACHE_BYTES = 2**30
MAX_CPU_BATCH_SIZE = 16


@dataclass(frozen=True)
class WhisperChunker(PauseChunker):
    """Every chunk is padded to the window, so batches have a fixed size, and keep the order of the chunks.

    Attributes:
        max_chunk_s: The duration up to which segments of speech are joined.
    """

    max_chunk_s: float = WHISPER_WINDOW_S

    def get_padded_length(self, batch: Sequence[ChunkAudio]) -> int:
        return self.model.settings.window_samples

    def encode(self, batch: Sequence[ChunkAudio], hook: IntermediateHook | None) -> tuple[Tensor, Tensor]:
        if self.model.device.type != "cpu":
            return super().encode(batch, hook)
        # One window already saturates a CPU, and more would leave its caches.
        encoded, lengths = zip(*(PauseChunker.encode(self, [item], hook) for item in batch), strict=True)
        return torch.cat(encoded), torch.cat(lengths)

    def _find_segments(self, recording: InputRecording, audio: Audio) -> list[Segment]:
        """Whisper invents fluent text for non-speech, so its confidence cannot overrule the detector."""
        sample_rate = self.model.sample_rate
        whole = [Segment(0, len(audio))]
        if self._is_decoded_whole(recording, audio):
            return whole if audio[:].any() else [Segment(0, 0)]
        segments = segment_recording(audio, sample_rate, self.max_chunk_s)
        speech = [
            Segment(start, end) for start, end, has_speech in segments if has_speech or not self.uses_vad
        ]
        if not speech:
            return [Segment(0, 0, has_speech=not segments)]
        if len(audio) <= self.max_chunk_s * sample_rate:
            return whole
        return merge_segments(speech, sample_rate, self.max_chunk_s)

    def _plan_batches(self, sample_counts: NDArray[np.int64]) -> tuple[list[list[int]], list[int]]:
        indices, batch_size = (
            np.flatnonzero(sample_counts).tolist(),
            max(1, int(self.batch_s / WHISPER_WINDOW_S)),
        )
        batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
        return batches, np.flatnonzero(sample_counts == 0).tolist()


def create_whisper_chunker(model: AsrModel, settings: DecodeSettings) -> WhisperChunker:
    assert model.whisper
    whole_s = min(settings.whole_s, WHISPER_WINDOW_S)
    # Fine-tuning on single utterances teaches the decoder to end after one.
    max_chunk_s = min(whole_s, MAX_SEGMENT_S) if model.whisper.settings.is_finetuned else whole_s
    batch_s = settings.batch_s or _get_default_batch_seconds(model)
    return WhisperChunker(model, batch_s, whole_s, settings.vad, batches_per_group=1, max_chunk_s=max_chunk_s)


def _get_default_batch_seconds(model: AsrModel) -> float:
    assert model.whisper
    batch_s = DEFAULT_BATCH_S[model.device.type]
    if model.device.type != "cpu":
        return batch_s
    frame_count = model.settings.framing.count_encoder_frames(model.settings.window_samples)
    value_count = 2 * model.whisper.settings.layer_count * frame_count * model.encoder.output_size
    batch_size = min(MAX_CPU_BATCH_SIZE, CPU_CACHE_BYTES // (torch.float32.itemsize * value_count))
    return max(batch_s, batch_size * WHISPER_WINDOW_S)
