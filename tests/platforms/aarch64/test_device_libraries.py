"""Runs only under `make test-aarch64`, on the wheel's on-device libraries, with no DSP behind them."""

from pathlib import Path

from support import python


def test_the_device_library_claims_custom_memory_and_finds_its_skeletons():
    result = python("""
        from qnn_exec._qnn import abi
        from qnn_exec._qnn import libraries
        api = libraries.interface(libraries.find_backend("htp"), "backend_interface", "QnnInterface_getProviders")
        assert api.backend_id == abi.HTP_BACKEND_ID
        assert api.propertyHasCapability(abi.CAN_TAKE_CUSTOM_MEMORY) == 0
        import qnn_exec as qe
        assert "No Snapdragon" in raises(qe.QnnError, qe.load, b"anything")
        print(os.environ["ADSP_LIBRARY_PATH"].split(";")[0])
    """)
    assert list(Path(result.stdout.strip()).glob("libQnnHtpV*Skel.so"))
