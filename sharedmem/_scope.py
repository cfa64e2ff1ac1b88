"""Context managers that Ctrl-C cannot leave half entered."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, ParamSpec, TypeVar

from . import _core

Entered = TypeVar("Entered")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Scope(_core.ScopeBase, Generic[Entered]):
    """A `with` block or a decorator, whose `__enter__` and `__exit__` are in C.

    `_close` also follows an `_open` that was cut short, and is called again if it is interrupted itself.
    So it must cope with any part of either having been done.
    """

    if TYPE_CHECKING:

        def __enter__(self) -> Entered: ...

    def _open(self) -> Entered:
        raise NotImplementedError

    def _close(self) -> None:
        raise NotImplementedError

    def _reopen(self) -> Entered:
        raise RuntimeError("this context manager is in use already: make a new one for each `with`")

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def inside(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            with self._another():
                return function(*arguments, **keywords)

        return inside

    def _another(self) -> "Scope[Entered]":
        return type(self)()
