"""Votes for the HTP's clocks."""

from typing import Any, NamedTuple

from ._abi import ffi
from ._backend import Backend
from ._errors import QnnError, check

_DCVS_OPTION = 1
_ADJUST, _SAVE_POWER, _PERFORM = 0x1, 0x4, 0x10


class _Vote(NamedTuple):
    voltage_corner: int
    scales_by_load: bool
    power_mode: int
    sleep_latency_us: int


_VOTES = {
    "burst": _Vote(0xA0, False, _PERFORM, 40),
    "high_performance": _Vote(0x80, False, _PERFORM, 100),
    "balanced": _Vote(0x70, True, _ADJUST, 1000),
    "power_saver": _Vote(0x40, True, _SAVE_POWER, 1000),
}
MODES = (*_VOTES, "default")


class PowerClient:
    """One context's vote. It lasts until it is replaced or withdrawn."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: Any = None
        self._id = 0

    def vote(self, mode: str) -> None:
        if mode == "default":
            self.withdraw()
            return
        if not self._backend.is_htp:
            raise QnnError(f"the {self._backend.name} backend has no performance modes")
        if self._calls is None:
            calls, client = ffi.new("htp_infrastructure **"), ffi.new("uint32_t *")
            check(self._backend.api.deviceGetInfrastructure(calls), "deviceGetInfrastructure")
            check(calls[0].create_client(0, 0, client), "createPowerConfigId")
            self._calls, self._id = calls[0], client[0]
        vote, option = _VOTES[mode], ffi.new("htp_power_option *")
        option.option, option.client, option.mode = _DCVS_OPTION, self._id, vote.power_mode
        option.set_dcvs, option.dcvs = 1, vote.scales_by_load
        option.set_sleep_latency, option.sleep_latency = 1, vote.sleep_latency_us
        option.bus = option.core = (1, vote.voltage_corner, vote.voltage_corner, vote.voltage_corner)
        check(self._calls.vote(self._id, ffi.new("htp_power_option *[]", [option, ffi.NULL])), "setPowerConfig")

    def withdraw(self) -> None:
        if self._calls is not None:
            self._calls.destroy_client(self._id)
            self._calls = None
