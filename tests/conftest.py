import gc

import pytest
from support import IS_WINDOWS

import sharedmem as sm

# Collected only when named, by the Makefile and the scripts in platforms/.
collect_ignore = ["fuzz", "media", "models", "onnx_nodes", "samples", "slow"]
collect_ignore += [f"platforms/{name}" for name in ("aarch64", "free_threaded", "older_qnn", "sanitized", "vm")]
collect_ignore += [] if IS_WINDOWS else ["platforms/windows"]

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
    "memray": "memray",
    "estimator": "an estimator of times in QNN's compiler",
    "torch allocator": "a hook in torch's allocator",
    "transformers": "transformers, which is not installed under Wine",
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


# The fixtures below import qnn_exec only when used, since the tests of platforms/core.txt run without it.


@pytest.fixture(scope="session")
def adder_file(tmp_path_factory):
    from graphs import adder

    import qnn_exec as qe

    path = tmp_path_factory.mktemp("models") / "adder.bin"
    with qe.compile([adder()], soc="SM8650") as context:
        context.save(path)
    return path


@pytest.fixture(scope="session")
def spilling(tmp_path_factory):
    import qnn_exec as qe

    builder, shape, swap = qe.GraphBuilder(), (1, 384, 384, 32), {"perm": [0, 2, 1, 3]}
    x = builder.op("Relu", [builder.input("x", shape, "float16")], shape)
    x = builder.op("Tanh", [builder.op("Transpose", [x], shape, params=swap)], shape)
    builder.output(builder.op("ElementWiseAdd", [builder.op("Transpose", [x], shape, params=swap), x], shape))
    path = tmp_path_factory.mktemp("models") / "spilling.bin"
    qe.compile(builder).save(path)
    return path


@pytest.fixture
def sim(adder_file):
    import qnn_exec as qe

    with qe.load(adder_file, backend="sim") as context:
        yield context


@pytest.fixture(params=["sim", "htp"])
def graph(request, adder_file):
    import qnn_exec as qe

    with qe.load(adder_file, backend=request.param) as context:
        yield context.graph()


@pytest.fixture
def counts(live):
    """sim's counters. Nothing that an earlier test left is still waiting to be collected."""
    from graphs import SimCounts

    counted = SimCounts()
    yield counted
    assert counted.handles_left_at_context_free == 0


@pytest.fixture
def spy(monkeypatch):
    """Contexts that are loaded from now on call these functions, which are given the real one first."""
    from graphs import wrapped_api

    from qnn_exec._qnn import backends

    def install(backend, **wrappers):
        library = backends.get(backend)
        monkeypatch.setattr(library, "api", wrapped_api(library.api, **wrappers))

    return install


@pytest.fixture(scope="module")
def warm():
    """For a module that compiles many small ONNX models."""
    from warm_compiler import warm_compiler

    with warm_compiler():
        yield
