"""The one place where QNN's log becomes Python's, and its codes become exceptions."""

import logging
from collections.abc import Iterable, Sequence

from .. import _core
from .._log import logger
from . import abi

_LEVELS = {1: logging.ERROR, 2: logging.WARNING, 3: logging.INFO}
# Logged as errors on every good compile, and when a host's library is asked whether it registers memory.
_HARMLESS = ("unexpected GraphHtpSettings", "QnnMem API is not supported", "Failed to register mem with error 0x3e8")
_LINES_IN_A_MESSAGE = 4

_CODE_NAMES = {
    1000: "not supported",
    1002: "memory allocation",
    1003: "system error",
    1004: "invalid argument",
    1006: "platform not supported",
    1007: "system communication",
    1008: "incompatible binaries",
    1009: "loading binaries",
    1010: "resource unavailable",
    1011: "fatal system communication",
    1100: "general error",
    3110: "op validation failure",
    4000: "backend cannot initialize",
    4003: "op not supported",
    4005: "op package not found",
    5000: "invalid context argument",
    5004: "binary version",
    5005: "create from binary",
    5008: "binary configuration",
    5010: "invalid context configuration",
    6000: "invalid graph argument",
    6001: "invalid graph handle",
    6002: "graph does not exist",
    6004: "invalid tensor",
    6005: "invalid op configuration",
    6007: "unconnected node",
    6021: "optimization failed",
    6022: "finalize failed",
    6033: "timed out",
    7003: "tensor already exists",
    7004: "invalid tensor parameter",
    7005: "unsupported tensor parameter",
    8000: "invalid memory argument",
    8001: "invalid memory handle",
    8002: "already registered",
    8003: "mapping failed",
    8004: "invalid memory shape",
    8005: "unsupported memory type",
    14001: "invalid device configuration",
    14002: "hardware unavailable",
}

# These say nothing about the call that met them.
_DSP_ADVICE = {
    abi.DSP_RESTARTED: "The DSP restarted and every handle is stale: close the context and load it again",
    abi.DSP_LOST: "The DSP restarted and QNN could not recover: start this process again, and if need be the board",
}

LogLine = tuple[int, str]  # a level of `logging`, and the text


class QnnError(RuntimeError):
    """A QNN call failed, or a QNN library could not be loaded.

    Attributes:
        call: The QNN function that failed, such as "graphExecute", or "" if no single call did.
        code: QNN's error code, or 0 if it gave none.
        log: The error lines that the backend logged.
    """

    def __init__(self, message: str, call: str = "", code: int = 0, log: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.call = call
        self.code = code
        self.log = tuple(log)

    @property
    def code_name(self) -> str:
        """The meaning of `code`, such as "mapping failed", or "" if there is no code."""
        return code_name(self.code) if self.code else ""


def code_name(code: int) -> str:
    return _CODE_NAMES.get(code, "unknown error")


def forward_log() -> list[LogLine]:
    """Pass the lines that QNN has logged on to `logging`, and return them."""
    lines = []
    while entry := _core.take_log_line():
        text = " ".join(entry[1].decode(errors="replace").split()).removeprefix("<E> ").removeprefix("<W> ")
        level = logging.DEBUG if text.startswith(_HARMLESS) else _LEVELS.get(entry[0], logging.DEBUG)
        lines.append((level, text))
        logger.log(level, "%s", text)
    return lines


_core.set_log_forwarder(forward_log)


def complaints(lines: Iterable[LogLine]) -> list[str]:
    """Return the distinct lines at error level."""
    return list(dict.fromkeys(text for level, text in lines if level >= logging.ERROR))


def failure(status: int, call: str, advice: str = "") -> QnnError:
    """Make the exception for a failed call, with what QNN logged."""
    code = status & 0xFFFF
    advice = _DSP_ADVICE.get(code, advice)
    log = complaints(forward_log())
    message = f"{call} failed with {code} ({code_name(code)})" + (f". {advice}" if advice else "")
    return QnnError("\n  QNN: ".join([message, *log[:_LINES_IN_A_MESSAGE]]), call, code, log)


def check(status: int, call: str, advice: str = "") -> None:
    if status:
        raise failure(status, call, advice)
    forward_log()


def warn_on_failure(status: int, call: str) -> None:
    """Log a failure during teardown, which must go on whatever happens."""
    if status:
        logger.warning("%s", failure(status, call))
