"""Loads the site's configuration, and resolves the recipes that it and the recipe files define."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator

from voxmake import PIPELINE
from voxmake.config.base import Name, Settings, convert_validation_error
from voxmake.config.cluster import ClusterSettings
from voxmake.config.inheritance import LayerOrigin, RecipeLayer, RecipeTree
from voxmake.config.merge import NestedDict, merge_nested
from voxmake.config.recipe import Recipe
from voxmake.config.yaml_file import read_yaml
from voxmake.utils.errors import UserError, format_unknown_name

CONFIG_DIRECTORY = PIPELINE / "config"


class _SiteConfig(Settings):
    sources: dict[Name, str] = Field(default_factory=dict)
    recipes: dict[Name, NestedDict] = Field(default_factory=dict)
    cluster: ClusterSettings = ClusterSettings()

    @field_validator("sources", "recipes", "cluster", mode="before")
    @classmethod
    def _accept_empty_section(cls, value: Any) -> Any:
        return {} if value is None else value


class Config:
    """The validated configuration. `recipes` maps a recipe's name to its `Recipe` for each language."""

    def __init__(self, site_config: Mapping[str, Any], recipe_directory: Path | None = None) -> None:
        """Merge `site_config` over voxmake's config.yaml, and `recipe_directory`'s files over its recipes."""
        try:
            site = _SiteConfig.model_validate(
                merge_nested(read_yaml(CONFIG_DIRECTORY / "config.yaml"), dict(site_config))
            )
        except ValidationError as error:
            raise convert_validation_error(error, "Configuration") from None
        self.sources = site.sources
        self.cluster = site.cluster
        self.recipes = RecipeTree(_load_layers(site, recipe_directory)).resolve_all()
        self._check_source_names()

    @classmethod
    def from_files(cls, paths: Iterable[Path]) -> Self:
        """Load what Snakemake would, if started in the working directory with `--configfile PATHS`."""
        local_config_path = Path("config", "config.yaml")
        is_initialized = Path("Snakefile").exists() and local_config_path.exists()
        site_config = read_yaml(local_config_path) if is_initialized else {}
        for path in paths:
            site_config = merge_nested(site_config, read_yaml(path))
        return cls(site_config, Path("config", "recipes") if is_initialized else None)

    def get_languages(self, recipe_name: str) -> list[str]:
        if recipe_name not in self.recipes:
            raise UserError(format_unknown_name("recipe", recipe_name, self.recipes))
        return list(self.recipes[recipe_name])

    def get_recipe(self, recipe_name: str, language: str) -> Recipe:
        languages = self.get_languages(recipe_name)
        if language not in languages:
            raise UserError(f"Recipe {recipe_name}: {format_unknown_name('language', language, languages)}")
        return self.recipes[recipe_name][language]

    def _check_source_names(self) -> None:
        corpus_names = {
            corpus.name
            for by_language in self.recipes.values()
            for recipe in by_language.values()
            for corpus in (recipe.corpus, *recipe.mix)
        }
        if unknown_names := self.sources.keys() - corpus_names:
            raise UserError(
                f"Configuration, sources: {format_unknown_name('corpus', min(unknown_names), corpus_names)}"
            )


def _load_layers(site: _SiteConfig, recipe_directory: Path | None) -> dict[str, list[RecipeLayer]]:
    """Map each recipe's name to its layers: voxmake's file, the user's file, and the entry in `site`."""
    layers: dict[str, list[RecipeLayer]] = {}
    directories = {
        LayerOrigin.VOXMAKE_FILE: CONFIG_DIRECTORY / "recipes",
        LayerOrigin.USER_FILE: recipe_directory,
    }
    for origin, directory in directories.items():
        for path in sorted(directory.glob("[!.]*.yaml")) if directory else ():
            layers.setdefault(path.stem, []).append(_parse_layer(path.stem, read_yaml(path), origin))
    for name, content in site.recipes.items():
        layer = _parse_layer(name, content, LayerOrigin.SITE_CONFIG)
        if name not in layers and not layer.extends and "corpus" not in layer.settings:
            raise UserError(f"{format_unknown_name('recipe', name, layers)} A new recipe needs `extends`.")
        layers.setdefault(name, []).append(layer)
    return layers


def _parse_layer(name: str, content: NestedDict, origin: LayerOrigin) -> RecipeLayer:
    if name == "store":
        raise UserError("A recipe cannot be named 'store': results/store is reserved. Rename it.")
    recipe_keys = Recipe.get_serialized_names().values()
    valid_keys = ["extends", "by_language", "allow_unused", *recipe_keys]
    if unknown_keys := [key for key in content if key not in valid_keys]:
        raise UserError(f"Recipe {name}: {format_unknown_name('key', unknown_keys[0], valid_keys)}")
    settings = {key: value for key, value in content.items() if key in recipe_keys}
    directives = {key: value for key, value in content.items() if key not in recipe_keys}
    try:
        return RecipeLayer(origin=origin, settings=settings, **directives)
    except ValidationError as error:
        raise convert_validation_error(error, f"Recipe {name}") from None
