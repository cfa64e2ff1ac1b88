import gc

import pytest

import sharedmem as sm

# Collected only when named, by the scripts in machines/.
collect_ignore = ["models", "onnx_nodes", "sanitized", "samples", "vm", "aarch64", "cpu", "free_threaded"]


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
