"""Avoids garbage collection work during a command's start and exit."""

import gc
import importlib
from types import ModuleType


def import_and_freeze_gc(module_name: str) -> ModuleType:
    """Import a module with the collector disabled: modules live until exit, so scanning them wastes time.

    All existing objects are then excluded from collection, so only commands may call this, not library code.
    """
    gc.disable()
    try:
        return importlib.import_module(module_name)
    finally:
        gc.freeze()
        gc.enable()
