import ctypes

import numpy as np
import pytest
from child import in_child, run_child

import sharedmem as sm

DEBUG = {"SHAREDMEM_DEBUG": "1"}


def place(function, line):
    """The file and number of this line of the function's body."""
    return f"{__file__}:{function.__code__.co_firstlineno + line}"


@pytest.mark.parametrize(
    ("size", "offset", "said"),
    [(100, 100, "past the end"), (100, -1, "before the start"), (8 << 20, 8 << 20, "past the end")],
)
def test_a_stray_write_is_reported_with_the_allocating_line(size, offset, said):
    def child(size, offset):
        buffer = sm.Buffer(size)
        ctypes.memset(buffer.address + offset, 0, 1)
        buffer.close()

    stderr = run_child(child, size, offset, env=DEBUG).stderr
    assert said in stderr and f"allocated at {place(child, 1)}" in stderr and f"offset {offset}" in stderr


@in_child(quiet=True, env=DEBUG)
def test_freed_blocks_are_poisoned_and_good_code_is_quiet():
    array = sm.zeros(100, "uint8", alignment=4096)
    array[:] = 1
    address = array.ctypes.data
    del array
    assert address % 4096 == 0 and ctypes.string_at(address, 100) == b"\xdd" * 100


def test_live_buffers_are_reported_by_line():
    def child():
        _few = [sm.empty(1024, "uint8") for _ in range(3)]
        with sm.numpy_allocator():
            _big = np.ones(1 << 17)
        print(sm.debug_report())

    result = run_child(child, env=DEBUG)
    expected = ["4 live shared buffers", f"1.0 MiB in 1 from {place(child, 3)}", f"3.0 KiB in 3 from {place(child, 1)}"]
    assert [line.strip() for line in result.stdout.splitlines()] == expected
    assert result.stderr == f"sharedmem at exit: {result.stdout}"
    assert run_child(child).stderr == ""
