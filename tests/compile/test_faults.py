"""A built graph that meets a known fault is rewritten or warned of. onnx_nodes/ shows that each fault is real."""

import numpy as np
import pytest
from built_cases import (
    CASES,
    ONES,
    Case,
    average,
    built,
    convolve,
    gather,
    largest,
    multiply,
    numbers,
    transpose_convolve,
)

import qnn_exec as qe
from qnn_exec._compiler import jobs, lowering

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("warm")]
REWRITES = [rule for rule in lowering.RULES if rule.rewrite]
WARNINGS = [rule for rule in lowering.RULES if not rule.rewrite]


def test_every_rule_has_a_case():
    assert sorted(rule.name for rule in lowering.RULES) == sorted(CASES)


@pytest.mark.parametrize("rule", REWRITES, ids=lambda rule: rule.name)
def test_a_rewritten_graph_equals_numpy(rule):
    case = built(rule.name)
    verdicts = qe.check(case.builder)
    assert all(verdict.supported and not verdict.warning for verdict in verdicts)
    assert any(rule.reason in verdict.rewritten for verdict in verdicts)
    assert not any(case.wrong(qe.compile(case.builder)).values())


@pytest.mark.parametrize("rule", WARNINGS, ids=lambda rule: rule.name)
def test_check_names_a_fault_that_no_rewrite_avoids(rule):
    (verdict,) = qe.check(built(rule.name).builder)
    assert (verdict.supported, verdict.warning) == (True, rule.reason)


def test_a_stored_program_is_rewritten(tmp_path):
    case = built("Pad at the end")
    qe.Program(case.builder).save(path := tmp_path / "pad.qnnp")
    assert all(verdict.rewritten for verdict in qe.check(path) if verdict.op == "Pad")
    assert not any(case.wrong(qe.load(path)).values())


def test_a_warm_start_warns_too(tmp_path, monkeypatch):
    builder = built("Select").builder
    qe.Program(builder).save(path := tmp_path / "select.qnnp")
    for start in (lambda: qe.compile(builder), lambda: qe.compile(builder), lambda: qe.load(path)):
        with pytest.warns(RuntimeWarning, match=r"graph 'Select'.*\(ElementWiseSelect\) may be wrong.*five") as caught:
            start()
        assert [warning.filename for warning in caught] == [__file__]
        monkeypatch.setattr(jobs, "_run_worker", None)


def test_a_fault_is_warned_of_where_its_rewrite_cannot_be_made():
    c = Case("weights that are an input")
    params = {"stride": [1, 1], "pad_amount": [[2, 0], [3, 1]]}
    c.builder.output(
        c.builder.op("Conv2d", [*map(c.input, (numbers(2, 5, 6, 4), numbers(2, 2, 4, 4)))], (2, 6, 9, 4), params=params)
    )
    (verdict,) = qe.check(c.builder)
    assert "misplaces padding" in verdict.warning and not verdict.rewritten


def test_ordinary_layers_are_left_alone():
    c, same = Case("ordinary"), [[1, 1], [1, 1]]
    convolve(c, (1, 8, 8, 4), (3, 3, 4, 8), [2, 2], same)
    transpose_convolve(c, (1, 5, 5, 4), (3, 3, 4, 4), [2, 2], same, [1, 1])
    average(c, (1, 8, 8, 4), [3, 3], [1, 1], same, False)
    largest(c, numbers(1, 8, 8, 4), [3, 3], [2, 2], same)
    multiply(c, "FullyConnected", 0)
    gather(c, numbers(100, 64), numbers(40, dtype="int32"), 0, is_constant=True)
    c.expect("Reshape", [c.quantized(x := numbers(4, 6), ONES)], np.ravel(x), quantization=ONES)
    assert not any(verdict.rewritten or verdict.warning for verdict in qe.check(c.builder))
    assert not any(c.wrong(qe.compile(c.builder)).values())


def test_quantized_rewrites_compile_for_a_board_without_floats():
    c, pads = Case("board"), [[0, 0], [0, 0], [0, 1], [0, 1]]
    image, weights = c.quantized(x := numbers(1, 6, 6, 8), ONES), np.eye(8, dtype="float32")[None, None]
    c.expect("Pad", [image], np.pad(x, pads), quantization=ONES, scheme=0, pad_amount=pads)
    c.expect("Reshape", [image], x.ravel(), quantization=qe.Quantization(0.5))
    c.expect("Cast", [whole := np.int32([300, -1])], whole.astype("uint8"), "uint8")
    c.expect("Gather", [image, indices := np.int32([-1, 2] * 10)], x[:, :, indices], quantization=ONES, axis=2)
    operands = [image, c.constant(weights, dtype="uint8", quantization=qe.Quantization(0.5, 100))]
    padded = np.pad(x, [[0, 0], [2, 0], [1, 0], [0, 0]])
    c.expect("Conv2d", operands, padded, quantization=ONES, stride=[1, 1], pad_amount=[[2, 0], [1, 0]])
    assert all(verdict.rewritten for verdict in qe.check(c.builder, soc="QCS6490"))
    assert not any(c.wrong(qe.compile(c.builder, soc="QCS6490")).values())
