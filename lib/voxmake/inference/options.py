"""The keyword options of transcription, and their validation against a model."""

from collections.abc import Mapping
from typing import TypedDict

from pydantic import ValidationError

from voxmake.config.base import convert_validation_error
from voxmake.config.decoding import DecodeSettings, Search
from voxmake.config.unused import find_unused_keys, list_given_keys
from voxmake.inference.chunking import count_context_frames
from voxmake.inference.decode import DecodeOptions, check_search
from voxmake.inference.loaded_model import LoadedModel
from voxmake.utils.errors import UserError


class SearchOverrides(TypedDict, total=False):
    """The keys of a recipe's `decode` section. None keeps the bundle's value."""

    search: Search | None
    beam: int | None
    ctc_weight: float | None
    lm_weight: float | None
    ngram_weight: float | None
    length_bonus: float | None
    word_bonus: float | None
    oov_penalty: float | None
    min_length_ratio: float | None
    max_length_ratio: float | None
    whole_s: float | None
    vad: bool | None
    context_s: float | None
    batch_s: float | None


class TranscribeOptions(SearchOverrides, total=False):
    """The keywords of `Recognizer.stream`, which describes them."""

    rate: int | None
    nbest: int
    words: bool
    lang: str | None
    task: str | None
    prompt: str | None
    layers: bool


def resolve_decode_settings(loaded: LoadedModel, overrides: Mapping[str, object]) -> DecodeSettings:
    """The bundle's settings with the `overrides` that are not None.

    Raises UserError for an override that is invalid, or that would have no effect on this model.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    try:
        settings = DecodeSettings.model_validate(loaded.bundle.decode_settings.model_dump() | overrides)
    except ValidationError as error:
        raise convert_validation_error(error, "The search") from None
    if "tune" in overrides or settings.search == "auto":
        raise UserError("Only a recipe can tune a search, as that needs validation data.")
    given_keys = list_given_keys({"decode": overrides})
    if reasons := find_unused_keys(given_keys, loaded.bundle.settings.get_known_values(settings)):
        errors = [f"{key.removeprefix('decode.')} has no effect, because {reasons[key]}." for key in reasons]
        raise UserError(" ".join(errors))
    if loaded.is_multitask:
        count_context_frames(loaded.model, settings.context_s)
    check_search(loaded.model, settings)
    return settings


def check_decode_options(loaded: LoadedModel, settings: DecodeSettings, options: DecodeOptions) -> None:
    """Raise UserError if the model or its search cannot give the outputs that `options` request."""
    if options.nbest > 1 and loaded.model.whisper:
        raise UserError("Whisper has only greedy search, which gives one hypothesis. Omit nbest.")
    if options.nbest < 1 or (options.nbest > 1 and settings.search == "greedy"):
        raise UserError("nbest must be 1 or more, and more than 1 needs prefix or joint search.")
    if options.with_layers and not (loaded.is_multitask and loaded.model.settings.encoder.intermediate_ctc):
        raise UserError("layers needs a multitask model with intermediate CTC.")
