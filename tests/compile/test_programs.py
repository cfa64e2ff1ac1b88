import contextlib
import copy
import json
import random

import numpy as np
import psutil
import pytest
import safetensors
import torch
from child import run_child
from graphs import adder, assert_close, noise, projector
from safetensors.numpy import load_file, save_file
from support import SAMPLES

import qnn_exec as qe
from qnn_exec._model import program_file

SAMPLE = SAMPLES / "program-v1.safetensors"
JUNK = [
    None,
    True,
    -1,
    0,
    1,
    7,
    2**31,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "\0",
    "\ud800",
    "object",
    [],
    [-1],
    [2**40] * 3,
    [[1]],
    {},
    {"a": 1},
]


def test_programs_of_format_1_open():
    program = qe.Program(SAMPLE)
    assert (program.graph_names, program.signature) == (
        ["floats", "integers"],
        safetensors.safe_open(SAMPLE, "numpy").metadata()["signature"],
    )
    with qe.load(SAMPLE.read_bytes(), init=qe.InitContext(named_data={"offsets": [10, 20]})) as context:
        assert_close(context.graph("floats").run({"x": [[1, 2]]})["y"], [[17], [30]])
        assert context.graph("integers").run({"x": [1.0, 2.0]})["y"].tolist() == [7, 11]


def test_saving_and_merging_need_no_backend(tmp_path):
    def child():
        qe.Program(adder("first")).save("first.qnnp")
        qe.Program(projector("second", noise(8, 4))).save("second.qnnp")
        qe.Program(["first.qnnp", "second.qnnp"]).save("both.qnnp")
        assert "Qnn" not in str(psutil.Process().memory_maps())

    run_child(child, cwd=tmp_path)
    assert (
        qe.Program(tmp_path / "both.qnnp").signature
        == qe.Program([adder("first"), projector("second", noise(8, 4))]).signature
    )
    with qe.load(tmp_path / "both.qnnp", "sim", init=qe.InitContext(method_name="second")) as context:
        assert_close(context.graph().bind({"x": noise(1, 8)}).run()["y"], noise(1, 8) @ noise(8, 4))
    with pytest.raises(ValueError, match="two graphs are named 'first'"):
        qe.Program([tmp_path / "both.qnnp", tmp_path / "first.qnnp"])


def test_the_signature_follows_the_content():
    weights = noise(8, 4)
    builder = projector("main", weights)
    weights[0, 0] += 1
    signatures = [
        qe.Program(b).signature
        for b in (builder, projector("main", noise(8, 4)), projector("main", weights), projector("other", weights))
    ]
    assert signatures[0] == signatures[1] and len(set(signatures)) == 3


def test_named_data(tmp_path):
    builder, x = projector("main", (8, 4)), noise(1, 8)
    save_file({"w": noise(8, 4, seed=1)}, tmp_path / "weights.safetensors")
    for seed, named_data in enumerate([{"w": torch.tensor(noise(8, 4))}, tmp_path / "weights.safetensors"]):
        context = qe.compile(builder, init=qe.InitContext(named_data=named_data))
        assert_close(context.graph().run({"x": x})["y"], x @ noise(8, 4, seed=seed))
    assert qe.check(builder)[0].supported
    for named_data, message in (
        (None, "needs key 'w'"),
        ({"w": noise(4, 8)}, r"has shape \(8, 4\)"),
        (__file__, "not a whole safetensors"),
    ):
        with pytest.raises(ValueError, match=message):
            qe.compile(builder, init=qe.InitContext(named_data=named_data))
    with pytest.raises(ValueError, match="without a graph"):
        qe.load(tmp_path / "weights.safetensors")


def rewritten(path, graphs=None, **changes):
    """The sample with another description, signed so that the checks behind the signature are reached."""
    metadata = safetensors.safe_open(SAMPLE, "numpy").metadata()
    if graphs is not None:
        metadata.update(graphs=json.dumps(graphs), signature=program_file.sign(json.dumps(graphs)))
    save_file(load_file(SAMPLE), path, {**metadata, **changes})
    return path


def test_a_later_version_is_refused(tmp_path):
    with pytest.raises(ValueError, match="version 2.*upgrade"):
        qe.Program(rewritten(tmp_path / "later", version="2"))


def test_fuzzed_bytes_are_refused_or_change_nothing():
    whole, signature, choose = SAMPLE.read_bytes(), qe.Program(SAMPLE).signature, random.Random(0)
    for _ in range(1500):
        damaged = bytearray(whole[: choose.choice([len(whole)] * 4 + [choose.randrange(1, len(whole))])])
        damaged[choose.randrange(len(damaged))] ^= 1 << choose.randrange(8)
        with contextlib.suppress(ValueError):
            assert qe.Program(bytes(damaged)).signature == signature


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_fuzzed_descriptions_are_refused_or_sound(tmp_path):
    original, choose, refused = (
        json.loads(safetensors.safe_open(SAMPLE, "numpy").metadata()["graphs"]),
        random.Random(0),
        0,
    )
    for _ in range(2500):
        graphs = copy.deepcopy(original)
        holder, key = choose.choice(list(places(graphs)))
        if choose.random() < 0.2:
            del holder[key]
        else:
            holder[key] = choose.choice(JUNK)
        try:
            program = qe.Program(rewritten(tmp_path / "fuzzed", graphs))
        except ValueError:
            refused += 1
            continue
        for graph in program._graphs.values():
            assert all(0 < value.spec.nbytes < 2**32 and value.name.isprintable() for value in graph.values)
            assert all(value._data.nbytes == value.spec.nbytes for value in graph.values if value._digest)
            assert all(index is None or 0 <= index < node.outputs[0] for node in graph.nodes for index in node.inputs)
            assert all(
                isinstance(array, np.ndarray) and array.size
                for node in graph.nodes
                for array in node.parameters.values()
            )
    assert 1500 < refused < 2500
