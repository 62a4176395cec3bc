"""Adapts a recipe to a `model.from` that planning has found to be Whisper."""

from collections.abc import Iterator

from voxmake.config.decoding import DecodeSettings
from voxmake.config.lm import LmSettings
from voxmake.config.model import PretrainedSettings
from voxmake.config.recipe import Recipe
from voxmake.config.unused import find_unused_keys, is_in_sections, reject_unused_keys
from voxmake.utils.errors import UserError

CTC_HINT = "For a CTC model on Whisper's encoder, name it as model.upstream.name instead of model.from."


def adapt_recipe_to_whisper(recipe: Recipe, language: str, location: str) -> Recipe:
    """Replace an inherited or automatic search with greedy search, and fill in the language and `text`.

    Raises UserError, whose message starts with `location`, if the recipe asks for what Whisper cannot do.
    """
    decode, given_keys = recipe.decode, recipe.given_keys
    if decode.search == "auto" and not any(is_in_sections(key, ["lm", "decode.tune"]) for key in given_keys):
        recipe = recipe.model_copy(
            update={"lm": LmSettings(), "decode": decode.model_copy(update={"tune": False})}
        )
    if errors := list(_find_errors(recipe)):
        raise UserError(f"{location}: model.from is Whisper. {' '.join(errors)} {CTC_HINT}")
    values = recipe.get_known_values()
    accepted_keys = find_unused_keys(given_keys, values)
    reasons = find_unused_keys(set(given_keys) - accepted_keys.keys(), values | {"model.whisper": True})
    reject_unused_keys(dict(sorted(reasons.items())), location)

    greedy = DecodeSettings(search="greedy", whole_s=decode.whole_s, vad=decode.vad, batch_s=decode.batch_s)
    text = recipe.text
    if not recipe.train:
        # Whisper writes capitals and punctuation whether or not the references do, which is not an error.
        unset_names = {"lowercase", "strip_punctuation"} - text.model_fields_set
        text = text.model_copy(update=dict.fromkeys(unset_names, True))
    assert isinstance(recipe.model, PretrainedSettings)
    model = recipe.model.model_copy(update={"language": recipe.model.language or language})
    return recipe.with_whisper(model=model, decode=greedy, text=text)


def _find_errors(recipe: Recipe) -> Iterator[str]:
    if recipe.lm.ngram or recipe.lm.transformer or recipe.decode.tune:
        yield "Its search takes no language model and has no weights. Remove `lm` and decode.tune."
    if recipe.decode.search in ("prefix", "joint") and "decode.search" in recipe.given_keys:
        yield "Its only search is greedy. Remove decode.search."
    if recipe.tokens:
        yield "Its decoder keeps its own tokens, which can spell any script. Remove `tokens`."
    if recipe.tasks:
        yield "A recipe trains and scores only its transcription. Set `tasks` to null."
    if recipe.uses_pseudo_labels:
        yield "Pseudo-labels are selected by CTC, which it lacks. Remove corpus.unlabeled."
    if recipe.train and "ctc_error" in recipe.train.criteria:
        yield "It has no CTC head. Set train.criterion to loss or accuracy."
