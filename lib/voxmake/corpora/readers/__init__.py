"""The values of `corpus.reader`. Each module in this package defines one reader, named after the module."""

import importlib
import inspect
import pkgutil
from typing import NamedTuple

from voxmake.corpora.reader import Reader
from voxmake.utils.errors import UserError


class CustomReaderInfo(NamedTuple):
    """The metadata of a reader whose splits are input manifests, with the meanings that `Reader` gives."""

    credit: str = ""
    how_to_get: str = ""


def _load_reader(name: str) -> Reader:
    """A reader may subclass another, from the same module or from any other."""
    module = importlib.import_module(f"{__name__}.{name}")
    classes = {
        member
        for _, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Reader) and member.__module__ == module.__name__
    }
    base_classes = {base for member in classes for base in member.__mro__[1:]}
    reader_classes = list(classes - base_classes)
    if len(reader_classes) != 1:
        raise UserError(
            f"{module.__file__} defines {len(reader_classes)} readers. Give each reader its own module, "
            "and start the name of any other module with an underscore."
        )
    return reader_classes[0]()


READERS = {
    module.name: _load_reader(module.name)
    for module in pkgutil.iter_modules(__path__)
    if module.name[0] != "_"
}

CUSTOM_READERS = {
    "listed": CustomReaderInfo(),
    "owsm": CustomReaderInfo(
        "OWSM's mixture of corpora, each under its own licence. Cite Peng et al., 2024, arXiv:2402.12654.",
        "It is the dump/raw directory that ESPnet's egs2/owsm_v3.1/s2t1 prepares.",
    ),
}
