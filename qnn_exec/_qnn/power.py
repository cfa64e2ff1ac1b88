"""Votes for the HTP's clocks and for quick calls to it, and a context's priority."""

import os
from typing import Any, NamedTuple

from .. import _core
from .._log import logger
from .abi import PRIORITY_OPTION, Structs, address, ffi
from .backend import Backend
from .errors import QnnError, check, failure

_DCVS_OPTION, _LATENCY_OPTION, _POLLING_OPTION = 1, 2, 3
# In burst mode the CPU sleeps lightly, and polls for the end of a call for as long as QNN allows.
_BURST_LATENCY_US, _BURST_POLLING_US = 100, 9999
_ADJUST, _SAVE_POWER, _PERFORM = 0x1, 0x4, 0x10
_NO_CORNER = 0x10


class _Vote(NamedTuple):
    voltage_corner: int
    scales_by_load: bool
    power_mode: int
    sleep_latency_us: int


_VOTES = {
    "burst": _Vote(0xA0, False, _PERFORM, 40),
    # The highest clocks, without the polling that keeps a core busy.
    "sustained_high_performance": _Vote(0xA0, False, _PERFORM, 40),
    "high_performance": _Vote(0x80, False, _PERFORM, 100),
    "balanced": _Vote(0x70, True, _ADJUST, 1000),
    "low_balanced": _Vote(0x60, True, _ADJUST, 1000),
    "high_power_saver": _Vote(0x50, True, _SAVE_POWER, 1000),
    "power_saver": _Vote(0x40, True, _SAVE_POWER, 1000),
    "low_power_saver": _Vote(0x30, True, _SAVE_POWER, 1000),
    "extreme_power_saver": _Vote(_NO_CORNER, True, _SAVE_POWER, 1000),
}
MODES = (*_VOTES, "default")

PRIORITIES = {"low": 0, "normal": 100, "normal_high": 150, "high": 200}


def priority_options(structs: Structs, chosen: str | None) -> list[Any]:
    """Return the context options for the chosen priority, or else for that of QNN_EXEC_PRIORITY."""
    if not (name := chosen or os.environ.get("QNN_EXEC_PRIORITY", "").strip().lower()):
        return []
    if name not in PRIORITIES:
        raise ValueError(f"QNN_EXEC_PRIORITY must be one of {', '.join(PRIORITIES)}, not {name!r}")
    return [structs.new("config *", (PRIORITY_OPTION, ffi.cast("void *", PRIORITIES[name])))]


def _vote_for_calls(calls: Any, client: int, option: int, microseconds: int) -> None:
    """Vote for RPC latency or polling in a separate call, so that a refusal (before v69) leaves the clocks' vote."""
    vote = ffi.new("htp_rpc_option *", (option, microseconds))
    if status := calls.vote(client, ffi.new("htp_power_option *[]", [ffi.cast("htp_power_option *", vote), ffi.NULL])):
        logger.info("%s", failure(status, "setPowerConfig", "The vote for the clocks stands"))


class PowerClient:
    """One context's vote. It lasts until it is replaced or the context closes, which owns the client's id."""

    def __init__(self, backend: Backend, handles: _core.Handles) -> None:
        self._backend, self._handles = backend, handles
        self._is_bursting = False

    def vote(self, mode: str) -> None:
        if self._is_bursting and mode != "burst":
            # Polling is a setting of the whole process, and the vote on latency ends only with its client.
            _vote_for_calls(*self._client(), _POLLING_OPTION, 0)
            self._handles.release_cell(_core.POWER_CELL)
            self._is_bursting = False
        if mode == "default":
            self._handles.release_cell(_core.POWER_CELL)
            return
        calls, client = self._client()
        vote, option = _VOTES[mode], ffi.new("htp_power_option *")
        option.option, option.client, option.mode = _DCVS_OPTION, client, vote.power_mode
        option.set_dcvs, option.dcvs = 1, vote.scales_by_load
        option.set_sleep_latency, option.sleep_latency = 1, vote.sleep_latency_us
        option.bus = option.core = (1, vote.voltage_corner, vote.voltage_corner, vote.voltage_corner)
        check(calls.vote(client, ffi.new("htp_power_option *[]", [option, ffi.NULL])), "setPowerConfig")
        if mode == "burst":
            self._is_bursting = True
            _vote_for_calls(calls, client, _LATENCY_OPTION, _BURST_LATENCY_US)
            _vote_for_calls(calls, client, _POLLING_OPTION, _BURST_POLLING_US)

    def _client(self) -> tuple[Any, int]:
        if not self._backend.is_htp:
            raise QnnError(f"the {self._backend.name} backend has no performance modes")
        found = ffi.new("htp_infrastructure **")
        check(self._backend.api.deviceGetInfrastructure(found), "deviceGetInfrastructure")
        calls = found[0]
        cell, is_empty = self._handles.cell(_core.POWER_CELL, address(calls.destroy_client))
        client = ffi.cast("uint32_t *", cell)
        if is_empty and (status := calls.create_client(0, 0, client)):
            self._handles.release_cell(_core.POWER_CELL)
            check(status, "createPowerConfigId")
        return calls, client[0]
