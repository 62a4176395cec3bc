"""The settings that are stored with a trained model, and the names of a bundle's files."""

from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from voxmake.config.base import Settings, convert_validation_error
from voxmake.config.data import TextSettings
from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import TransformerLmSettings
from voxmake.config.model import ModelSettings
from voxmake.config.unused import flatten_settings
from voxmake.utils.errors import UserError
from voxmake.utils.files import read_versioned

FORMAT = 2
SETTINGS_FILE = "settings.json"
TOKENIZER_FILE = "tokenizer.model"
WHISPER_TOKENIZER_FILE = "tokenizer.json"
WEIGHTS_FILE = "model.safetensors"
LM_FILE = "lm.safetensors"
NGRAM_FILE = "ngram.safetensors"
PERPLEXITY_FILE = "perplexity.tsv"
RESOLVED_CONFIG_FILE = "chosen.json"
TUNING_FILE = "tuning.tsv"


class BundleSettings(Settings):
    """The content of a bundle's `SETTINGS_FILE`."""

    format: int = FORMAT
    text: TextSettings
    phonemes: str | None = None  # a description of the phonemizer, if the model outputs phonemes
    model: ModelSettings
    lm: TransformerLmSettings | None = None
    has_ngram: bool = False
    # Set when the model is published, so that new decoding settings do not produce a new model.
    decode: DecodeSettings | None = None

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / SETTINGS_FILE
        try:
            return cls.from_stored(read_versioned(path, FORMAT))
        except ValidationError as error:
            raise convert_validation_error(error, str(path)) from None
        except (ValueError, AttributeError, TypeError):
            raise UserError(f"{path} is corrupt, or is not from a voxmake model. Copy it again.") from None

    @property
    def tokenizer_file(self) -> str:
        return WHISPER_TOKENIZER_FILE if self.model.whisper else TOKENIZER_FILE

    def list_files(self) -> list[str]:
        """Return the names of the files that loading the bundle requires."""
        names = [SETTINGS_FILE, self.tokenizer_file, WEIGHTS_FILE]
        if self.lm:
            names.append(LM_FILE)
        if self.has_ngram:
            names.append(NGRAM_FILE)
        return names

    def get_known_values(self, decode: DecodeSettings) -> dict[str, Any]:
        """Return the values for `find_unused_keys`, for decoding this model with `decode`."""
        values = flatten_settings({"model": self.model.model_dump(), "decode": decode.model_dump()})
        return values | {"has_transformer_lm": bool(self.lm), "has_ngram": self.has_ngram}

    def write(self, directory: Path) -> None:
        current = self.model_copy(update={"format": FORMAT})
        (directory / SETTINGS_FILE).write_text(current.model_dump_json(indent=2) + "\n", encoding="utf-8")
