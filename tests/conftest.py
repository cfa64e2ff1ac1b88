import gc

import pytest
from support import IS_WINDOWS

import sharedmem as sm

# Collected only when named, by the scripts in machines/.
collect_ignore = ["models", "onnx_nodes", "sanitized", "samples", "vm", "aarch64", "cpu", "free_threaded"]
collect_ignore += [] if IS_WINDOWS else ["windows"]

# What a test may name in @pytest.mark.needs(...), the only way to be skipped on Windows.
WINDOWS_LACKS = {
    "fork": "fork",
    "signals": "POSIX signals and interval timers",
    "fds": "memfds, dma-bufs and fds over sockets",
    "proc": "/proc, /dev and cgroups",
    "rlimits": "resource limits",
    "posix files": "POSIX permissions, FIFOs and terminals",
    "symlinks": "symbolic links, outside Developer Mode and under Wine",
    "elf": "Linux's loader and its libraries",
    "gcc": "gcc, its sanitizers and a POSIX shell",
    "chromium": "Debian's Chromium",
    "torch allocator": "a hook in torch's allocator",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(feature): skipped on Windows, which lacks it")


def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("needs"):
            lack = WINDOWS_LACKS[mark.args[0]]
            if IS_WINDOWS:
                item.add_marker(pytest.mark.skip(reason=f"Windows lacks {lack}"))


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QNN_EXEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def live():
    """How many more buffers are live than when the test began."""
    gc.collect()
    sm.trim()
    before = sm.stats().live_buffers
    return lambda: sm.stats().live_buffers - before


@pytest.fixture
def manager():
    return sm.SharedBuffer.instance()
