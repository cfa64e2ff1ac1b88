"""Offsets from QNN SDK 2.43. No x86 library can confirm those of registration, groups and power votes."""

import pytest

from qnn_exec._qnn.abi import ffi

LAYOUTS = {
    "memory_descriptor": (
        48,
        {"rank": 0, "dimensions": 8, "shape_config": 16, "data_type": 24, "memory_type": 28, "custom": 32},
    ),
    "htp_memory": (32, {"type": 0, "region_nbytes": 8, "fd": 16, "offset": 24}),
    "tensor": (
        144,
        {"name": 16, "data_type": 32, "rank": 80, "dimensions": 88, "memory_type": 96, "memory": 104, "nbytes": 112},
    ),
    "parameter": (160, {"name": 8, "tensor": 16}),
    "op_config": (80, {"name": 8, "parameters": 40, "inputs": 56, "outputs": 72}),
    "graph_info": (88, {"name": 8, "inputs": 24, "outputs": 40, "blob": 72}),
    "binary_info_v1": (136, {"build_id": 16, "hardware_blob": 88, "graph_count": 120, "graphs": 128}),
    "binary_info_v3": (144, {"build_id": 16, "graph_count": 96, "graphs": 104, "soc": 136}),
    "htp_hardware_blob": (24, {"spill_fill_nbytes": 16}),
    "htp_context_option": (72, {"group": 8}),
    "htp_power_option": (196, {"client": 4, "mode": 16, "sleep_latency": 24, "bus": 36, "core": 52}),
    "backend_interface": (392, {"graphExecute": 40 + 8 * 21, "memRegister": 40 + 8 * 35, "memDeRegister": 40 + 8 * 36}),
}


@pytest.mark.parametrize("struct", LAYOUTS)
def test_layout(struct):
    size, offsets = LAYOUTS[struct]
    assert (ffi.sizeof(struct), {field: ffi.offsetof(struct, field) for field in offsets}) == (size, offsets)
