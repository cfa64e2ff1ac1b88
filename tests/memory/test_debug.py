import pytest
from support import python

DEBUG = {"SHAREDMEM_DEBUG": "1"}


@pytest.mark.parametrize(
    ("size", "offset", "said"),
    [(100, 100, "past the end"), (100, -1, "before the start"), (8 << 20, 8 << 20, "past the end")],
)
def test_a_stray_write_is_reported_with_the_allocating_line(size, offset, said):
    code = f"""import ctypes
buffer = sm.Buffer({size})
ctypes.memset(buffer.address + {offset}, 0, 1)
buffer.close()
"""
    stderr = python(code, env=DEBUG).stderr
    assert said in stderr and "allocated at <string>:3" in stderr and f"offset {offset}" in stderr


def test_freed_blocks_are_poisoned_and_good_code_is_quiet():
    code = """
        import ctypes
        array = sm.zeros(100, "uint8", alignment=4096)
        array[:] = 1
        address = array.ctypes.data
        del array
        assert address % 4096 == 0 and ctypes.string_at(address, 100) == b"\\xdd" * 100
    """
    assert python(code, env=DEBUG).stderr == ""


def test_live_buffers_are_reported_by_line():
    code = """few = [sm.empty(1024, "uint8") for _ in range(3)]
with sm.numpy_allocator(): big = np.ones(1 << 17)
print(sm.debug_report())
"""
    result = python(code, env=DEBUG)
    expected = ["4 live shared buffers", "1.0 MiB in 1 from <string>:3", "3.0 KiB in 3 from <string>:2"]
    assert [line.strip() for line in result.stdout.splitlines()] == expected
    assert result.stderr == f"sharedmem at exit: {result.stdout}"
    assert python(code).stderr == ""
