from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeAlias, TypeVar, TypeVarTuple, final

from numpy.typing import NDArray

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_Report: TypeAlias = Callable[[int, int], object] | None

LOG_CALLBACK: int
PROFILE_CELL: int
POWER_CELL: int

@final
class Gate:
    can_wait: bool
    def call(self, work: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments) -> _Result: ...
    def call_when_free(self, work: Callable[[], object], /) -> None: ...

library_gate: Gate

class Finalized:
    def _finalize(self) -> None: ...

@final
class Context:
    handle: int
    closed: bool
    registrations: Mapping[int, tuple[Any, Any, int]]
    def __new__(cls, api: int, gate: Gate, leader: Context | None, /) -> Self: ...
    def load(
        self, backend: int, device: int, options: int, binary: int, nbytes: int, names: int, graphs: int, /
    ) -> tuple[int, str]: ...
    def unload(self) -> None: ...
    def close(self) -> None: ...
    def register(self, places: tuple[tuple[int, Any, Any], ...], descriptors: int, keeps_the_rest: bool, /) -> int: ...
    def deregister(self, addresses: list[int], /) -> None: ...
    def cell(self, position: int, destroy: int, /) -> tuple[int, bool]: ...
    def release_cell(self, position: int, /) -> int: ...

@final
class Call:
    is_current: bool
    def __new__(
        cls,
        context: Context,
        graph: int,
        tensors: int,
        owner: object,
        input_count: int,
        forms: tuple[Any, ...],
        narrows_integers: bool,
        now: Callable[[], int],
        raise_failure: Callable[..., NoReturn],
        /,
    ) -> Self: ...
    def point_at(self, addresses: list[int], /) -> list[bool]: ...
    def execute(self, profile: int, /) -> None: ...

Step: TypeAlias = Call | tuple[Callable[[], object], Callable[[RuntimeError], NoReturn]]

@final
class BoundRun:
    def __new__(cls, gate: Gate, sides: tuple[tuple[Step, ...], ...], state: object, /) -> Self: ...
    def run(self, report: _Report, /) -> bool: ...

@final
class FastRun:
    def __new__(
        cls,
        call: Call,
        specs: tuple[tuple[str, tuple[int, ...], Any, Callable[[], NDArray[Any]]], ...],
        input_count: int,
        spec_of_port: tuple[int, ...],
        takes_handles: bool,
        view_of: Callable[[Any], NDArray[Any] | None],
        block_around: Callable[[NDArray[Any], object], object],
        lease_type: type,
        /,
    ) -> Self: ...
    def try_run(
        self, inputs: object, out: object, needs_shared: bool, in_place: bool, report: _Report, /
    ) -> dict[str, NDArray[Any]] | None: ...

def claim_qnn() -> bool: ...
def keep_from_children(value: object, /) -> object: ...
def shut_down(close_contexts: Callable[[], object], /) -> None: ...
def take_log_line() -> tuple[int, bytes] | None: ...
def set_log_forwarder(function: Callable[[], object], /) -> None: ...
def load_quietly(path: bytes, /) -> int: ...
