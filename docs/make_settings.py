"""Prints docs/settings.md from the settings' types: ./run python docs/make_settings.py >docs/settings.md"""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from voxmake.config.base import Settings
from voxmake.config.cluster import ClusterSettings
from voxmake.config.recipe import Recipe
from voxmake.config.training import OptimizerSettings
from voxmake.evaluation.results.result import shown

INTRODUCTION = """\
<!-- Written by make_settings.py. Change the strings in lib/voxmake/config/ instead. -->
# Settings

These are the keys of a [recipe](recipes.md#your-own-recipe), beside `extends` and `by_language`, and of the
site's `cluster`. The value of a key marked † is no part of a result's identity: it steers how the work is
done, or names a file that is known by its content. The pipeline decodes in fp32."""
# Each heading, by the key that it comes before.
HEADINGS = {
    "languages": "Data",
    "model": "Model",
    "train": "Training",
    "train.augment.speeds": "Augmentation",
    "average.best": "Averaging",
    "lm.text": "Language models",
    "decode.search": "Decoding",
    "cluster.account": "Cluster",
}
HEADER = "| Key | Type | Default | Meaning |\n| --- | --- | --- | --- |"
WORDS = {int: "integer", float: "number", str: "text", bool: "boolean", NoneType: "`null`"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
FILLED_IN = "model.upstream.fetched"


def rows(kind: type[Settings], above: str = "") -> Iterator[tuple[str, str]]:
    meanings = _meanings(kind)
    for name, field in sorted(kind.model_fields.items(), key=lambda each: each[0] == "augment"):
        key, part = above + (field.alias or name), _part(field)
        if key == FILLED_IN:
            continue
        if part is OptimizerSettings and above != "train.":
            meanings[name], part = "As `train.optimizer`", None
        if name in meanings or not part:
            cells = (
                f"`{key}`{' †' * (name in kind.HASH_EXCLUDED)}",
                _type(field),
                _default(field),
                meanings.get(name, ""),
            )
            yield key, f"| {' | '.join(cells)} |"
        if part:
            yield from rows(part, f"{key}.")


def _meanings(kind: type[Settings]) -> dict[str, str]:
    """pydantic could gather these, but each job would then parse the source."""
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for base in reversed(kind.mro()[: kind.mro().index(Settings)])
        for field, below in pairwise(ast.parse(inspect.getsource(base)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _part(field: FieldInfo) -> type[Settings] | None:
    choices = get_args(field.annotation) if get_origin(field.annotation) is UnionType else [field.annotation]
    return next((each for each in choices if _is_settings(each)), None)


def _is_settings(kind: Any) -> bool:
    return not get_origin(kind) and isinstance(kind, type) and issubclass(kind, Settings)


def _type(field: FieldInfo) -> str:
    return "mapping" if _is_pairs(field.annotation) else _described(field.annotation, field.metadata)


def _is_pairs(kind: Any) -> bool:
    """Those that start with a name are written as a mapping."""
    first = get_args(kind)[0] if get_origin(kind) is tuple else None
    return get_origin(first) is tuple and "integer" not in _described(get_args(first)[0])


def _described(kind: Any, limits: Any = ()) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _described(parts[0], FieldInfo.from_annotation(kind).metadata)
    if origin is Literal:
        return ", ".join(f"`{each}`" for each in parts)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(map(_described, parts)))
    if origin is tuple:
        return f"[{_described(parts[0])}, …]" if ... in parts else f"[{'; '.join(map(_described, parts))}]"
    bounds = [
        f"{sign} {getattr(each, name):g}"
        for name, sign in BOUNDS.items()
        for each in limits
        if hasattr(each, name)
    ]
    return "mapping" if _is_settings(kind) else f"{WORDS[kind]} {', '.join(bounds)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, Settings) or _is_pairs(field.annotation):
        return ""
    return f"`{shown(field.default)}`"


def page() -> str:
    lines = [INTRODUCTION]
    for key, row in (*rows(Recipe), *rows(ClusterSettings, "cluster.")):
        lines += [f"\n## {HEADINGS[key]}\n\n{HEADER}", row] if key in HEADINGS else [row]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
