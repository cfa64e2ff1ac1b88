import pytest
from graphs import SimCounts, adder, wrapped_api
from warm_compiler import warm_compiler

import qnn_exec as qe
from qnn_exec._qnn import backends


@pytest.fixture(scope="session")
def adder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "adder.bin"
    with qe.compile([adder()], soc="SM8650") as context:
        context.save(path)
    return path


@pytest.fixture(scope="session")
def spilling(tmp_path_factory):
    builder, shape, swap = qe.GraphBuilder(), (1, 384, 384, 32), {"perm": [0, 2, 1, 3]}
    x = builder.op("Relu", [builder.input("x", shape, "float16")], shape)
    x = builder.op("Tanh", [builder.op("Transpose", [x], shape, params=swap)], shape)
    builder.output(builder.op("ElementWiseAdd", [builder.op("Transpose", [x], shape, params=swap), x], shape))
    path = tmp_path_factory.mktemp("models") / "spilling.bin"
    qe.compile(builder).save(path)
    return path


@pytest.fixture
def sim(adder_file):
    with qe.load(adder_file, backend="sim") as context:
        yield context


@pytest.fixture(params=["sim", "htp"])
def graph(request, adder_file):
    with qe.load(adder_file, backend=request.param) as context:
        yield context.graph()


@pytest.fixture
def counts(live):
    """sim's counters. Nothing that an earlier test left is still waiting to be collected."""
    counted = SimCounts()
    yield counted
    assert counted.handles_left_at_context_free == 0


@pytest.fixture
def spy(monkeypatch):
    """Contexts that are loaded from now on call these functions, which are given the real one first."""

    def install(backend, **wrappers):
        library = backends.get(backend)
        monkeypatch.setattr(library, "api", wrapped_api(library.api, **wrappers))

    return install


@pytest.fixture(scope="module")
def warm():
    """For a module that compiles many small ONNX models."""
    with warm_compiler():
        yield
