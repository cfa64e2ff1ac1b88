"""Votes for the HTP's clocks."""

from typing import NamedTuple

from .. import _core
from .abi import address, ffi
from .backend import Backend
from .errors import QnnError, check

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
    """One context's vote. It lasts until it is replaced or the context closes, which owns the client's id."""

    def __init__(self, backend: Backend, context: _core.Context) -> None:
        self._backend, self._context = backend, context

    def vote(self, mode: str) -> None:
        if mode == "default":
            self._context.release_cell(_core.POWER_CELL)
            return
        if not self._backend.is_htp:
            raise QnnError(f"the {self._backend.name} backend has no performance modes")
        found = ffi.new("htp_infrastructure **")
        check(self._backend.api.deviceGetInfrastructure(found), "deviceGetInfrastructure")
        calls = found[0]
        cell, is_empty = self._context.cell(_core.POWER_CELL, address(calls.destroy_client))
        client = ffi.cast("uint32_t *", cell)
        if is_empty and (status := calls.create_client(0, 0, client)):
            self._context.release_cell(_core.POWER_CELL)
            check(status, "createPowerConfigId")
        vote, option = _VOTES[mode], ffi.new("htp_power_option *")
        option.option, option.client, option.mode = _DCVS_OPTION, client[0], vote.power_mode
        option.set_dcvs, option.dcvs = 1, vote.scales_by_load
        option.set_sleep_latency, option.sleep_latency = 1, vote.sleep_latency_us
        option.bus = option.core = (1, vote.voltage_corner, vote.voltage_corner, vote.voltage_corner)
        check(calls.vote(client[0], ffi.new("htp_power_option *[]", [option, ffi.NULL])), "setPowerConfig")
