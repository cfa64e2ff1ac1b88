"""A quick sample of random chains, and that the fuzzer notices what it should. `make fuzz` runs many more."""

import collections
import dataclasses

import numpy as np
import onnx.defs
import pytest
from chains import Chain, model_of
from draft import Draft
from fuzz import DRAWS, verdicts
from generate import generate
from judge import difference
from runner import FAILED, GOOD, RIGHT, WRONG, Verdict
from shrink import shrink

X = np.random.default_rng(0).standard_normal((4, 32)).astype(np.float16).astype(np.float32)
# It is for a type of eight bits that the NPU does not have.
NEVER_DRAWN = {"Cast.round_mode"}
QUANTIZED = "a = QuantizeLinear(x, s, z)  b = DequantizeLinear(a, s, z)  c = Tanh(b)  y = QuantizeLinear(c, s, z)"


def test_a_sample_is_right_and_mostly_on_the_npu(runner):
    found = {seed: verdict for seed, _, verdict in verdicts(runner, range(160))}
    assert {seed: verdict for seed, verdict in found.items() if verdict.kind not in GOOD} == {}
    assert sum(each.on_npu for each in found.values()) > 2 * sum(each.on_cpu for each in found.values())


@pytest.mark.parametrize("draw", ["pairs", "singles", "stacks"])
def test_a_sample_of_the_sweeps_is_right(runner, draw):
    found = {seed: verdict for seed, _, verdict in verdicts(runner, range(80), DRAWS[draw])}
    assert {seed: verdict for seed, verdict in found.items() if verdict.kind not in GOOD} == {}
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


def test_what_follows_a_top_k_is_judged_by_the_order_of_its_ties():
    given = {"x": np.float32([*[1] * 31, 0])}, {"k": [4], "t": X[0]}
    chain = Chain.parse("v, i = TopK(x, k)  y = Gather(t, i)", *given, outputs=("y", "i"))
    tied, beaten = np.int64([30, 2, 17, 9]), np.int64([31, 2, 17, 9])
    assert difference(chain, {"i": tied, "y": X[0, tied]}) == ""
    assert difference(chain, {"i": beaten, "y": X[0, beaten]}).startswith("1 of 4 are wrong: ")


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


def test_a_planted_fault_is_found_and_shrunk(runner, monkeypatch):
    """Without its rule, QNN's own fault is back."""
    chain = Chain.parse(
        "a = Mul(x, c)  b = Abs(a)  d = Neg(b)  e = Exp(d)  y = Add(e, x)", {"x": X}, {"c": np.float32(64)}
    )
    assert runner.judge(chain)[0].kind == RIGHT
    monkeypatch.setattr(runner, "without_rule", "Exp")
    smallest, verdict = shrink(chain, runner.judge(chain)[0], lambda smaller: runner.judge(smaller)[0])
    assert (verdict.kind, [node.op_type for node in smallest.nodes]) == (WRONG, ["Exp"])
    assert smallest.size < X.size


def test_every_attribute_of_the_ops_is_drawn(monkeypatch):
    offered, node = collections.defaultdict(set), Draft.node

    def noting(draft, op, *inputs, **named):
        offered[op].update(named)
        return node(draft, op, *inputs, **named)

    monkeypatch.setattr(Draft, "node", noting)
    for seed in range(600):
        generate(seed)
    known = {(op, name) for op in offered for name in onnx.defs.get_schema(op, 24).attributes}
    assert len(offered) > 100
    assert {f"{op}.{name}" for op, name in known if name not in offered[op]} == NEVER_DRAWN


def test_a_chain_shrinks_to_the_node_at_fault():
    def judge(chain):
        return Verdict(WRONG if any(node.op_type == "Softmax" for node in chain.nodes) else RIGHT)

    chain = Chain.parse("a = Neg(x)  b = Softmax<axis=0>(a)  y = Relu(b)", {"x": X})
    smallest, _ = shrink(chain, judge(chain), judge)
    assert [(node.op_type, len(node.attribute)) for node in smallest.nodes] == [("Softmax", 0)]
    assert [value.shape for value in smallest.inputs.values()] == [(2, 2)]
