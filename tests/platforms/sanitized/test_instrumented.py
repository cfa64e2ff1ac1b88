"""Runs only under `make test-sanitizers`, and shows that a fault in either package's C would be reported there."""

import ctypes

from child import run_child


def test_qnn_exec_is_instrumented():
    def child():
        from qnn_exec import _core
        from qnn_exec._qnn import abi

        too_short = abi.ffi.new("char[]", 90)
        handles = _core.Handles(0, _core.Lock(), None)
        call = _core.NpuCall(handles, 0, abi.address(too_short), None, 1, (None,), False, None, None)
        call.set_addresses([1])

    report = run_child(child, status=1).stderr
    assert "heap-buffer-overflow" in report and "call_set_address" in report


def test_sharedmem_is_instrumented():
    def child():
        from sharedmem import _core

        too_short = ctypes.create_string_buffer(17)
        new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_char_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
        _core.relabel_bfloat16(new_capsule(too_short, _name := b"dltensor", None))

    report = run_child(child, status=1).stderr
    assert "heap-buffer-overflow" in report and "relabel_bfloat16" in report
