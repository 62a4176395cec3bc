"""Modules that map a batch to per-utterance losses. DDP, FSDP and CUDA graphs wrap their `forward`."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from voxmake.config.training import TrainSettings
from voxmake.data.augment import FeatureAugment
from voxmake.data.batch import MultitaskBatch, SpeechBatch, TextBatch
from voxmake.data.whisper_dataset import WindowAugment
from voxmake.models.nn.asr_model import AsrModel, FeatureAugmentation
from voxmake.models.nn.base import TrainableModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.models.nn.prompt_encoder import TaskPromptBatch
from voxmake.training.head_losses import HEAD_LOSSES, DecoderLoss, HeadInputs, HeadLoss, HeadOutput
from voxmake.utils.devices import get_half_dtype

Model = TypeVar("Model", bound=TrainableModel)


class LossOutput(NamedTuple):
    losses: Tensor  # (B,), and 0 for an empty row
    heads: dict[str, HeadOutput]  # by head name


class LossModule(nn.Module, Generic[Model]):
    """A model with the losses of its heads. A subclass implements `forward(batch) -> LossOutput`."""

    def __init__(self, model: Model, settings: TrainSettings) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.precision = get_half_dtype(model.device) if settings.mixed_precision else None
        self.head_losses: Mapping[str, HeadLoss] = {
            name: HEAD_LOSSES[name](settings) for name in model.get_heads()
        }

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, self.precision, enabled=self.precision is not None)


class AsrLoss(LossModule[AsrModel]):
    """The weighted sum of the heads' losses. It augments the features while the model is in training mode."""

    def __init__(self, model: AsrModel, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        model.encoder.uses_activation_checkpointing = settings.activation_checkpointing
        if model.whisper:
            model.whisper.uses_activation_checkpointing = settings.activation_checkpointing

    def forward(self, batch: SpeechBatch) -> LossOutput:
        with self.autocast():
            encoded = self._encode(batch)
            outputs = {
                name: head_loss.compute_loss(self.model, encoded, batch)
                for name, head_loss in self.head_losses.items()
            }
        if len(outputs) == 1:  # The weights apply only between heads.
            (output,) = outputs.values()
            return LossOutput(output.losses, outputs)
        first, *rest = (self.head_losses[name].weight * output.losses for name, output in outputs.items())
        return LossOutput(sum(rest, first), outputs)

    def _encode(self, batch: SpeechBatch) -> HeadInputs:
        model = self.model
        prompts = None
        if isinstance(batch, MultitaskBatch):
            prompts = TaskPromptBatch(batch.prefix, batch.prompts, batch.prompt_lengths)
        intermediate_logits: dict[int, Tensor] = {}
        frames, lengths = model.encode(
            batch.audio,
            batch.lengths,
            self._create_augmentation(batch) if model.training else None,
            batch.cached_features,
            prompts,
            intermediate_logits.__setitem__,
        )
        return HeadInputs(frames, lengths, intermediate_logits)

    def _create_augmentation(self, batch: SpeechBatch) -> FeatureAugmentation:
        is_non_speech = batch.label_lengths == 0 if self.settings.augment.non_speech else None
        augment = FeatureAugment(self.settings.augment, is_non_speech)
        if not self.model.whisper:
            return augment
        return WindowAugment(
            augment, self.model.settings.framing.count_feature_frames(batch.lengths).clamp(min=1)
        )


class LanguageModelLoss(LossModule[LanguageModel]):
    head_losses: Mapping[str, DecoderLoss]

    def forward(self, batch: TextBatch) -> LossOutput:
        with self.autocast():
            logits = self.model(batch.labels)
        output = self.head_losses["decoder"].compute_from_logits(logits, batch)
        return LossOutput(output.losses, {"decoder": output})


LOSS_MODULES: dict[type[TrainableModel], type[LossModule[Any]]] = {
    AsrModel: AsrLoss,
    LanguageModel: LanguageModelLoss,
}


def create_loss_module(model: TrainableModel, settings: TrainSettings) -> LossModule[Any]:
    return LOSS_MODULES[type(model)](model, settings)
