"""Reduces a multitask model's output on the device, so that the host needs a few numbers for each frame."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from voxmake.inference.encoder_outputs import EncodedBatch
from voxmake.inference.loaded_model import LoadedModel
from voxmake.inference.non_speech import is_recognized
from voxmake.inference.precision import autocast
from voxmake.inference.search.greedy import MASKED_LOG_PROB, BestPath
from voxmake.inference.search.transfer import HostCopy, copy_to_device
from voxmake.models.nn.asr_model import BLANK

MIN_LANGUAGE_VOTE_WEIGHT = 1e-6


@dataclass(frozen=True)
class FrameSequence:
    """Consecutive encoder frames of one recording."""

    best_path: BestPath
    log_probs: Tensor | None  # (T, V) on the device, for beam search only

    def __len__(self) -> int:
        return len(self.best_path.tokens)

    def __getitem__(self, frames: slice) -> Self:
        return type(self)(
            BestPath(self.best_path.tokens[frames], self.best_path.log_probs[frames]),
            None if self.log_probs is None else self.log_probs[frames],
        )

    def copy(self) -> Self:
        """A copy that does not keep its whole batch in the device's memory."""
        return type(self)(self.best_path, None if self.log_probs is None else self.log_probs.clone())

    def to_blanks(self) -> Self:
        """As many frames, in each of which the blank is certain."""
        log_probs = None
        if self.log_probs is not None:
            log_probs = torch.full_like(self.log_probs, MASKED_LOG_PROB)
            log_probs[:, BLANK] = 0
        path = BestPath(np.full_like(self.best_path.tokens, BLANK), np.zeros_like(self.best_path.log_probs))
        return type(self)(path, log_probs)

    def concatenate(self, later: Self) -> Self:
        log_probs = [frames.log_probs for frames in (self, later) if frames.log_probs is not None]
        return type(self)(
            BestPath(
                np.concatenate((self.best_path.tokens, later.best_path.tokens)),
                np.concatenate((self.best_path.log_probs, later.best_path.log_probs)),
            ),
            torch.cat(log_probs) if log_probs else None,
        )


class WindowOutput(NamedTuple):
    """For the frames that a window keeps."""

    frames: FrameSequence
    layer_paths: dict[int, list[int]]  # the best path at each intermediate block, if requested
    language_vote: Tensor | None  # a weight for each language, if the window's prompt names none


class PendingBatch:
    """A batch of windows that is queued on the device. Only `collect_outputs` waits for it."""

    def __init__(self, loaded: LoadedModel, batch: EncodedBatch, keeps_log_probs: bool) -> None:
        model, special_tokens = loaded.model, loaded.special_tokens
        assert special_tokens
        self.chunks, self.layer_paths = batch.chunks, batch.layer_paths
        with autocast(model.device, loaded.precision):
            logits = model.compute_ctc_logits(batch.encoded)
        # Greedy search leaves the (B, T, V) tensor in half precision. The kernel accumulates in fp32.
        log_probs = logits.log_softmax(-1, dtype=torch.float32 if keeps_log_probs else logits.dtype)
        best_tokens = logits.argmax(-1, keepdim=True)
        self.log_probs = log_probs[..., : model.eos_id + 1] if keeps_log_probs else None
        self.best_tokens = HostCopy(best_tokens[..., 0])
        self.best_log_probs = HostCopy(log_probs.gather(2, best_tokens)[..., 0].float())
        self.needs_language = [
            chunk.prompt is not None and chunk.prompt.language == special_tokens.no_language
            for chunk in batch.chunks
        ]
        self.language_scores = None
        if any(self.needs_language):
            columns = copy_to_device(torch.tensor(list(special_tokens.languages.values())), model.device)
            self.language_scores = (
                HostCopy(_compute_language_probs(log_probs.index_select(2, columns).float())),
                HostCopy(1 - log_probs[..., BLANK].float().exp()),
            )

    def collect_outputs(self) -> list[WindowOutput]:
        tokens, token_log_probs = self.best_tokens.wait().numpy(), self.best_log_probs.wait().numpy()
        layer_paths = {block: paths.wait() for block, paths in self.layer_paths.items()}
        language_scores = [scores.wait() for scores in self.language_scores or ()]
        outputs = []
        for row, chunk in enumerate(self.chunks):
            log_probs = None if self.log_probs is None else self.log_probs[row]
            frames = FrameSequence(BestPath(tokens[row], token_log_probs[row]), log_probs)[chunk.kept_frames]
            if not (chunk.has_speech or is_recognized(frames.best_path)):
                frames = frames.to_blanks()
            kept_paths = {
                block: paths[row, chunk.kept_frames].tolist() for block, paths in layer_paths.items()
            }
            vote = None
            if self.needs_language[row]:
                # A window's vote is weighted by its expected number of non-blank frames.
                language_probs, non_blank_probs = language_scores
                weight = non_blank_probs[row, chunk.kept_frames].sum().clamp(min=MIN_LANGUAGE_VOTE_WEIGHT)
                vote = language_probs[row] * weight
            outputs.append(WindowOutput(frames, kept_paths, vote))
        return outputs


def _compute_language_probs(log_probs: Tensor) -> Tensor:
    """Map the language tokens' (B, T, L) to (B, L), at the frame where each window most likely emits one."""
    frames = log_probs.logsumexp(2, keepdim=True).argmax(1, keepdim=True)
    return log_probs.take_along_dim(frames, dim=1)[:, 0].softmax(-1)
