"""The loss and the validation metric of each type of head."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from voxmake.config.training import TrainSettings
from voxmake.config.whisper import ENGLISH
from voxmake.data.batch import Batch, MultitaskBatch
from voxmake.inference.search.greedy import greedy_search
from voxmake.models.nn.asr_model import BLANK, AsrModel
from voxmake.models.nn.cpu_kernels import is_eager_on_cpu
from voxmake.models.nn.layers import make_padding_mask
from voxmake.utils.devices import supports_triton

# Frames times labels. Below it, PyTorch's loss is too cheap to repay the seconds that Numba takes to start.
MIN_NUMBA_LATTICE_SIZE = 5000


class HeadInputs(NamedTuple):
    frames: Tensor  # (B, T, d_model)
    lengths: Tensor  # (B,)
    intermediate_logits: dict[int, Tensor]  # CTC logits (B, T, V) by block number


class HeadOutput(NamedTuple):
    losses: Tensor  # (B,), and 0 for an empty row
    logits: Tensor  # (B, T, V) for CTC, and (B, L + 1, V) for a decoder
    lengths: Tensor  # (B,): the unpadded lengths of `logits`
    targets: Tensor | None = None  # (B, L + 1), for a decoder


class MetricCounts(NamedTuple):
    """A metric is `100 * numerator / denominator`, after both are summed over the validation set."""

    numerator: int
    denominator: int


class HeadLoss(ABC):
    """Trains one head of an `AsrModel`."""

    metric_name: ClassVar[str]  # a field of `ValidationMetrics`

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def weight(self) -> float:
        """The weight of this loss in a model with several heads."""

    @abstractmethod
    def compute_loss(self, model: AsrModel, encoded: HeadInputs, batch: Batch) -> HeadOutput:
        """Run the head. This must not synchronize with the host, as CUDA graphs capture it."""

    @abstractmethod
    def count_metric(self, output: HeadOutput, batch: Batch) -> MetricCounts:
        """Evaluate the result of `compute_loss` for a validation batch."""


class CtcLoss(HeadLoss):
    """The CTC loss of the last block, interpolated with the mean of the intermediate blocks' losses."""

    metric_name = "ctc_error"

    @property
    def weight(self) -> float:
        return self.settings.ctc_weight

    def compute_loss(self, model: AsrModel, encoded: HeadInputs, batch: Batch) -> HeadOutput:
        multitask = model.settings.multitask
        transcript_blocks = multitask.transcript_blocks if multitask else ()
        lengths = encoded.lengths.clamp(min=1)

        def compute_block_losses(block_number: int, logits: Tensor) -> Tensor:
            if block_number in transcript_blocks:
                assert isinstance(batch, MultitaskBatch)
                losses = compute_ctc_losses(logits, batch.transcripts, lengths, batch.transcript_lengths)
                return losses * batch.transcript_weights
            losses = compute_ctc_losses(logits, batch.labels, lengths, batch.label_lengths)
            return losses * (batch.lengths > 0)

        logits = model.compute_ctc_logits(encoded.frames)
        losses = compute_block_losses(model.settings.encoder.blocks, logits)
        if encoded.intermediate_logits:
            block_losses = [compute_block_losses(*item) for item in encoded.intermediate_logits.items()]
            intermediate_losses = torch.stack(block_losses).mean(0)
            weight = self.settings.intermediate_weight
            losses = (1 - weight) * losses + weight * intermediate_losses
        return HeadOutput(losses, logits, encoded.lengths)

    def count_metric(self, output: HeadOutput, batch: Batch) -> MetricCounts:
        """Count the token errors of greedy search, and the reference tokens."""
        # Rows beyond `ids` are padding, for which a multitask model still decodes tokens.
        row_count = len(batch.ids)
        rows = zip(batch.labels[:row_count].tolist(), batch.label_lengths[:row_count].tolist(), strict=True)
        references = [labels[:length] for labels, length in rows]
        hypotheses = greedy_search(output.logits, output.lengths)[:row_count]
        return MetricCounts(sum(map(Levenshtein.distance, references, hypotheses)), sum(map(len, references)))


class DecoderLoss(HeadLoss):
    """A decoder's label-smoothed loss under teacher forcing."""

    metric_name = "accuracy"

    @property
    def weight(self) -> float:
        return 1 - self.settings.ctc_weight

    def compute_loss(self, model: AsrModel, encoded: HeadInputs, batch: Batch) -> HeadOutput:
        assert model.decoder
        tokens = F.pad(batch.labels, (1, 0), value=model.eos_id)
        return self.compute_from_logits(model.decoder(tokens, encoded.frames, encoded.lengths), batch)

    def compute_from_logits(self, logits: Tensor, batch: Batch) -> HeadOutput:
        """`logits` (B, L + 1, V) predict each of the batch's labels, and then the end-of-sentence token."""
        return _compute_decoder_losses(logits, batch, logits.size(-1) - 1, self.settings.label_smoothing)

    def count_metric(self, output: HeadOutput, batch: Batch) -> MetricCounts:
        """Count the correctly predicted tokens and all tokens, including each end-of-sentence token."""
        assert output.targets is not None
        is_target = ~make_padding_mask(output.lengths, output.targets.size(1))
        is_correct = (output.logits.argmax(-1) == output.targets) & is_target
        return MetricCounts(int(is_correct.sum()), int(is_target.sum()))


class WhisperLoss(DecoderLoss):
    """The cross-entropy of the text and its end. The language and the task before it have no loss."""

    def compute_loss(self, model: AsrModel, encoded: HeadInputs, batch: Batch) -> HeadOutput:
        assert model.whisper
        settings, tokens = model.whisper.settings, model.whisper.settings.tokens
        # A GPU's shape bucket may pad the labels beyond the context.
        batch = replace(batch, labels=batch.labels[:, : settings.max_label_count])
        language_token = settings.get_language_token(settings.default_language or ENGLISH)
        prefix = [
            batch.labels.new_full((batch.row_count, 1), token)
            for token in settings.create_task_prefix(language_token, tokens.transcribe)
        ]
        if settings.is_multilingual and not settings.default_language:
            # Each utterance is conditioned on its detected language, as it will be in transcription.
            logits = model.whisper(prefix[0], encoded.frames)[
                ..., tokens.languages.start : tokens.languages.stop
            ]
            prefix[1] = tokens.languages.start + logits.argmax(-1)
        logits = model.whisper(torch.cat([*prefix, batch.labels], dim=1), encoded.frames)
        return _compute_decoder_losses(logits[:, len(prefix) - 1 :], batch, tokens.end, smoothing=0.0)


# By the head's name in `voxmake.models.nn.registry.HEADS`.
HEAD_LOSSES: dict[str, type[HeadLoss]] = {"ctc": CtcLoss, "decoder": DecoderLoss, "whisper": WhisperLoss}


def compute_ctc_losses(logits: Tensor, labels: Tensor, lengths: Tensor, label_lengths: Tensor) -> Tensor:
    """Return the negative log-likelihoods (B,) of `labels` (B, L) under `logits` (B, T, V)."""
    if supports_triton(logits.device):
        from voxmake.training import ctc_kernel  # It imports Triton.

        if ctc_kernel.passes_check(logits.device):
            return ctc_kernel.compute_ctc_losses(logits, labels, lengths, label_lengths)
    log_probs = logits.float().log_softmax(-1)
    if is_eager_on_cpu(logits) and logits.size(1) * labels.size(1) >= MIN_NUMBA_LATTICE_SIZE:
        from voxmake.training import ctc_cpu  # It imports Numba.

        if (losses := ctc_cpu.compute_ctc_losses(log_probs, labels, lengths, label_lengths)) is not None:
            return losses
    if logits.is_cuda:  # The vocabulary may be padded with -inf there, where PyTorch's gradient is NaN.
        log_probs = log_probs.clamp(min=torch.finfo().min)
    return F.ctc_loss(log_probs.transpose(0, 1), labels, lengths, label_lengths, BLANK, reduction="none")


def compute_label_smoothing_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Return the KL divergence (B, L) from targets that spread `smoothing` evenly over the other tokens."""
    log_probs = logits.log_softmax(-1)
    target_log_probs = log_probs.gather(-1, targets[..., None])[..., 0]
    if not smoothing:
        return -target_log_probs
    target_prob, other_prob = 1 - smoothing, smoothing / (logits.size(-1) - 1)
    entropy = -target_prob * math.log(target_prob) - smoothing * math.log(other_prob)
    return -target_prob * target_log_probs - other_prob * (log_probs.sum(-1) - target_log_probs) - entropy


def _compute_decoder_losses(logits: Tensor, batch: Batch, eos_id: int, smoothing: float) -> HeadOutput:
    targets = F.pad(batch.labels, (0, 1)).scatter(1, batch.label_lengths[:, None], eos_id)
    target_lengths = batch.label_lengths + (batch.lengths > 0)
    is_target = ~make_padding_mask(target_lengths, targets.size(1))
    losses = compute_label_smoothing_loss(logits.float(), targets, smoothing)
    return HeadOutput((losses * is_target).sum(1), logits, target_lengths, targets)
