"""Searches a multitask model's consecutive windows from pause to pause, so that no word is split."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from voxmake.config.decoding import DecodeSettings
from voxmake.inference.batch_size import run_within_memory
from voxmake.inference.chunking import Chunk
from voxmake.inference.decode import DecodeOptions, DecodeResult, decode_best_paths, run_search
from voxmake.inference.encoder_outputs import EncodedBatch
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.search.beam_search import EncoderOutput
from voxmake.inference.search.hypothesis import TokenSpan
from voxmake.inference.window_output import FrameSequence, PendingBatch
from voxmake.models.nn.asr_model import BLANK
from voxmake.utils.fast_gpu import uses_fast_paths


class WindowResult(NamedTuple):
    # For the frames from the previous window's pause to this one's, if any.
    # Its spans count frames from the start of the recording.
    decoded: DecodeResult | None
    layer_paths: dict[int, list[int]]
    language_vote: Tensor | None


class WindowDecoder:
    """Decodes one stream of windows, which must arrive in order."""

    def __init__(self, loaded: LoadedModel, settings: DecodeSettings, options: DecodeOptions) -> None:
        self.loaded, self.settings, self.options = loaded, settings, options
        self._remainder: FrameSequence | None = None  # the frames after the previous window's pause

    def launch_batch(self, batch: EncodedBatch) -> PendingBatch:
        """The `process_batch` of `iter_encoder_outputs`. It does not wait for the device."""
        return PendingBatch(self.loaded, batch, keeps_log_probs=self.settings.search != "greedy")

    def iter_results(
        self, outputs: Iterable[tuple[list[Chunk], PendingBatch | None]]
    ) -> Iterator[tuple[Chunk, WindowResult | None]]:
        """Decode the batches that `launch_batch` queued. An unreadable recording's chunk gets None."""
        # In greedy search, the host decodes one batch while a GPU runs the next.
        max_pending = int(uses_fast_paths(self.loaded.model.device) and self.settings.search == "greedy")
        pending: deque[PendingBatch] = deque()
        for chunks, batch in outputs:
            if batch is None:
                yield from ((chunk, None) for chunk in chunks)
                continue
            pending.append(batch)
            del batch  # so that its log-probabilities are freed before the next batch runs
            while len(pending) > max_pending:
                yield from self._decode_batch(pending.popleft())
        while pending:
            yield from self._decode_batch(pending.popleft())

    @torch.inference_mode()
    def _decode_batch(self, batch: PendingBatch) -> list[tuple[Chunk, WindowResult]]:
        outputs = batch.collect_outputs()
        segments = [
            self._take_until_pause(chunk, output.frames)
            for chunk, output in zip(batch.chunks, outputs, strict=True)
        ]
        search_results = iter(self._search_segments([frames for _, frames in segments if frames]))
        results = []
        for chunk, output, (first_frame, frames) in zip(batch.chunks, outputs, segments, strict=True):
            decoded = _shift_spans(next(search_results), first_frame) if frames else None
            results.append((chunk, WindowResult(decoded, output.layer_paths, output.language_vote)))
        return results

    def _take_until_pause(self, chunk: Chunk, frames: FrameSequence) -> tuple[int, FrameSequence]:
        """The index of the first undecoded frame, and the frames from there to a pause in this window."""
        first_frame = chunk.first_frame
        if self._remainder is not None:
            first_frame -= len(self._remainder)
            frames = self._remainder.concatenate(frames)
        if chunk.is_last:
            self._remainder = None
            return first_frame, frames
        boundary = _find_pause(frames.best_path.tokens.tolist())
        self._remainder = frames[boundary:].copy()
        return first_frame, frames[:boundary]

    def _search_segments(self, segments: list[FrameSequence]) -> list[DecodeResult]:
        model, fusion, precision = self.loaded.model, self.loaded.fusion, self.loaded.precision
        if self.settings.search == "greedy":
            return decode_best_paths([frames.best_path for frames in segments], self.options, precision)

        def search_batch(log_probs: Sequence[Tensor]) -> list[DecodeResult]:
            encoder_output = EncoderOutput.from_log_probs(log_probs)
            return run_search(model, encoder_output, self.settings, self.options, fusion, precision)

        log_probs = [frames.log_probs for frames in segments if frames.log_probs is not None]
        window_s = model.settings.window_samples / model.sample_rate
        return list(
            itertools.chain.from_iterable(run_within_memory(model, search_batch, log_probs, window_s))
        )


def _shift_spans(result: DecodeResult, frame_offset: int) -> DecodeResult:
    spans = [
        TokenSpan(first_frame + frame_offset, last_frame + frame_offset, confidence)
        for first_frame, last_frame, confidence in result.spans
    ]
    return result._replace(spans=spans)


def _find_pause(path: list[int]) -> int:
    """The end of the longest run of blanks in the second half, or else the start of the last token."""
    candidates, start = [], 0
    for token, run in itertools.groupby(path):
        end = start + len(list(run))
        if end > len(path) // 2:
            candidates.append((end - start, end) if token == BLANK else (0, start))
        start = end
    _, boundary = max(candidates)
    return boundary
