"""The base class of all settings, and the hash that names stored results."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from voxmake.config.baselines import BASELINES, NO_BASELINE
from voxmake.utils.errors import UserError, format_unknown_name

UnitInterval = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]

# The validation context for settings that voxmake wrote: a missing key takes its baseline, not its default.
STORED_CONTEXT = {"is_stored": True}


class Settings(BaseModel):
    """Hashed and stored relative to `baselines.py`, so that defaults and field names are free to change.

    A field's serialized name is its alias, if it has one: to rename a field, give it `Field(alias=...)`.
    The string below a field is its line in docs/settings.md, which docs/make_settings.py writes.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    # Fields that no hash includes, as they do not change the result. They need no baseline.
    HASH_EXCLUDED: ClassVar[frozenset[str]] = frozenset()
    # Appended to the error for an unknown key.
    UNKNOWN_KEY_HINT: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _prepare_input(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        names = cls.get_serialized_names()
        if unknown_keys := [key for key in values if key not in names and key not in names.values()]:
            errors = [format_unknown_name("key", str(key), names.values()) for key in unknown_keys]
            raise ValueError(" ".join([*errors, cls.UNKNOWN_KEY_HINT]).rstrip())
        return cls._get_baselines() | values if info.context == STORED_CONTEXT else values

    @classmethod
    @cache
    def get_serialized_names(cls) -> dict[str, str]:
        """Map each field's Python name to its key in recipes, stored files and hashes."""
        return {name: field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    @cache
    def _get_baselines(cls) -> dict[str, Any]:
        """Return the baselines by serialized name. A setting that has none is always hashed."""
        section = BASELINES.get(cls.__name__, {})
        return {
            key: section[key]
            for key in cls.get_serialized_names().values()
            if section.get(key, NO_BASELINE) is not NO_BASELINE
        }

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, which use serialized names. Each missing key takes its baseline."""
        return cls.model_validate(values, context=STORED_CONTEXT)

    @classmethod
    def from_baselines(cls, **overrides: Any) -> Self:
        """Build settings that no hash covers, and that a changed default therefore must not affect."""
        return cls.from_stored(overrides)

    def to_hash_dict(self) -> dict[str, Any]:
        """Return what a hash covers: each setting not at its baseline and not in `HASH_EXCLUDED`."""
        return self._omit_baselines(self.model_dump(mode="json"), include_unhashed=False)

    def to_stored(self) -> dict[str, Any]:
        """Return the shortest values from which `from_stored` restores these settings under any defaults."""
        return self._omit_baselines(self.model_dump(mode="json"), include_unhashed=True)

    def _omit_baselines(self, values: dict[str, Any], include_unhashed: bool) -> dict[str, Any]:
        baselines, changed = self._get_baselines(), {}
        for name, key in self.get_serialized_names().items():
            if name in self.HASH_EXCLUDED and not include_unhashed:
                continue
            value, field_value = values[key], getattr(self, name)
            if isinstance(value, dict) and isinstance(field_value, Settings):
                value = field_value._omit_baselines(value, include_unhashed)
            if value != baselines.get(key, NO_BASELINE):
                changed[key] = value
        return changed

    def to_full_dict(self) -> dict[str, Any]:
        """Return every setting that is not in `HASH_EXCLUDED`, including those at their baselines."""
        return self.model_dump(mode="json", exclude=self._get_unhashed_fields())

    def _get_unhashed_fields(self) -> dict[str, Any]:
        """Return the `HASH_EXCLUDED` fields at every depth, in the form of pydantic's `exclude`."""
        nested = {name: value._get_unhashed_fields() for name, value in self if isinstance(value, Settings)}
        return nested | dict.fromkeys(self.HASH_EXCLUDED, True)


def convert_to_pairs(value: Any) -> Any:
    """Convert a mapping to hashable pairs, without the keys that a later recipe layer has set to null."""
    if not isinstance(value, dict):
        return value
    return [(key, item) for key, item in value.items() if item is not None]


def compute_hash(*values: object) -> str:
    """Return a hash of 16 hex digits. `values` are JSON-serializable, and may contain `Settings`."""
    text = json.dumps(values, sort_keys=True, default=Settings.to_hash_dict)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def convert_validation_error(error: ValidationError, location: str) -> UserError:
    """Return an error with one line for each invalid setting. Each line starts with `location`."""
    lines = []
    for details in error.errors():
        if details["type"] == "value_error":
            message = details["msg"].removeprefix("Value error, ")
        elif details["type"] == "missing":
            message = "This setting is required."
        else:
            message = f"{details['msg']}, not {details['input']!r}."
        key = ".".join(map(str, details["loc"]))
        lines.append(f"{location}, {key}: {message}" if key else f"{location}: {message}")
    return UserError("\n".join(lines))
