import ctypes
import mmap

import numpy as np
import pytest
from support import IS_WINDOWS, address

from sharedmem import _convert


@pytest.fixture(params=_convert.paths())
def each_path(request):
    """Runs a test with each set of conversion kernels that this processor has."""
    _convert.use_path(request.param)
    yield
    _convert.use_path(_convert.paths()[0])


@pytest.fixture(scope="module")
def fenced():
    """Bytes between two pages that cannot be read."""
    memory = np.frombuffer(mmap.mmap(-1, 65536 + 2 * mmap.PAGESIZE), np.uint8)
    for page in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
        span = ctypes.c_void_p(address(page)), ctypes.c_size_t(mmap.PAGESIZE)
        if IS_WINDOWS:
            assert ctypes.windll.kernel32.VirtualProtect(*span, 1, ctypes.byref(ctypes.c_uint32()))
        else:
            assert ctypes.CDLL(None).mprotect(*span, 0) == 0
    return memory[mmap.PAGESIZE : -mmap.PAGESIZE]
