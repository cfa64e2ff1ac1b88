"""A pickle names the module of each class in it. These keep stored ones opening wherever the classes move."""

import sys
from types import ModuleType

from sharedmem._exports import publish

from ._model import builder, program

# Where release 0.1 had public classes.
_OLD_MODULES = ("_errors", "_init_context", "_specs")


def install(package: ModuleType) -> None:
    for name in _OLD_MODULES:
        sys.modules.setdefault(f"{package.__name__}.{name}", package)
    sys.modules[f"{package.__name__}._builder"] = builder
    sys.modules[f"{package.__name__}._program"] = program
    publish(package)
