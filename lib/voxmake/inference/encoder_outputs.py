"""Runs the encoder over recordings of any length and number, in bounded memory.

Transcription, alignment, tuning and the label check all go through `iter_encoder_outputs`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from voxmake.config.decoding import Precision
from voxmake.data.utterances import UtteranceSet, Waveform
from voxmake.inference.batch_size import run_within_memory
from voxmake.inference.chunking import Chunk, ChunkAudio, Chunker, InputRecording
from voxmake.inference.precision import autocast
from voxmake.inference.read_ahead import read_ahead
from voxmake.inference.search.transfer import HostCopy

Result = TypeVar("Result")


class EncodedBatch(NamedTuple):
    """On a GPU, the tensors may still be queued."""

    chunks: list[Chunk]
    encoded: Tensor  # (B, T, d_model)
    lengths: Tensor  # (B,)
    layer_paths: dict[int, HostCopy]  # by intermediate block: its best tokens (B, T), if requested
    waveforms: list[Waveform]

    def split_rows(self) -> list[Tensor]:
        """Each chunk's frames (T, d_model), without the batch's padding. It waits for the device."""
        return [frames[:length] for frames, length in zip(self.encoded, self.lengths.tolist(), strict=True)]


def iter_encoder_outputs(
    recordings: Iterable[InputRecording] | UtteranceSet,
    chunker: Chunker,
    process_batch: Callable[[EncodedBatch], Result],
    precision: Precision = "fp32",
    with_layer_paths: bool = False,
) -> Generator[tuple[list[Chunk], Result | None], None, None]:
    """Split `recordings` into chunks, encode them in batches, and process each batch.

    One group of chunks is in memory at a time. For a GPU, a thread reads the next group meanwhile, and
    nothing here waits for the device.

    Args:
        recordings: Read lazily, and once.
        chunker: Holds the model, and decides the chunks and their batches.
        process_batch: Runs in inference mode, outside autocast. If it or the encoder runs out of GPU
            memory, both are run again on parts of the batch, so it must have no side effect.
        precision: That of the encoder, for which the model must have been prepared.
        with_layer_paths: Whether to fill `EncodedBatch.layer_paths`.

    Yields:
        The chunks of one batch and the result of `process_batch`; or chunks that have no encoder frame,
        and None. Each chunk occurs once, but not in order: see `restore_chunk_order`.
    """
    model = chunker.model

    @torch.inference_mode()
    def run_batch(batch: Sequence[ChunkAudio]) -> tuple[list[Chunk], Result]:
        layer_paths: dict[int, HostCopy] = {}

        def record_layer_path(block: int, logits: Tensor) -> None:
            layer_paths[block] = HostCopy(logits.argmax(-1))

        # cuDNN rounds fp32 convolutions to TF32 by default, which makes tokens depend on the batch.
        with autocast(model.device, precision), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            encoded, lengths = chunker.encode(batch, record_layer_path if with_layer_paths else None)
        chunks, waveforms = [item.chunk for item in batch], [item.waveform for item in batch]
        return chunks, process_batch(EncodedBatch(chunks, encoded, lengths, layer_paths, waveforms))

    def run_batch_within_memory(batch: list[ChunkAudio]) -> Iterator[tuple[list[Chunk], Result]]:
        return run_within_memory(
            model, run_batch, batch, chunker.get_padded_length(batch) / model.sample_rate
        )

    with closing(read_ahead(chunker.iter_groups(recordings), model.device)) as groups:
        for group in groups:
            if group.skipped:
                yield group.skipped, None
            # Batches are removed from the group, so that their samples are freed before the next is read.
            while group.batches:
                yield from run_batch_within_memory(group.batches.popleft())


def iter_chunk_results(
    outputs: Iterable[tuple[list[Chunk], Sequence[Result] | None]],
) -> Iterator[tuple[Chunk, Result | None]]:
    """Flatten batches that have one result for each chunk. A chunk with no encoder frame gets None."""
    for chunks, results in outputs:
        if results is None:
            yield from ((chunk, None) for chunk in chunks)
        else:
            yield from zip(chunks, results, strict=True)


def restore_chunk_order(results: Iterable[tuple[Chunk, Result]]) -> Iterator[tuple[Chunk, Result]]:
    """Yield each chunk and its result as soon as all earlier chunks have been yielded."""
    buffered: dict[int, tuple[Chunk, Result]] = {}
    next_position = 0
    for chunk, result in results:
        buffered[chunk.position] = chunk, result
        while next_position in buffered:
            yield buffered.pop(next_position)
            next_position += 1


def group_by_recording(results: Iterable[tuple[Chunk, Result]]) -> Iterator[list[tuple[Chunk, Result]]]:
    """Yield each recording's chunks and results, in order, as soon as the recording is complete."""
    recording_results = []
    for chunk, result in restore_chunk_order(results):
        recording_results.append((chunk, result))
        if chunk.is_last:
            yield recording_results
            recording_results = []
