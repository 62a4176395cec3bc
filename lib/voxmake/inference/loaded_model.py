"""A bundle's models on a device, ready for inference."""

from dataclasses import dataclass
from typing import Self, get_args

import torch
from torch import Tensor

from voxmake.config.decoding import Precision
from voxmake.inference.precision import autocast, prepare_model
from voxmake.inference.search.fusion import ShallowFusion
from voxmake.inference.task_prompt import SpecialTokens, TaskPrompt
from voxmake.inference.whisper.prompt import AUTO_LANGUAGE, create_whisper_prompt
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.text.clean import clean_text
from voxmake.text.languages import get_base_language
from voxmake.text.symbols import ASR, NO_LANGUAGE
from voxmake.utils.devices import limit_onednn_cache
from voxmake.utils.errors import UserError, format_unknown_name


@dataclass(frozen=True)
class LoadedModel:
    bundle: Bundle
    model: AsrModel  # on the device; in half precision, a copy of the bundle's
    fusion: ShallowFusion
    precision: Precision
    special_tokens: SpecialTokens | None  # for a multitask model only

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device, precision: Precision = "fp32") -> Self:
        if precision not in get_args(Precision):
            raise UserError(format_unknown_name("precision", precision, get_args(Precision)))
        limit_onednn_cache()
        model = prepare_model(bundle.model, device, precision)
        transformer_lm = prepare_model(bundle.lm, device, precision) if bundle.lm else None
        fusion = ShallowFusion.from_models(device, transformer_lm, bundle.ngram, bundle.tokenizer)
        special_tokens = SpecialTokens(bundle.tokenizer) if bundle.settings.model.multitask else None
        return cls(bundle, model, fusion, precision, special_tokens)

    @property
    def is_multitask(self) -> bool:
        return self.special_tokens is not None

    @property
    def frame_s(self) -> float:
        """The duration of one encoder frame."""
        return self.model.settings.framing.samples_per_frame / self.model.sample_rate

    @property
    def first_frame_s(self) -> float:
        """The start of the first encoder frame, relative to the first sample."""
        return self.model.settings.framing.first_frame_offset / self.model.sample_rate

    def create_prompt(
        self, language: str | None = None, task: str | None = None, text: str | None = None
    ) -> TaskPrompt | None:
        """The prompt of a multitask model or Whisper. Any other gets None, or UserError if asked for more."""
        if self.model.whisper:
            return create_whisper_prompt(
                self.model.whisper.settings, self.bundle.tokenizer, language, task, text
            )
        if self.special_tokens:
            cleaned_text = text and clean_text(text, self.bundle.settings.text, language or "")
            return self.special_tokens.create_prompt(language, task, cleaned_text)
        adapter_language = self.bundle.settings.model.adapter_language
        if language and adapter_language:
            if get_base_language(language) != get_base_language(adapter_language):
                raise UserError(
                    f"This model has the adapter for {adapter_language}, and not for {language}. "
                    "Load the original model again with that language."
                )
            language = None
        if language or text or task not in (None, ASR):
            raise UserError("This is not a multitask model, so it takes no lang, task or prompt.")
        return None

    def get_unspecified_language(self) -> str:
        """Return the `language` with which the model identifies it. Raises UserError if it cannot."""
        if self.model.whisper and self.model.whisper.settings.is_multilingual:
            return AUTO_LANGUAGE
        if not self.is_multitask:
            raise UserError("Only a multitask model identifies languages, or a multilingual Whisper.")
        return NO_LANGUAGE

    def compute_log_probs(self, encoded: Tensor) -> Tensor:
        """Map encoder frames (..., d_model) to CTC log-probabilities (..., V) in fp32."""
        with autocast(self.model.device, self.precision):
            return self.model.compute_ctc_log_probs(encoded)
