"""The numbers of QNN's C interface that we use, and helpers for its structs (_native/declarations.cdef)."""

from typing import Any

from .._declarations import ffi as ffi

CORE_API_MAJOR = 2
HTP_BACKEND_ID = 6

INPUT, OUTPUT, INTERMEDIATE, STATIC, ABSENT = 0, 1, 3, 4, 5
RAW_MEMORY, HANDLE_MEMORY = 0, 1
DENSE_LAYOUT, NATIVE_LAYOUT = 0, 8
CUSTOM_DESCRIPTOR, HTP_SHARED_BUFFER = 2, 1

DEFINED, UNDEFINED = 1, 0x7FFFFFFF
WHOLE, BY_AXIS, NARROW, NARROW_BY_AXIS = 0, 1, 2, 3

CAN_ENABLE_GRAPHS, CAN_TAKE_HANDLES, CAN_TAKE_CUSTOM_MEMORY = 206, 502, 1103

CUSTOM_OPTION, ENABLE_GRAPHS_OPTION = 0, 5
PRIORITY_OPTION = 1
HTP_SOC_OPTION, HTP_SIGNED_DOMAIN_OPTION = 0, 2
HTP_WEIGHT_SHARING_OPTION, HTP_GROUP_OPTION = 1, 2
HTP_OPTIMIZATION_OPTION, HTP_VTCM_OPTION = 1, 3
HTP_FINALIZE_LEVEL = 3

LOG_WARNINGS, LOG_INFO = 2, 3
BASIC_PROFILE, MICROSECONDS = 1, 1

NOT_SUPPORTED, OUT_OF_MEMORY, DSP_RESTARTED, BAD_CONTEXT_OPTION, MAPPING_FAILED = 1000, 1002, 1007, 5010, 8003
DSP_LOST = 1011


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Structs:
    """Makes structs and keeps them alive, with all that they point to, for as long as it lives itself."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def keep(self, value: Any) -> Any:
        self._alive.append(value)
        return value

    def new(self, c_type: str, contents: Any = None) -> Any:
        return self.keep(ffi.new(c_type, contents))

    def string(self, value: str) -> Any:
        return self.new("char[]", value.encode())

    def custom_option(self, c_type: str, contents: dict[str, Any]) -> Any:
        return self.new("config *", {"option": CUSTOM_OPTION, "value": self.new(f"{c_type} *", contents)})

    def option_list(self, options: list[Any]) -> Any:
        return self.new("config *[]", [*options, ffi.NULL]) if options else ffi.NULL
