"""Lets the pickles of earlier releases open: they name the private modules where their classes then were."""

import sys
from types import ModuleType

from ._model import builder, program

# Modules that had public classes, and are gone.
_OLD_MODULES = ("_errors", "_init_context", "_specs")


def install(package: ModuleType) -> None:
    for name in _OLD_MODULES:
        sys.modules.setdefault(f"{package.__name__}.{name}", package)
    sys.modules[f"{package.__name__}._builder"] = builder
    sys.modules[f"{package.__name__}._program"] = program
