"""Splits recordings into chunks that the encoder can take, and batches them: by pause, or by window."""

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from voxmake.audio.recordings import Audio, AudioError
from voxmake.config.decoding import DecodeSettings
from voxmake.config.model import PREFIX_FRAMES
from voxmake.data.batching import batch_by_length
from voxmake.data.utterances import UtteranceSet, Waveform
from voxmake.inference.batch_size import get_batch_seconds
from voxmake.inference.normalization import estimate_priors, stack_priors
from voxmake.inference.search.transfer import copy_to_device, stage_waveforms
from voxmake.inference.segmentation import MAX_SEGMENT_S, Segment, merge_segments, segment_recording
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.models.nn.asr_model import AsrModel, IntermediateHook
from voxmake.models.nn.frontend import NormalizationPrior
from voxmake.models.nn.prompt_encoder import TaskPromptBatch
from voxmake.utils.errors import UserError

# Chunks are sorted by length within a group of this many batches, which reduces padding.
BATCHES_PER_GROUP = 4
# The limit of a group, unless one batch is longer. At 16 kHz it takes 300 MB, and twice that with read-ahead.
MAX_GROUP_S = 4800.0
# The default context at each end of a window, as a fraction of the window: 4 s of 30.
CONTEXT_FRACTION = 2 / 15
ALL_FRAMES = slice(None)


class InputRecording(NamedTuple):
    id: str
    audio: Audio | AudioError
    prompt: TaskPrompt | None = None  # overrides a `WindowChunker`'s prompt
    is_utterance: bool = False  # known to be one, and so decoded whole unless it is too long


class RecordingInfo(NamedTuple):
    id: str
    duration: float = 0.0
    error: str | None = None  # why the audio could not be read
    is_utterance: bool = False  # as in `InputRecording`


class Chunk(NamedTuple):
    """One input of the encoder. It holds no samples, so a consumer can keep it at no cost.

    Every recording has at least one chunk. That of an unreadable or silent recording is empty.
    """

    position: int  # among the chunks of all recordings; for an `UtteranceSet`, the row
    recording: RecordingInfo
    sample_count: int = 0
    start_s: float = 0.0  # of `kept_frames` in the recording
    is_last: bool = True  # in its recording
    has_speech: bool = True  # False if voice activity detection found none
    # For a window:
    prompt: TaskPrompt | None = None
    kept_frames: slice = ALL_FRAMES  # the encoder frames that are not context
    first_frame: int = 0  # the index of the first of `kept_frames` in the recording


class ChunkAudio(NamedTuple):
    chunk: Chunk
    waveform: Waveform
    normalization_prior: NormalizationPrior | None = None  # without the batch and time dimensions


class ChunkGroup(NamedTuple):
    """The chunks that are read together, and so the unit of read-ahead and the bound on host memory."""

    batches: deque[list[ChunkAudio]]
    skipped: list[Chunk]  # those with no encoder frame


@dataclass(frozen=True)
class Chunker(ABC):
    """Turns recordings into batches of at most `batch_s` seconds of padded audio for `model`."""

    model: AsrModel
    batch_s: float

    def iter_groups(
        self, recordings: Iterable[InputRecording] | UtteranceSet
    ) -> Generator[ChunkGroup, None, None]:
        """Read the audio lazily. An `UtteranceSet` gives exactly one chunk for each utterance."""
        if isinstance(recordings, UtteranceSet):
            return self._group_utterances(recordings)
        return self._group_chunks(self._iter_chunks(recordings))

    @abstractmethod
    def get_padded_length(self, batch: Sequence[ChunkAudio]) -> int:
        """The number of samples in each row of the encoder's input."""

    @abstractmethod
    def encode(self, batch: Sequence[ChunkAudio], hook: IntermediateHook | None) -> tuple[Tensor, Tensor]:
        """Queue the encoder on the model's device. Returns frames (B, T, d_model) and their lengths (B,)."""

    @abstractmethod
    def _split_recording(
        self, recording: InputRecording, audio: Audio, info: RecordingInfo, positions: Iterator[int]
    ) -> Iterator[ChunkAudio]:
        """Yield at least one chunk, each with the next of `positions`."""

    @abstractmethod
    def _group_chunks(self, items: Iterable[ChunkAudio]) -> Generator[ChunkGroup, None, None]:
        """Yield each group as soon as it is full, before more of `items` are read."""

    @abstractmethod
    def _group_utterances(self, utterances: UtteranceSet) -> Generator[ChunkGroup, None, None]:
        """Yield groups of at most one batch."""

    def _iter_chunks(self, recordings: Iterable[InputRecording]) -> Iterator[ChunkAudio]:
        positions = itertools.count()
        for recording in recordings:
            recording_id, audio = recording.id, recording.audio
            if isinstance(audio, AudioError):
                info = RecordingInfo(recording_id, error=f"{recording_id}: {audio.message}.")
                yield ChunkAudio(Chunk(next(positions), info), np.zeros(0, np.float32))
            else:
                duration_s = len(audio) / self.model.sample_rate
                info = RecordingInfo(recording_id, duration_s, is_utterance=recording.is_utterance)
                yield from self._split_recording(recording, audio, info, positions)

    def _make_utterance_chunk(self, utterances: UtteranceSet, row: int) -> Chunk:
        sample_count = int(utterances.sample_counts[row])
        info = RecordingInfo(utterances.ids[row], sample_count / self.model.sample_rate)
        return Chunk(row, info, sample_count)

    def _stage_waveforms(self, batch: Sequence[ChunkAudio]) -> Tensor:
        waveforms = [item.waveform for item in batch]
        return stage_waveforms(waveforms, self.get_padded_length(batch), self.model.device)


@dataclass(frozen=True)
class PauseChunker(Chunker):
    """Cuts recordings at their pauses, with no overlap, and batches by length.

    Attributes:
        whole_s: The duration up to which a known utterance is one chunk. No chunk is longer.
        uses_vad: If False, every recording counts as a known utterance, and every chunk as speech.
        merges_segments: Whether a chunk may hold several segments of speech and the pauses between them.
    """

    whole_s: float = math.inf
    uses_vad: bool = True
    batches_per_group: int = BATCHES_PER_GROUP
    merges_segments: bool = False

    def get_padded_length(self, batch: Sequence[ChunkAudio]) -> int:
        return max(len(item.waveform) for item in batch)

    def encode(self, batch: Sequence[ChunkAudio], hook: IntermediateHook | None) -> tuple[Tensor, Tensor]:
        waveforms = self._stage_waveforms(batch)
        lengths = copy_to_device(torch.tensor([len(item.waveform) for item in batch]), self.model.device)
        prior = stack_priors([item.normalization_prior for item in batch], self.model.device)
        return self.model.encode(waveforms, lengths, intermediate_hook=hook, normalization_prior=prior)

    def _split_recording(
        self, recording: InputRecording, audio: Audio, info: RecordingInfo, positions: Iterator[int]
    ) -> Iterator[ChunkAudio]:
        sample_rate, segments = self.model.sample_rate, self._find_segments(recording, audio)
        priors = estimate_priors(self.model, audio, segments)
        for number, segment in enumerate(segments, start=1):
            start, end, has_speech = segment
            chunk = Chunk(
                next(positions),
                info,
                end - start,
                start / sample_rate,
                is_last=number == len(segments),
                has_speech=has_speech or not self.uses_vad,
            )
            yield ChunkAudio(chunk, audio[start:end], priors.get(segment))

    def _find_segments(self, recording: InputRecording, audio: Audio) -> list[Segment]:
        """Return the segment of each chunk. There is at least one."""
        sample_rate = self.model.sample_rate
        if self._is_decoded_whole(recording, audio):
            return [Segment(0, len(audio))]
        segments = segment_recording(audio, sample_rate, self.whole_s) or [Segment(0, 0)]
        if self.merges_segments:
            return merge_segments(segments, sample_rate, min(self.whole_s, MAX_SEGMENT_S))
        return segments

    def _is_decoded_whole(self, recording: InputRecording, audio: Audio) -> bool:
        duration_s = len(audio) / self.model.sample_rate
        return (recording.is_utterance or not self.uses_vad) and duration_s <= self.whole_s

    def _group_chunks(self, items: Iterable[ChunkAudio]) -> Generator[ChunkGroup, None, None]:
        group_s = max(self.batch_s, min(self.batches_per_group * self.batch_s, MAX_GROUP_S))
        buffered: list[ChunkAudio] = []
        sample_count = 0
        for item in items:
            buffered.append(item)
            sample_count += len(item.waveform)
            if sample_count >= group_s * self.model.sample_rate:
                yield self._make_group(buffered)
                buffered, sample_count = [], 0
        if buffered:
            yield self._make_group(buffered)

    def _make_group(self, items: list[ChunkAudio]) -> ChunkGroup:
        batches, skipped = self._plan_batches(np.array([len(item.waveform) for item in items], np.int64))
        return ChunkGroup(
            deque([items[index] for index in indices] for indices in batches),
            [items[index].chunk for index in skipped],
        )

    def _group_utterances(self, utterances: UtteranceSet) -> Generator[ChunkGroup, None, None]:
        # The lengths are known without reading the audio, so the whole set is sorted at once.
        batches, skipped = self._plan_batches(utterances.sample_counts)
        for rows in batches:
            chunks = [self._make_utterance_chunk(utterances, row) for row in rows]
            yield ChunkGroup(deque([list(map(ChunkAudio, chunks, utterances.read_waveforms(rows)))]), [])
        yield ChunkGroup(deque(), [self._make_utterance_chunk(utterances, row) for row in skipped])

    def _plan_batches(self, sample_counts: NDArray[np.int64]) -> tuple[list[list[int]], list[int]]:
        """The indices in each batch, and the indices of the chunks that have no encoder frame.

        The longest chunks come first, so that a lack of memory shows at once.
        """
        has_frames = (sample_counts > 0) & (
            self.model.settings.framing.count_encoder_frames(sample_counts) > 0
        )
        indices = np.flatnonzero(has_frames)
        batches = batch_by_length(sample_counts[indices], self.batch_s * self.model.sample_rate)
        return [indices[batch].tolist() for batch in reversed(batches)], np.flatnonzero(~has_frames).tolist()


@dataclass(frozen=True)
class WindowChunker(Chunker):
    """For a multitask model, whose input has a fixed length. Batches are in the order of the recordings.

    A short recording is padded to one window, and all of its frames are kept, since a translation can
    continue into the padding. A longer one is covered by overlapping windows, whose kept frames are
    consecutive. An `UtteranceSet`'s utterances are truncated to one window.

    Attributes:
        prompt: For the recordings that have none.
        context_s: The audio at each end of an overlapping window whose frames are dropped.
        always_overlaps: Treat short recordings as long ones, so that every kept frame has a time.
        drops_prefix: Drop the leading frames of a padded window, which emit the language and the task.
        uses_vad: Mark the windows that hold no speech, unless their recording is a known utterance.
    """

    prompt: TaskPrompt
    context_s: float | None = None
    always_overlaps: bool = False
    drops_prefix: bool = False
    uses_vad: bool = False

    @property
    def window_samples(self) -> int:
        return self.model.settings.window_samples

    @property
    def batch_size(self) -> int:
        return max(1, int(self.batch_s * self.model.sample_rate / self.window_samples))

    def get_padded_length(self, batch: Sequence[ChunkAudio]) -> int:
        return self.window_samples

    def encode(self, batch: Sequence[ChunkAudio], hook: IntermediateHook | None) -> tuple[Tensor, Tensor]:
        device = self.model.device
        prompts = [item.chunk.prompt or self.prompt for item in batch]
        prompt_tensors = (
            torch.tensor([(prompt.language, prompt.task) for prompt in prompts]),
            pad_sequence([torch.tensor(prompt.text_tokens) for prompt in prompts], batch_first=True),
            torch.tensor([len(prompt.text_tokens) for prompt in prompts]),
        )
        return self.model.encode(
            self._stage_waveforms(batch),
            torch.full((len(batch),), self.window_samples, device=device),
            task_prompts=TaskPromptBatch(*(copy_to_device(tensor, device) for tensor in prompt_tensors)),
            intermediate_hook=hook,
        )

    def _split_recording(
        self, recording: InputRecording, audio: Audio, info: RecordingInfo, positions: Iterator[int]
    ) -> Iterator[ChunkAudio]:
        prompt = recording.prompt or self.prompt
        speech = [Segment(0, len(audio))]
        if self.uses_vad and not recording.is_utterance:
            speech = [
                segment for segment in segment_recording(audio, self.model.sample_rate) if segment.has_speech
            ]
        if len(audio) <= self.window_samples and not self.always_overlaps:
            chunk = Chunk(next(positions), info, has_speech=bool(speech), prompt=prompt)
            yield self._make_padded_window(chunk, audio[:])
            return
        samples_per_frame = self.model.settings.framing.samples_per_frame
        context_frames = count_context_frames(self.model, self.context_s)
        stride_frames = self.window_samples // samples_per_frame - 2 * context_frames
        total_frames = max(1, round(len(audio) / samples_per_frame))
        for first_frame in range(0, total_frames, stride_frames):
            start = (first_frame - context_frames) * samples_per_frame
            waveform = audio[max(0, start) : start + self.window_samples]
            if start < 0:
                waveform = np.pad(waveform, (-start, 0))
            first_kept = PREFIX_FRAMES + context_frames
            chunk = Chunk(
                next(positions),
                info,
                len(waveform),
                start_s=first_frame * (samples_per_frame / self.model.sample_rate),
                is_last=first_frame + stride_frames >= total_frames,
                has_speech=_overlaps_any(speech, start, start + self.window_samples),
                prompt=prompt,
                kept_frames=slice(first_kept, first_kept + min(stride_frames, total_frames - first_frame)),
                first_frame=first_frame,
            )
            yield ChunkAudio(chunk, waveform)

    def _make_padded_window(self, chunk: Chunk, waveform: Waveform) -> ChunkAudio:
        dropped_frames = PREFIX_FRAMES if self.drops_prefix else 0
        chunk = chunk._replace(
            sample_count=len(waveform),
            kept_frames=slice(dropped_frames, None),
            first_frame=dropped_frames - PREFIX_FRAMES,
        )
        return ChunkAudio(chunk, waveform)

    def _group_chunks(self, items: Iterable[ChunkAudio]) -> Generator[ChunkGroup, None, None]:
        batch: list[ChunkAudio] = []
        skipped: list[Chunk] = []
        for item in items:
            if item.chunk.recording.error:
                skipped.append(item.chunk)
                continue
            batch.append(item)
            if len(batch) == self.batch_size:
                yield ChunkGroup(deque([batch]), skipped)
                batch, skipped = [], []
        yield ChunkGroup(deque([batch] if batch else []), skipped)

    def _group_utterances(self, utterances: UtteranceSet) -> Generator[ChunkGroup, None, None]:
        for first_row in range(0, len(utterances), self.batch_size):
            rows = range(first_row, min(first_row + self.batch_size, len(utterances)))
            batch = [
                self._make_padded_window(
                    self._make_utterance_chunk(utterances, row)._replace(prompt=self.prompt),
                    waveform[: self.window_samples],
                )
                for row, waveform in zip(rows, utterances.read_waveforms(rows), strict=True)
            ]
            yield ChunkGroup(deque([batch]), [])


def _overlaps_any(segments: Sequence[Segment], start: int, end: int) -> bool:
    """`segments` must be disjoint and in order."""
    index = bisect.bisect_right(segments, start, key=lambda segment: segment.end)
    return index < len(segments) and segments[index].start < end


def create_chunker(model: AsrModel, settings: DecodeSettings, prompt: TaskPrompt | None) -> Chunker:
    """By window for a multitask model, which is the kind that has a `prompt`, and otherwise by pause."""
    batch_s = get_batch_seconds(model, settings)
    if prompt:
        return WindowChunker(model, batch_s, prompt, settings.context_s)
    # A pretrained encoder gains from context, but a small model loses words in joined utterances.
    return PauseChunker(
        model, batch_s, settings.whole_s, settings.vad, merges_segments=model.encoder.is_pretrained
    )


def count_context_frames(model: AsrModel, context_s: float | None) -> int:
    """The frames dropped at each end of an overlapping window. Raises UserError if none would be kept."""
    framing, window_samples = model.settings.framing, model.settings.window_samples
    window_frames = window_samples // framing.samples_per_frame
    if context_s is None:
        requested_frames = CONTEXT_FRACTION * window_frames
    else:
        requested_frames = context_s * model.sample_rate / framing.samples_per_frame
    # Subsampling loses a window's last frames, which must lie in the context.
    lost_frames = window_frames - framing.count_encoder_frames(window_samples)
    context_frames = max(lost_frames, round(requested_frames))
    if 2 * context_frames >= window_frames:
        raise UserError(
            f"context_s={context_s} at each end leaves nothing of the model's "
            f"{window_samples / model.sample_rate:g} s window. Lower context_s."
        )
    return context_frames
