"""The checks of `voxmake doctor`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    severity: Literal["ok", "note", "FAULT"]
    topic: str
    message: str  # for an error, it includes the fix
