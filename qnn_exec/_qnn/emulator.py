"""Everything that is peculiar to the HTP library on a host, where it emulates the NPU. A device never imports this.

It has one VTCM. So all its contexts share a lock, and loading a model for another VTCM size or HTP version frees
it under the others: they are unloaded first, and load again at their next use.

It writes binaries with shared weights but cannot load them, and some releases crash when they try. So it runs
the same graphs, compiled again without sharing.
"""

from collections.abc import Callable
from typing import Any

from .. import _core
from .._model.binary_info import BinaryInfo
from .._storage.blob import Blob
from .._storage.cache import cached, look_up
from .._weak import WeakSet
from . import socs
from .backend import Backend, Group
from .errors import QnnError
from .system import read_info

# sim wraps the library that htp is, so these span backends.
_lock = _core.Lock()
_emulators: WeakSet[Backend] = WeakSet()


class _WithUnshared(Blob):
    def __init__(self, binary: Blob, unshared: Blob) -> None:
        vars(self).update(vars(binary))
        self.unshared = unshared


def _hardware(info: BinaryInfo) -> tuple[int, set[int | None]]:
    """Return the HTP version and the VTCM sizes that a binary runs on. An unknown SoC is like no other."""
    soc = socs.find(info.soc)
    return soc.htp if soc else -info.soc, {graph.vtcm_mb for graph in info.graphs.values()}


class Emulator(Backend):
    is_emulated = True

    def __init__(self, path: str, api: Any) -> None:
        super().__init__(path, api)
        _emulators.add(self)

    @property
    def description(self) -> str:
        if self.name == "sim":
            what = "a simulation of registration around the real HTP library"
        else:
            what = "the NPU is emulated on this host"
        return f"{super().description}: {what}; its timings say nothing about a device"

    def own_npu(self) -> None:
        return None  # The library would make one up.

    def new_group(self, spill_fill_size: int = 0) -> Group:
        return Group(_lock, spill_fill_size)

    def device_for(self, info: BinaryInfo) -> Any:
        hardware = _hardware(info)
        for loaded in (loaded for emulator in _emulators for loaded in emulator.binaries):
            if _hardware(loaded.info) != hardware:
                loaded.handles.unload()
        return self.device(info.soc)

    def _unshared_key(self, binary: Blob) -> list[Any]:
        # Without our own version: a saved binary must find this entry after an upgrade. Stored keys say "twin".
        return ["twin", binary.signature, *self.release]

    def loadable(self, binary: Blob, info: BinaryInfo) -> Blob:
        if not info.shares_weights:
            return binary
        if unshared := binary.unshared if isinstance(binary, _WithUnshared) else look_up(self._unshared_key(binary)):
            return unshared
        raise QnnError(
            f"{binary.label} shares weights between its graphs, which QNN can only load on a device. "
            "On this host, compile its program or its OnnxModels, or make it without sharing (weight_sharing=False)",
            "contextCreateFromBinary",
        )

    def with_shared_weights(self, binary: Blob, compile_unshared: Callable[[], Blob], cache: bool) -> Blob:
        if not read_info(binary, self.path).shares_weights:
            return binary
        return _WithUnshared(
            binary, cached(self._unshared_key(binary), compile_unshared) if cache else compile_unshared()
        )
