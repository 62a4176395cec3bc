"""Converts a stage's command-line arguments to the types that its `run` function declares."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import ArgsKwargs

from voxmake.config.base import STORED_CONTEXT


def call_stage(run: Callable[..., None], arguments: Mapping[str, Any]) -> None:
    """Validate `arguments` and call `run`. An omitted setting takes its baseline, not its default."""
    # `pydantic.validate_call` does the same, but accepts no validation context.
    adapter: TypeAdapter[None] = TypeAdapter(run)  # type: ignore[arg-type]
    adapter.validate_python(ArgsKwargs((), dict(arguments)), context=STORED_CONTEXT)
