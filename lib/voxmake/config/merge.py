"""Merges nested dictionaries of settings."""

from collections.abc import Collection
from typing import Any

NestedDict = dict[str, Any]


def merge_nested(base: NestedDict, overrides: NestedDict, protected_keys: Collection[str] = ()) -> NestedDict:
    """Return `base` updated with `overrides`, recursively where both have a dictionary. Neither is modified.

    `protected_keys` are dotted keys, such as "train.optimizer.lr", that keep their values from `base`.
    """

    def merge(base_section: NestedDict, override_section: NestedDict, prefix: str) -> NestedDict:
        merged = dict(base_section)
        for key, value in override_section.items():
            if isinstance(value, dict) and isinstance(base_section.get(key), dict):
                merged[key] = merge(base_section[key], value, f"{prefix}{key}.")
            elif f"{prefix}{key}" not in protected_keys:
                merged[key] = value
        return merged

    return merge(base, overrides, "")
