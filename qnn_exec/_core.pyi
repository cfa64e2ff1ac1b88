from collections.abc import Callable
from typing import Any, Self, final

from numpy.typing import NDArray

LOG_CALLBACK: int

@final
class Gate:
    can_wait: bool
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def call_when_free(self, work: Callable[[], object], /) -> None: ...

@final
class Call:
    def __new__(
        cls,
        execute: int,
        graph: int,
        tensors: int,
        owner: object,
        input_count: int,
        slots: tuple[tuple[str, tuple[int, ...], Any, dict[int, int] | None], ...],
        empty: Callable[[Any, Any], NDArray[Any]],
        view_of: Callable[[Any], NDArray[Any] | None],
        /,
    ) -> Self: ...
    def execute(self, profile: int = 0, /) -> int: ...
    def try_run(self, inputs: object, out: object, /) -> dict[str, NDArray[Any]] | int | None: ...

def claim_qnn() -> bool: ...
def take_log_line() -> tuple[int, bytes] | None: ...
def set_log_forwarder(function: Callable[[], object], /) -> None: ...
def load_quietly(path: bytes, /) -> int: ...
