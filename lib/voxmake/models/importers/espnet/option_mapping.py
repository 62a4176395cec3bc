"""Table-driven translation between the sections of an ESPnet config and voxmake's settings."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from voxmake.utils.errors import UserError


class Option(NamedTuple):
    """How to treat one option of an ESPnet config."""

    default: Any  # ESPnet's, for a config that omits the option
    setting: str | None = None  # the voxmake setting that receives the value
    allowed: tuple[Any, ...] | Mapping[Any, Any] | None = None  # a mapping also translates the value


def require_value(default: Any, *allowed: Any) -> Option:
    """Describe an option that maps to no setting, and must be one of `allowed`, or else its `default`."""
    return Option(default, None, allowed or (default,))


# An option that affects only training or speed.
IGNORED = Option(None)


class ConfigReader:
    """Translates sections of `config`, and collects the unsupported options so that one error lists them.

    Args:
        config: The parsed config.yaml.
        location: The config's path, for error messages.
    """

    def __init__(self, config: Mapping[str, Any], location: Path | str) -> None:
        self.config = config
        self.location = location
        self.unsupported: list[str] = []

    def check_top_level(self, options: Mapping[str, Option]) -> None:
        """Check the top-level keys in `options`. The other top-level keys configure training."""
        values = {key: self.config[key] for key in options if key in self.config}
        self.translate_values(values, options)

    def read_section(self, name: str, options: Mapping[str, Option]) -> dict[str, Any]:
        """Return the settings for the section `name`. Any key outside `options` is unsupported."""
        values = self.config.get(name) or {}
        if not isinstance(values, dict):
            raise UserError(f"{self.location}: {name} must hold `key: value` lines.")
        return self.translate_values(values, options, prefix=f"{name}.")

    def translate_values(
        self, values: Mapping[str, Any], options: Mapping[str, Option], prefix: str = ""
    ) -> dict[str, Any]:
        """Return the settings for `values`. `prefix` precedes their keys in error messages."""
        self.unsupported += [f"{prefix}{key}" for key in values if key not in options]
        settings = {}
        for key, option in options.items():
            value = values.get(key, option.default)
            if option.allowed is not None and value not in list(option.allowed):
                suffix = "" if key in values else " (its default)"
                self.unsupported.append(f"{prefix}{key}: {reprlib.repr(value)}{suffix}")
            elif option.setting and isinstance(option.allowed, Mapping):
                settings[option.setting] = option.allowed[value]
            elif option.setting:
                settings[option.setting] = value
        return settings

    def raise_if_unsupported(self) -> None:
        if self.unsupported:
            options = "; ".join(self.unsupported)
            raise UserError(f"{self.location} uses options that voxmake does not implement: {options}.")


def build_section(settings: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    """The inverse of `ConfigReader.read_section`. It omits required values that are ESPnet's defaults."""
    section = {}
    for key, (default, setting, allowed) in options.items():
        if setting and isinstance(allowed, Mapping):
            section[key] = next(name for name, value in allowed.items() if value == settings[setting])
        elif setting:
            section[key] = settings[setting]
        elif allowed and default not in allowed:
            section[key] = next(iter(allowed))
    return section
