"""A set of weak references."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Member = TypeVar("Member")


class WeakSet(Generic[Member]):
    """A weak set that, unlike `weakref.WeakSet`, runs no Python code when a member dies, so no Ctrl-C is lost there."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[Member]] = set()

    def add(self, member: Member) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def __iter__(self) -> Iterator[Member]:
        return (member for reference in self._references.copy() if (member := reference()) is not None)
