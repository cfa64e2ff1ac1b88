"""A quick sample of random chains, and that the fuzzer notices what it should. `make fuzz` runs many more."""

import dataclasses

import numpy as np
import pytest
from chains import Chain, model_of
from fuzz import verdicts
from generate import generate
from judge import difference
from runner import FAILED, RIGHT, WRONG, Verdict
from shrink import shrink

X = np.random.default_rng(0).standard_normal((4, 32)).astype(np.float16).astype(np.float32)
QUANTIZED = "a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = Tanh(b)  y = QuantizeLinear(c, s, z)"


def test_a_sample_is_right_and_mostly_on_the_npu(runner):
    found = {seed: verdict for seed, _, verdict in verdicts(runner, range(240))}
    assert {seed: verdict for seed, verdict in found.items() if verdict.kind != RIGHT} == {}
    assert sum(each.on_npu for each in found.values()) > 2 * sum(each.on_cpu for each in found.values())


def test_a_seed_always_gives_the_same_chain():
    first, second = generate(7), generate(7)
    assert first.text() == second.text() != generate(8).text()
    assert all(np.array_equal(value, second.values[name]) for name, value in first.values.items())


@pytest.mark.parametrize(
    ("chain", "rounded", "planted"),
    [
        (Chain.parse("y = Transpose(x)", {"x": X}), lambda y: y * np.float32(1 + 2**-23), lambda y: y * 1.005),
        (Chain.parse("a = Tanh(x)  y = Mul(a, x)", {"x": X}), np.float16, lambda y: y * 1.03),
        (Chain.parse("a = Softmax(x)  y = MatMul(a, w)", {"x": X}, {"w": X.T}), np.float16, lambda y: y + 0.02),
        (Chain.parse("y = Add(x, x)", {"x": np.int32([2**24, 3])}), np.int32, lambda y: y + 1),
        (Chain.parse("y = Less(x, c)", {"x": X}, {"c": np.float32(0)}), np.bool, np.logical_not),
        (Chain.parse("y = Relu(x)", {"x": X}), np.float16, lambda y: np.nan),
        (Chain.parse(QUANTIZED, {"x": X}, {"s": np.float32(0.03), "z": np.uint8(128)}), np.uint8, lambda y: y + 4),
    ],
    ids=["moved", "function", "product", "integer", "bool", "NaN", "quantized"],
)
def test_one_planted_element_is_wrong_where_rounding_is_not(chain, rounded, planted):
    wanted = chain.values["y"]
    found = rounded(wanted).astype(wanted.dtype)
    assert difference(chain, {"y": found}) == ""
    largest = np.unravel_index(np.argmax(wanted), wanted.shape)
    found[largest] = planted(wanted[largest])
    assert difference(chain, {"y": found}).startswith(f"1 of {wanted.size} are wrong: y{list(map(int, largest))}")


def test_a_result_of_another_type_or_shape_is_wrong():
    chain = Chain.parse("y = Identity(x)", {"x": X})
    assert "float16" in difference(chain, {"y": X.astype(np.float16)})
    assert "[1, 4, 32]" in difference(chain, {"y": X[None]})


def test_the_runner_reports_wrong_results_and_errors(runner, monkeypatch):
    chain = Chain.parse("y = Neg(x)", {"x": X})
    assert runner.judge(chain) == [Verdict(RIGHT, on_npu=1)]
    with monkeypatch.context() as patch:
        patch.setattr("runner.model_of", lambda chains: model_of([Chain.parse("y = Abs(x)", {"x": X})]))
        assert runner.judge(chain)[0].kind == WRONG
    unknown = dataclasses.replace(chain, opset=999)
    vars(unknown)["values"] = chain.values
    assert runner.judge(unknown)[0].kind == FAILED


def test_a_chain_shrinks_to_the_node_at_fault():
    def judge(chain):
        return Verdict(WRONG if any(node.op_type == "Softmax" for node in chain.nodes) else RIGHT)

    chain = Chain.parse("a = Neg(x)  b = Softmax<axis=0>(a)  y = Relu(b)", {"x": X})
    smallest, _ = shrink(chain, judge(chain), judge)
    assert [(node.op_type, len(node.attribute)) for node in smallest.nodes] == [("Softmax", 0)]
    assert [value.shape for value in smallest.inputs.values()] == [(2, 2)]
