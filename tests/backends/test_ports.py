"""Ports that numpy cannot describe. No x86 compiler writes them, so they are planted in what libQnnSystem says."""

import numpy as np
import pytest
from graphs import adder, assert_close, noise

import qnn_exec as qe
from qnn_exec._qnn import abi, system


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Loads graphs 'plain' and 'odd', with these fields changed in odd's first input."""
    qe.compile([adder("plain"), adder("odd")]).save(tmp_path / "model.bin")

    def load(extent=64, **fields):
        def parse(pointer):
            info = abi.ffi.cast("binary_info_v3 *", pointer)
            (odd,) = (graph for graph in info.graphs[0 : info.graph_count] if abi.text(graph.name) == "odd")
            odd.inputs[0].dimensions[0] = extent
            for field, value in fields.items():
                setattr(odd.inputs[0], field, value)
            return parse_info(pointer)

        parse_info = system.parse_info
        monkeypatch.setattr(system, "parse_info", parse)
        return qe.load(tmp_path / "model.bin", "sim")

    return load


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"data_type": 0x404}, "type 0x404"),
        ({"format": 1}, "format 1"),
        ({"extent": 2**31}, "4 GiB"),
    ],
)
def test_such_a_port_spoils_only_its_own_graph(planted, fields, said):
    context, x = planted(**fields), noise(64)
    assert context.graph_names == ["plain", "odd"]
    with pytest.raises(ValueError, match=f"graph 'odd' cannot be run: tensor 'a'.*{said}"):
        context.graph("odd")
    assert_close(context.graph("plain").run({"a": x, "b": x})["y"], 2 * x)


def test_a_port_in_a_native_layout_is_raw_bytes(planted, spy):
    def execute(real, graph, inputs, *rest):
        seen.append((inputs[0].format, inputs[0].data_type, inputs[0].dimensions[0], inputs[0].memory_type))
        inputs[0].format = abi.DENSE_LAYOUT  # As the binary really has it.
        return real(graph, inputs, *rest)

    seen, x = [], noise(64)
    spy("sim", graphExecute=execute)
    graph = planted(format=abi.NATIVE_LAYOUT).graph("odd")
    assert graph.inputs["a"] == qe.TensorSpec("a", (256,), np.dtype("uint8"), 256, None)
    assert_close(graph.run({"a": x.view("uint8"), "b": noise(64)}, copy=False)["y"], 2 * x)
    assert seen == [(8, 0x232, 64, abi.HANDLE_MEMORY)]
