"""A backend library, started once and kept until exit."""

import contextlib
import functools
import os
import platform
import threading
from collections.abc import Iterator
from typing import Any

from . import _abi, _core, _libraries, _soc
from ._abi import Structs, ffi
from ._errors import QnnError, check, warn_on_failure
from ._registry import accepts_registration

# Held while backends, devices and contexts are made or freed. A context's gate is taken before it.
lock = threading.RLock()
_started: dict[str, "Backend"] = {}
_is_exiting = False


class Backend:
    def __init__(self, path: str) -> None:
        self.path = path
        self.api = api = _libraries.interface(path, "backend_interface", "QnnInterface_getProviders")
        if api.core_version[0] != _abi.CORE_API_MAJOR:
            raise QnnError(f"{path} has QNN API {api.core_version[0]}.x, and only {_abi.CORE_API_MAJOR}.x is supported")
        self.name = _abi.text(api.name).partition("_")[0].lower()
        self.is_htp = bool(api.backend_id == _abi.HTP_BACKEND_ID)
        build_id = ffi.new("char **")
        check(api.backendGetBuildId(build_id), "backendGetBuildId")
        self.version = _abi.text(build_id[0])

        self._devices: dict[int, Any] = {}
        log, handle = ffi.new("handle *"), ffi.new("handle *")
        check(
            api.logCreate(ffi.cast("void *", _core.LOG_CALLBACK), _abi.LOG_WARNINGS, log),
            "logCreate",
            "Run `qnn-exec doctor`",
        )
        try:
            check(api.backendCreate(log[0], ffi.NULL, handle), "backendCreate", "Run `qnn-exec doctor`")
        except QnnError:
            api.logFree(log[0])
            raise
        self._log, self.handle = log[0], handle[0]

    def can(self, capability: int) -> bool:
        return not self.api.propertyHasCapability(capability)

    @functools.cached_property
    def takes_handles(self) -> bool:
        # Off a Snapdragon, even the on-device library denies the first capability, and nobody promises
        # that it changes its mind on one. So a backend that claims the second gets a trial.
        return self.can(_abi.CAN_TAKE_HANDLES) or (self.can(_abi.CAN_TAKE_CUSTOM_MEMORY) and self._passes_trial())

    def _passes_trial(self) -> bool:
        context = ffi.new("handle *")
        with starting_something():
            if self.api.contextCreate(self.handle, self.device(0), ffi.NULL, context):
                return False
            try:
                return accepts_registration(self.api, context)
            finally:
                warn_on_failure(self.api.contextFree(context[0], ffi.NULL), "contextFree")

    @property
    def is_emulated(self) -> bool:
        return self.is_htp and platform.machine() != "aarch64"

    @property
    def description(self) -> str:
        """What reports say about where they were made."""
        caveat = ""
        if self.name == "sim":
            caveat = (
                ": a simulation of registration around the real HTP library; its timings say nothing about a device"
            )
        elif self.is_emulated:
            caveat = ": the NPU is emulated on this host; its timings say nothing about a device"
        return f"{self.name} (QNN {self.version}){caveat}"

    def own_soc(self) -> int | None:
        """This device's SoC. None on a host, whose library makes one up."""
        info = ffi.new("platform_info **")
        if not self.is_htp or self.is_emulated or self.api.deviceGetPlatformInfo(self._log, info) or not info[0]:
            return None
        details = info[0].devices[0].details if info[0].device_count else None
        soc = details.soc if details else 0
        self.api.deviceFreePlatformInfo(self._log, info[0])
        return soc or None

    def target_soc(self, soc: str | int | None) -> int:
        if soc is not None:
            return _soc.number_of(soc)
        return self.own_soc() or _soc.number_of(_soc.HOST_DEFAULT)

    def device(self, soc: int) -> Any:
        """The device handle for an SoC's number; 0 leaves the choice to the library."""
        soc = soc if self.is_htp else 0
        with lock:
            if soc not in self._devices:
                structs, handle = Structs(), ffi.new("handle *")
                # Releases read the number at different offsets, and all accept it at both.
                choice = {"option": _abi.HTP_SOC_OPTION, "soc_at_4": soc, "soc_at_8": soc}
                options = [structs.custom_option("htp_device_option", choice)] if soc else []
                status = self.api.deviceCreate(self._log, structs.option_list(options), handle)
                if status != _abi.NOT_SUPPORTED or self.is_htp:
                    advice = f"QNN {self.version} may not know SoC {_soc.name_of(soc)}. " if soc else ""
                    check(status, "deviceCreate", advice + "Run `qnn-exec doctor`")
                self._devices[soc] = handle[0]
            return self._devices[soc]

    def _stop(self) -> None:
        for device in filter(None, self._devices.values()):
            warn_on_failure(self.api.deviceFree(device), "deviceFree")
        warn_on_failure(self.api.backendFree(self.handle), "backendFree")
        self.api.logFree(self._log)


@contextlib.contextmanager
def starting_something() -> Iterator[None]:
    """The lock, refused once exit has begun: a daemon thread must not be inside QNN when it is torn down."""
    with lock:
        if _is_exiting:
            raise RuntimeError("QNN has been shut down, because the interpreter is exiting")
        yield


def begin_exit() -> None:
    global _is_exiting
    with lock:
        _is_exiting = True


def get(backend: str | os.PathLike[str]) -> Backend:
    path = _libraries.find_backend(backend)
    # Before the lock, which a forked child may have inherited held.
    _libraries.refuse_if_forked()
    with starting_something():
        if path not in _started:
            _started[path] = Backend(path)
        return _started[path]


def stop_all() -> None:
    with lock:
        while _started:
            _started.popitem()[1]._stop()
