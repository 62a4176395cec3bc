"""Merges a recipe's layers with those that it inherits, and checks that each layer's settings take effect."""

from enum import IntEnum

from pydantic import Field, ValidationError

from voxmake.config.base import Name, Settings, convert_validation_error
from voxmake.config.merge import NestedDict, merge_nested
from voxmake.config.recipe import Recipe
from voxmake.config.unused import find_unused_keys, is_in_sections, list_given_keys, reject_unused_keys
from voxmake.utils.errors import UserError, format_unknown_name


class LayerOrigin(IntEnum):
    """Where a layer is defined. A recipe's layers are merged in this order."""

    VOXMAKE_FILE = 0
    USER_FILE = 1
    SITE_CONFIG = 2


class RecipeLayer(Settings):
    """A recipe's file, or its entry in the site's configuration."""

    origin: LayerOrigin
    settings: NestedDict
    extends: Name | None = None
    by_language: dict[Name, NestedDict] = Field(default_factory=dict)
    allow_unused: tuple[str, ...] = ()


class RecipeTree:
    """The recipes that `layers` define. It maps each recipe's name to its own layers, in order of origin."""

    def __init__(self, layers: dict[str, list[RecipeLayer]]) -> None:
        self._layers = layers
        self._ancestors = {name: self._list_ancestors(name) for name in layers}
        self._recipes: dict[str, dict[str, Recipe]] = {}

    def resolve_all(self) -> dict[str, dict[str, Recipe]]:
        """Map each recipe's name to its `Recipe` for each language. Raises UserError for an invalid one."""
        # Parents are resolved first, so that an error names the recipe that contains it.
        names = sorted(self._layers, key=lambda name: len(self._list_layers(name)))
        recipes = {name: self._resolve_recipe(name) for name in names}
        for name in names:
            for layer in self._layers[name]:
                reject_unused_keys(self._find_rejected_keys(name, layer), f"Recipe {name}")
        return recipes

    def _list_ancestors(self, name: str, descendants: tuple[str, ...] = ()) -> list[str]:
        """List the recipes from the root ancestor to `name` itself."""
        if name in descendants:
            raise UserError(f"Recipes extend each other in a cycle: {' -> '.join((*descendants, name))}.")
        if name not in self._layers:
            raise UserError(
                f"Recipe {descendants[-1]}, extends: {format_unknown_name('recipe', name, self._layers)}"
            )
        parent = next((layer.extends for layer in reversed(self._layers[name]) if layer.extends), None)
        return [*(self._list_ancestors(parent, (*descendants, name)) if parent else []), name]

    def _list_layers(self, name: str) -> list[RecipeLayer]:
        """List every layer of a recipe, from its root ancestor's file to its own overrides."""
        return [layer for ancestor in self._ancestors[name] for layer in self._layers[ancestor]]

    def _resolve_recipe(self, name: str) -> dict[str, Recipe]:
        if name not in self._recipes:
            self._recipes[name] = {
                language: recipe.with_given_keys(
                    self._list_checked_keys(name, self._layers[name][-1], language)
                )
                for language, recipe in _merge_and_validate(name, self._list_layers(name)).items()
            }
        return self._recipes[name]

    def _list_checked_keys(self, name: str, layer: RecipeLayer, language: str) -> list[str]:
        """List the keys that `layer` sets for `language`, unless the recipe's `allow_unused` has them."""
        keys = list_given_keys(merge_nested(layer.settings, layer.by_language.get(language, {})))
        return [key for key in keys if not self._is_allowed_unused(name, key)]

    def _is_allowed_unused(self, name: str, key: str) -> bool:
        return any(is_in_sections(key, layer.allow_unused) for layer in self._layers[name])

    def _find_rejected_keys(self, name: str, layer: RecipeLayer) -> dict[str, str]:
        """As `_find_unused_keys`, but a key is accepted if only a layer of a later origin makes it unused."""
        reasons = self._find_unused_keys(name, layer)
        if not reasons or layer.origin == LayerOrigin.SITE_CONFIG:
            return reasons
        try:
            earlier_reasons = self._omit_later_layers(layer.origin)._find_unused_keys(name, layer)
        except UserError:  # The recipe is incomplete without the later layers.
            return reasons
        return {key: reason for key, reason in reasons.items() if key in earlier_reasons}

    def _find_unused_keys(self, name: str, layer: RecipeLayer) -> dict[str, str]:
        """Return the keys of `layer` that have no effect on any language of `name` or of its descendants.

        A descendant of an earlier origin does not count, because the layer was not written for it.
        """
        descendants = [
            other
            for other, ancestors in self._ancestors.items()
            if name in ancestors[:-1] and self._layers[other][0].origin >= layer.origin
        ]
        reasons = {
            f"by_language.{language}": f"`languages` does not include {language}"
            for language in layer.by_language
            if not self._is_allowed_unused(name, f"by_language.{language}")
        }
        used_keys: set[str] = set()
        for recipe_name in (name, *descendants):
            for language, recipe in self._resolve_recipe(recipe_name).items():
                keys = self._list_checked_keys(name, layer, language)
                unused = find_unused_keys(keys, recipe.get_known_values())
                used_keys |= {f"by_language.{language}", *keys} - unused.keys()
                reasons = {key: reason for key, reason in (unused | reasons).items() if key not in used_keys}
            if not reasons:
                break
        return reasons

    def _omit_later_layers(self, origin: LayerOrigin) -> "RecipeTree":
        layers = {
            name: [layer for layer in own if layer.origin <= origin] for name, own in self._layers.items()
        }
        return RecipeTree({name: own for name, own in layers.items() if own})


def _merge_and_validate(name: str, layers: list[RecipeLayer]) -> dict[str, Recipe]:
    common_settings = _merge_layers(layers, language="")
    overridden_languages = {language for layer in layers for language in layer.by_language}
    declared_languages = {language for layer in layers for language in _get_languages(layer.settings)}
    if unknown_languages := overridden_languages - declared_languages:
        error = format_unknown_name("language", min(unknown_languages), declared_languages)
        raise UserError(f"Recipe {name}, by_language: {error}")
    languages = _get_languages(common_settings)
    # If every language has overrides, the common settings need not be a complete recipe.
    is_common_unused = languages and set(languages) <= overridden_languages
    common_recipe = None if is_common_unused else _validate_recipe(common_settings, f"Recipe {name}")
    recipes = {}
    for language in languages:
        if common_recipe and language not in overridden_languages:
            recipes[language] = common_recipe
        else:
            recipes[language] = _validate_recipe(
                _merge_layers(layers, language), f"Recipe {name} for {language}"
            )
    return recipes


def _get_languages(settings: NestedDict) -> list[str]:
    languages = settings.get("languages")
    return list(map(str, languages)) if isinstance(languages, list | tuple) else []


def _merge_layers(layers: list[RecipeLayer], language: str) -> NestedDict:
    merged: NestedDict = {}
    for layer in layers:
        for settings in (layer.settings, layer.by_language.get(language, {})):
            if _has_pretrained_model(settings) and not _has_pretrained_model(merged):
                # A pretrained model's architecture and tokens replace the inherited ones.
                merged |= {"model": {}, "tokens": None}
            merged = merge_nested(merged, settings)
    return merged


def _has_pretrained_model(settings: NestedDict) -> bool:
    model = settings.get("model")
    return isinstance(model, dict) and "from" in model


def _validate_recipe(settings: NestedDict, location: str) -> Recipe:
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise convert_validation_error(error, location) from None
