"""A backend library, as it behaves on a device. `emulator.py` has what differs on a host."""

import dataclasses
from collections.abc import Callable
from typing import Any

import sharedmem as sm

from .. import _core
from .._log import warn_user
from .._model.binary_info import BinaryInfo
from .._storage.blob import Blob
from .._weak import WeakSet
from . import abi, fastrpc, socs
from .abi import Structs, ffi
from .compatibility import Npu
from .errors import QnnError, check, failure, forward_log, warn_on_failure
from .registrations import register, shared_tensor

# As a flag, its first byte is true. As a device's number, it names none.
_TRUE_OR_NO_DEVICE = 0x7FFFFF01


@dataclasses.dataclass
class Group:
    """Contexts that run one at a time. Given a size, they share a spill-fill buffer, which the first one owns."""

    lock: _core.Lock
    spill_fill_size: int = 0
    leader: _core.Handles | None = None
    priority: str | None = None


class Backend:
    """A backend library with its log and devices. QNN writes each handle into storage kept here, so none can leak."""

    is_emulated = False

    def __init__(self, path: str, api: Any) -> None:
        if api.core_version[0] != abi.CORE_API_MAJOR:
            raise QnnError(f"{path} has QNN API {api.core_version[0]}.x, and only {abi.CORE_API_MAJOR}.x is supported")
        self.path, self.api = path, api
        self.name = abi.text(api.name).partition("_")[0].lower()
        self.is_htp = bool(api.backend_id == abi.HTP_BACKEND_ID)
        build_id = ffi.new("char **")
        check(api.backendGetBuildId(build_id), "backendGetBuildId")
        self.version = abi.text(build_id[0])
        self._log, self._handle = ffi.new("handle *"), ffi.new("handle *")
        self._devices: dict[int, Any] = {}
        self._takes_handles: bool | None = None
        self.binaries: WeakSet[Any] = WeakSet()  # each LoadedBinary

    def start(self) -> None:
        """Create the log and the backend, unless they exist. Needs the library's lock."""
        advice = "Run `qnn-exec doctor`"
        if not self._log[0]:
            callback = ffi.cast("void *", _core.LOG_CALLBACK)
            check(self.api.logCreate(callback, abi.LOG_WARNINGS, self._log), "logCreate", advice)
        if not self.handle and (status := self.api.backendCreate(self._log[0], ffi.NULL, self._handle)):
            self._handle[0] = ffi.NULL
            check(status, "backendCreate", advice)

    def stop(self) -> None:
        for device in self._devices.values():
            if device[0]:
                warn_on_failure(self.api.deviceFree(device[0]), "deviceFree")
        if self.handle:
            warn_on_failure(self.api.backendFree(self.handle), "backendFree")
        if self._log[0]:
            self.api.logFree(self._log[0])

    @property
    def handle(self) -> Any:
        return self._handle[0]

    @property
    def log(self) -> Any:
        return self._log[0]

    @property
    def release(self) -> list[Any]:
        """The library's id and version, for cache keys."""
        return [self.api.backend_id, self.version]

    @property
    def description(self) -> str:
        """The library's name and version, for reports."""
        return f"{self.name} (QNN {self.version})"

    def can(self, capability: int) -> bool:
        return not self.api.propertyHasCapability(capability)

    @property
    def takes_handles(self) -> bool:
        """Whether the library registers memory."""
        # Not a cached_property, whose lock a forked child could inherit held.
        if self._takes_handles is None:
            self._takes_handles = self._probe_registration()
        return self._takes_handles

    def _probe_registration(self) -> bool:
        # Off a Snapdragon, even the on-device library denies the first capability, and nobody promises
        # that it changes its mind on one. So a backend that claims the second gets a trial.
        if self.can(abi.CAN_TAKE_HANDLES):
            return True
        if not self.can(abi.CAN_TAKE_CUSTOM_MEMORY):
            return False
        lock, tensor = self.new_group().lock, sm.Tensor(4, "uint8")
        return lock.call(self._registers, _core.Handles(abi.address(self.api), lock, None), tensor)

    def _registers(self, handles: _core.Handles, tensor: sm.Tensor) -> bool:
        try:
            status, _ = handles.load(abi.address(self.handle), abi.address(self.device(0)), 0, 0, 0, 0, 0)
            return not status and not register(handles, [shared_tensor(tensor.numpy())])
        finally:
            handles.close()

    def own_npu(self) -> Npu | None:
        """Return this device's NPU, if the library says."""
        info = ffi.new("platform_info **")
        if not self.is_htp or self.api.deviceGetPlatformInfo(self._log[0], info) or not info[0]:
            return None
        details = info[0].devices[0].details if info[0].device_count else None
        soc, vtcm = (details.soc, details.vtcm_mb) if details else (0, 0)
        self.api.deviceFreePlatformInfo(self._log[0], info[0])
        return Npu(soc, vtcm >> 20 or vtcm or socs.vtcm_mb(soc)) if soc else None

    def own_soc(self) -> int | None:
        return npu.soc if (npu := self.own_npu()) else None

    def target_soc(self, soc: str | int | None) -> int:
        """Return the SoC to compile for: the device's own, else `soc`, else the host's default."""
        own, wanted = self.own_soc(), None if soc is None else socs.number_of(soc)
        if own and wanted not in (None, own):
            warn_user(
                f"QNN on a device compiles only for its own SoC, so this is for the {socs.name_of(own)}. "
                f"To compile for {socs.name_of(wanted or own)}, use an x86-64 host"
            )
        elif not own and wanted and self.is_htp and not socs.find(wanted):
            self.device(wanted)  # Refuses an unknown number before a converter can blame the model.
        return own or wanted or socs.number_of(socs.HOST_DEFAULT)

    def device(self, soc: int) -> Any:
        """Return the device handle for an SoC's number; 0 leaves the choice to the library."""
        return _core.library_lock.call(self._device, soc if self.is_htp else 0)

    def _device(self, soc: int) -> Any:
        structs, handle = Structs(), self._devices.setdefault(soc, ffi.new("handle *"))
        if handle[0]:
            return handle[0]
        # Releases read the number at different offsets, and all accept it at both.
        choice = {"option": abi.HTP_SOC_OPTION, "soc_at_4": soc, "soc_at_8": soc}
        options = [structs.custom_option("htp_device_option", choice)] if soc else []
        if not self.is_htp or not fastrpc.wants_signed_domain():
            self._create_device(soc, structs.option_list(options), handle)
            return handle[0]
        # This option moves between releases too, but its two layouts overlap. A release that has the second
        # takes the first for a device that does not exist, and says so.
        signed = {"option": abi.HTP_SIGNED_DOMAIN_OPTION, "is_signed": _TRUE_OR_NO_DEVICE}
        first, second = (structs.custom_option(f"htp_domain_option_at_{offset}", signed) for offset in (4, 8))
        try:
            self._create_device(soc, structs.option_list([*options, first]), handle)
        except QnnError as error:
            if not any(str(_TRUE_OR_NO_DEVICE) in line for line in error.log):
                raise
        if not handle[0]:
            self._create_device(soc, structs.option_list([*options, second]), handle)
        return handle[0]

    def _create_device(self, soc: int, options: Any, handle: Any) -> None:
        if status := self.api.deviceCreate(self._log[0], options, handle):
            handle[0] = ffi.NULL
        if status and (self.is_htp or status != abi.NOT_SUPPORTED):
            raise failure(status, "deviceCreate", self._device_advice(soc))
        forward_log()

    def _device_advice(self, soc: int) -> str:
        if not soc or self.own_soc():
            return "QNN cannot reach the DSP: run `qnn-exec doctor`"
        if socs.find(soc):
            return f"QNN {self.version} may be too old for the {socs.name_of(soc)}: upgrade onnxruntime-qnn"
        return (
            f"QNN {self.version} knows no SoC number {soc}. Its numbers are not the kernel's soc_id: "
            "give the SoC's name, such as SM8750 (docs/reference/socs.md lists them)"
        )

    def new_group(self, spill_fill_size: int = 0) -> Group:
        return Group(_core.Lock(), spill_fill_size)

    def device_for(self, info: BinaryInfo) -> Any:
        """Prepare to load a binary, and return the device to load it on. Needs the context's lock."""
        return self.device(0)

    def loadable(self, binary: Blob, info: BinaryInfo) -> Blob:
        """Return the binary to load in order to run this one's graphs."""
        return binary

    def with_shared_weights(self, binary: Blob, compile_unshared: Callable[[], Blob], cache: bool) -> Blob:
        """Return a binary that was just compiled to share weights, with whatever this backend needs to load it."""
        return binary
