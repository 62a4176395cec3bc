"""A trained model with its tokenizer and language models, stored as a directory. Loading it runs no code."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save

from voxmake.config.bundle import LM_FILE, NGRAM_FILE, WEIGHTS_FILE, BundleSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.model import ModelSettings
from voxmake.models.ngram.model import NgramModel
from voxmake.models.nn.asr_model import AsrModel
from voxmake.models.nn.lm import LanguageModel
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.whisper_tokenizer import WhisperTokenizer
from voxmake.utils.errors import UserError

# A valid weights file has at most 0.5 parameters per byte. The margin is wide because the count is estimated.
MAX_PARAMETERS_PER_BYTE = 10


@dataclass(frozen=True)
class Bundle:
    """Everything that inference needs. `settings` must describe the other fields."""

    settings: BundleSettings
    tokenizer: Tokenizer
    model: AsrModel
    lm: LanguageModel | None = None
    ngram: NgramModel | None = None

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the models to the CPU, in evaluation mode. Raises UserError for a missing or corrupt file."""
        settings = BundleSettings.read(directory)
        for name in settings.list_files():
            if not (directory / name).is_file():
                raise UserError(f"The model in {directory} lacks {name}. Copy the whole directory.")
        check_weights_size(settings.model, directory / WEIGHTS_FILE)
        lm = None
        try:
            tokenizer = (WhisperTokenizer if settings.model.whisper else Tokenizer).load(directory)
            model = AsrModel(settings.model, len(tokenizer))
            model.load_state_dict(load_file(directory / WEIGHTS_FILE))
            if settings.lm:
                check_weights_size(settings.lm, directory / LM_FILE)
                lm = LanguageModel(settings.lm, len(tokenizer)).eval()
                lm.load_state_dict(load_file(directory / LM_FILE))
            ngram = NgramModel.load(directory / NGRAM_FILE) if settings.has_ngram else None
        except (SafetensorError, RuntimeError, ValueError, KeyError):
            raise UserError(
                f"The files in {directory} are corrupt, or belong to different models. Copy them again."
            ) from None
        return cls(settings, tokenizer, model.eval(), lm, ngram)

    def save(self, directory: Path) -> None:
        """Write the bundle's files to `directory`, which must exist."""
        self.settings.write(directory)
        self.tokenizer.save(directory)
        (directory / WEIGHTS_FILE).write_bytes(save(self.model.state_dict()))
        if self.lm:
            (directory / LM_FILE).write_bytes(save(self.lm.state_dict()))
        if self.ngram:
            self.ngram.save(directory / NGRAM_FILE)

    def with_ngram(self, ngram: NgramModel) -> Self:
        """Return a copy with `ngram` as its n-gram model, and with decoding settings that use it."""
        decode = self.decode_settings
        if decode.search == "greedy":
            decode = decode.model_copy(update={"search": "prefix"})
        if not (self.ngram and decode.ngram_weight):
            decode = decode.model_copy(update={"ngram_weight": DecodeSettings().ngram_weight})
        settings = self.settings.model_copy(update={"has_ngram": True, "decode": decode})
        return replace(self, settings=settings, ngram=ngram)

    def with_default_language(self, code: str) -> Self:
        """Return a copy of this Whisper model, with the same weights, that assumes the language `code`."""
        assert self.settings.model.whisper
        whisper = self.settings.model.whisper.model_copy(update={"default_language": code})
        model_settings = self.settings.model.model_copy(update={"whisper": whisper})
        model = AsrModel(model_settings, len(self.tokenizer)).eval()
        model.load_state_dict(self.model.state_dict(), assign=True)
        return replace(self, settings=self.settings.model_copy(update={"model": model_settings}), model=model)

    @property
    def decode_settings(self) -> DecodeSettings:
        """The stored decoding settings, or else the default search for the bundle's heads and LM."""
        if self.settings.decode:
            return self.settings.decode
        if self.model.decoder:
            return DecodeSettings(search="joint")
        return DecodeSettings(search="prefix" if self.lm else "greedy")


def check_weights_size(settings: ModelSettings | TransformerLmSettings, weights_path: Path) -> None:
    """Reject `settings` that describe a far larger model than the file holds, before it exhausts memory."""
    if settings.estimate_parameter_count() > MAX_PARAMETERS_PER_BYTE * weights_path.stat().st_size:
        raise UserError(
            f"{weights_path} is too small for the model's settings. "
            "It may be truncated, or a Git LFS pointer."
        )
