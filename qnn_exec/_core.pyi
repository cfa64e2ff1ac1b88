from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeAlias, TypeVar, TypeVarTuple, final

from numpy.typing import NDArray

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_Report: TypeAlias = Callable[[int, int], object] | None
_Calls: TypeAlias = tuple[NpuCall | Callable[[], None], ...]

LOG_CALLBACK: int
PROFILE_CELL: int
POWER_CELL: int

@final
class Lock:
    can_wait: bool
    def call(self, work: Callable[[*_Arguments], _Result], /, *arguments: *_Arguments) -> _Result: ...
    def call_when_free(self, work: Callable[[], object], /) -> None: ...

library_lock: Lock

class Finalized:
    def _finalize(self) -> None: ...

@final
class Handles:
    context: int
    closed: bool
    registrations: Mapping[int, tuple[Any, Any, int]]
    def __new__(cls, api: int, lock: Lock, leader: Handles | None, /) -> Self: ...
    def load(
        self, backend: int, device: int, options: int, binary: int, nbytes: int, names: int, graphs: int, /
    ) -> tuple[int, str]: ...
    def unload(self) -> None: ...
    def close(self) -> None: ...
    def register(self, entries: tuple[tuple[int, Any, Any], ...], descriptors: int, allows_partial: bool, /) -> int: ...
    def deregister(self, addresses: list[int], /) -> None: ...
    def cell(self, position: int, destroy: int, /) -> tuple[int, bool]: ...
    def release_cell(self, position: int, /) -> int: ...

@final
class NpuCall:
    is_current: bool
    tensors: int
    def __new__(
        cls,
        handles: Handles,
        graph: int,
        tensors: int,
        owner: object,
        input_count: int,
        tensor_types: tuple[Any, ...],
        narrows_integers: bool,
        now: Callable[[], int],
        raise_failure: Callable[..., NoReturn],
        /,
    ) -> Self: ...
    def set_addresses(self, addresses: list[int], /) -> list[bool]: ...
    def execute(self, profile: int, /) -> None: ...

@final
class FastRun:
    def __new__(
        cls,
        call: NpuCall,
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

def run_bound(lock: Lock, calls: tuple[_Calls, ...], state: object, report: _Report, /) -> bool: ...
def append_slots(cache: object, capacity: int, count: int, table: bytes, /) -> None: ...
def end_run(state: object, append: Callable[[], None] | None, /) -> None: ...
def claim_qnn() -> bool: ...
def leak_if_forked(value: object, /) -> object: ...
def shut_down(close_contexts: Callable[[], object], /) -> None: ...
def take_log_line() -> tuple[int, bytes] | None: ...
def set_log_forwarder(function: Callable[[], object], /) -> None: ...
def load_quietly(path: bytes, /) -> int: ...
