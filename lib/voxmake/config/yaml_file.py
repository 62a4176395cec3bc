"""Reads a YAML file of settings."""

from pathlib import Path
from typing import Any

import yaml

from voxmake.utils.errors import UserError


class _UniqueKeyLoader(yaml.CSafeLoader):
    """PyYAML lets a duplicate key silently replace the first, which loses settings."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key_node, _ in node.value:
            key = str(key_node.value)
            if key in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"The key '{key}' appears twice. Merge the two", problem_mark=key_node.start_mark
                )
            seen_keys.add(key)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the file's top-level mapping, or raise `UserError`. An empty file gives an empty mapping."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _UniqueKeyLoader) or {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain `key: value` lines.")
    return content
