"""Showing public classes under their package's name, wherever they are defined."""

from types import ModuleType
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


def publish(package: ModuleType) -> None:
    """Make the package the `__module__` of each class in its `__all__`."""
    for name in package.__all__:
        public: Any = getattr(package, name)
        if isinstance(public, type) and public.__module__ != package.__name__ and type(public.__module__) is str:
            # From Python 3.13, inspect needs this line number, and assigning the module deletes it.
            first_line = vars(public).get("__firstlineno__")
            public.__module__ = _PackageName(package.__name__, public.__module__)
            if first_line is not None:
                public.__firstlineno__ = first_line  # type: ignore[attr-defined]
