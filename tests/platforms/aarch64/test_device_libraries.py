"""Runs only under `make test-aarch64`, on the wheel's on-device libraries, with no DSP behind them."""

import os
from pathlib import Path

from child import run_child
from support import raises

import qnn_exec as qe
from qnn_exec._qnn import abi, libraries


def test_the_device_library_claims_custom_memory_and_finds_its_skeletons():
    def child():
        api = libraries.interface(libraries.find_backend("htp"), "backend_interface", "QnnInterface_getProviders")
        assert api.backend_id == abi.HTP_BACKEND_ID
        assert api.propertyHasCapability(abi.CAN_TAKE_CUSTOM_MEMORY) == 0
        assert "No Snapdragon" in raises(qe.QnnError, qe.load, b"anything")
        print(os.environ["ADSP_LIBRARY_PATH"].split(";")[0])

    result = run_child(child)
    assert list(Path(result.stdout.strip()).glob("libQnnHtpV*Skel.so"))
