"""Computes the CTC posteriors of one recording of any length."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
from tqdm import tqdm

from voxmake.audio.recordings import Audio
from voxmake.inference.alignment.posteriors import ChunkLogProbs, Posteriors
from voxmake.inference.alignment.targets import IntArray
from voxmake.inference.batch_size import DEFAULT_BATCH_S
from voxmake.inference.chunking import Chunker, InputRecording, PauseChunker, WindowChunker
from voxmake.inference.encoder_outputs import (
    EncodedBatch,
    iter_chunk_results,
    iter_encoder_outputs,
    restore_chunk_order,
)
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.non_speech import attenuate_invented_tokens
from voxmake.inference.task_prompt import TaskPrompt
from voxmake.utils.errors import UserError

# On a CPU, a larger batch takes more memory and no less time.
BATCH_S = {"cpu": 20.0, "cuda": 600.0}
# Small batches need a larger group to hold chunks of similar length.
BATCHES_PER_GROUP = 16


@torch.inference_mode()
def compute_posteriors(
    loaded: LoadedModel,
    audio: Audio,
    label_by_token: IntArray,
    prompt: TaskPrompt | None,
    context_s: float | None,
) -> Posteriors:
    """`prompt` and `context_s` are for a multitask model. Raises UserError if the output is NaN."""
    chunks = iter_log_probs(loaded, audio, prompt, context_s)
    posteriors = Posteriors.from_chunks(chunks, label_by_token, loaded.frame_s)
    if np.isnan(posteriors.log_probs[:, 0]).any():
        raise UserError("The model's output is not a number. Use --precision fp32, or check its weights.")
    return posteriors


def iter_log_probs(
    loaded: LoadedModel, audio: Audio, prompt: TaskPrompt | None, context_s: float | None
) -> Iterator[ChunkLogProbs]:
    """Yield the chunks of `audio` in order, with a progress bar."""
    chunker = _create_chunker(loaded, prompt, context_s)
    outputs = iter_encoder_outputs(
        [InputRecording("", audio)], chunker, EncodedBatch.split_rows, loaded.precision
    )
    duration_s = len(audio) // loaded.model.sample_rate
    with (
        closing(outputs),
        tqdm(total=duration_s, unit="s", disable=None, leave=False, delay=2) as progress_bar,
    ):
        for chunk, encoded in restore_chunk_order(iter_chunk_results(outputs)):
            if encoded is not None:
                # One chunk at a time, since the vocabulary can be far larger than the encoder's dimension.
                log_probs = loaded.compute_log_probs(encoded)[chunk.kept_frames]
                end_s = chunk.start_s + chunk.sample_count / loaded.model.sample_rate
                yield ChunkLogProbs(
                    loaded.first_frame_s + chunk.start_s,
                    log_probs if chunk.has_speech else attenuate_invented_tokens(log_probs),
                    speech_range=(chunk.start_s, end_s) if chunk.has_speech and not prompt else None,
                )
                progress_bar.update(int(chunk.start_s) - progress_bar.n)


def _create_chunker(loaded: LoadedModel, prompt: TaskPrompt | None, context_s: float | None) -> Chunker:
    model = loaded.model
    if prompt:
        return WindowChunker(
            model, DEFAULT_BATCH_S[model.device.type], prompt, context_s, always_overlaps=True
        )
    settings = loaded.bundle.decode_settings
    # Segments are not merged, because their ends limit the boundaries of lines.
    return PauseChunker(
        model,
        BATCH_S[model.device.type],
        settings.whole_s,
        settings.vad,
        BATCHES_PER_GROUP,
        merges_segments=False,
    )
