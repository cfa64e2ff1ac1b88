"""Context managers that Ctrl-C cannot leave half entered."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, ParamSpec, TypeVar

from . import _core

Entered = TypeVar("Entered")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class ContextManager(_core.ContextManagerBase, Generic[Entered]):
    """A context manager that also works as a decorator. An interrupt cannot leave it half entered.

    `numpy_allocator`, `torch_allocator`, `no_copies` and `Buffer.cpu_access` return one. Make a new one for each
    `with` block: entering one that is open is a `RuntimeError`.
    """

    if TYPE_CHECKING:

        def __enter__(self) -> Entered: ...

    def _open(self) -> Entered:
        raise NotImplementedError

    def _close(self) -> None:
        """Undo `_open`, which may have been cut short. If this is interrupted itself, it is called again."""
        raise NotImplementedError

    def _reopen(self) -> Entered:
        raise RuntimeError("this context manager is in use already: make a new one for each `with`")

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Wrap a function so that each call runs inside a new context manager like this one."""

        @functools.wraps(function)
        def inside(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            with self._clone():
                return function(*arguments, **keywords)

        return inside

    def _clone(self) -> "ContextManager[Entered]":
        return type(self)()
