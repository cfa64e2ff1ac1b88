"""Keeps Python's locks usable across a fork. The pool's part is in _native/pool/forks.c."""

import weakref
from _thread import RLock  # threading has the same, and takes longer to import than any file here.
from collections.abc import Callable

from . import _core
from ._os import system

# Held while the library starts. A fork waits for it: a child would wait for ever for the imports made under it.
start_up_lock = RLock()

# Not a WeakSet, whose callback is Python code, and would swallow an interrupt that fell inside it.
_owners: "set[weakref.ref[LockOwner]]" = set()


class LockOwner:
    """An object with a `_lock`, which a forked child replaces because the thread that held it does not exist there.

    The lock is reentrant, since a collection or a signal's handler can run any code in the middle of other code.
    """

    def __init__(self) -> None:
        self._lock = RLock()
        _owners.add(weakref.ref(self, _owners.discard))


def in_child(callback: Callable[[], object]) -> None:
    system.register_at_fork(after_in_child=callback)


def _renew_locks() -> None:
    for reference in list(_owners):
        if (owner := reference()) is not None:
            owner._lock = RLock()


in_child(_renew_locks)
# The fork itself would wait for the same calls, but with the GIL held.
system.register_at_fork(before=_core.await_providers)
system.register_at_fork(
    before=start_up_lock.acquire, after_in_parent=start_up_lock.release, after_in_child=start_up_lock.release
)
