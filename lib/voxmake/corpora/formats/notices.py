"""Warnings about an input manifest that is still read."""

import logging
from functools import cache

from voxmake.utils.errors import make_printable

log = logging.getLogger(__name__)


@cache
def warn_once(message: str) -> None:
    """One process may parse a manifest several times, so a repeated `message` is dropped."""
    log.warning("%s", make_printable(message))
