"""Shows public classes under their package's name, wherever they are or were defined."""

import sys
from collections.abc import Iterable
from typing import Any, Self


class _PackageName(str):
    """A `__module__` that reads as the package, and is the defining module's key in `sys.modules`.

    Pickles, tracebacks and signatures use its text, so they name nothing private. `inspect.getsource` and
    `typing.get_type_hints` look it up, and with a plain string they would search the package's `__init__.py`.
    """

    _defined_in: str

    def __new__(cls, package: str, defined_in: str) -> Self:
        self = super().__new__(cls, package)
        self._defined_in = defined_in
        return self

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self._defined_in)

    def __hash__(self) -> int:
        return hash(self._defined_in)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def publish(package_name: str, former_modules: Iterable[str]) -> None:
    """Make the package the `__module__` of each class in its `__all__`.

    It also stands in for its `former_modules`, in which the pickles of earlier releases look for those classes.
    """
    package = sys.modules[package_name]
    sys.modules.update({f"{package_name}.{former}": package for former in former_modules})
    for name in package.__all__:
        public: Any = getattr(package, name)
        if isinstance(public, type) and public.__module__ != package_name and type(public.__module__) is str:
            # From Python 3.13, inspect needs this line number, and assigning the module deletes it.
            first_line = vars(public).get("__firstlineno__")
            public.__module__ = _PackageName(package_name, public.__module__)
            if first_line is not None:
                public.__firstlineno__ = first_line  # type: ignore[attr-defined]
