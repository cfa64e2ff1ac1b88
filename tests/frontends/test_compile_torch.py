import collections
import copy
import dataclasses
import logging
import sys
import warnings

import numpy as np
import pytest
import torch
from child import run_child
from graphs import assert_close
from support import raises, without_wines_noise

import qnn_exec as qe

pytestmark = pytest.mark.usefixtures("warm")

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    pair: Pair
    relu: torch.Tensor
    absent: None = None


def module_of(forward):
    return type("Model", (torch.nn.Module,), {"forward": forward})()


def example(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_a_module_in_training_is_compiled_as_in_eval_and_left_as_it_was(capfd, caplog):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True)
    model = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(4), torch.nn.Linear(8, 3).eval())
    x, before, modes = example(2, 4, 8), copy.deepcopy(model), [part.training for part in model.modules()]
    with warnings.catch_warnings(action="error"):
        context = qe.compile_torch(model, (x,), "SM8550", "sim")
    assert without_wines_noise("".join(capfd.readouterr())) == ""
    assert not [record for record in caplog.records if record.name != "qnn_exec" and record.levelno > logging.DEBUG]
    assert [part.training for part in model.modules()] == modes and torch.backends.mha.get_fastpath_enabled()
    assert logging.getLogger("torch.onnx").getEffectiveLevel() == logging.WARNING
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())

    graph, other = context.graph(), example(2, 4, 8, seed=1)
    assert (context.soc, list(graph.inputs), list(graph.outputs)) == ("SM8550", ["input"], ["output"])
    assert_close(graph.run({"input": other})["output"], before.eval()(other).detach(), 0.03)


def test_names_come_from_forward_even_where_the_exporter_has_the_same():
    def forward(self, relu, unused, layers, scale=1, mask=None, **extra):
        low, high = relu.relu() - layers[0], layers[1] * scale + extra["mul"]
        return Result(Pair(low, high), relu * 2)

    x = example(4)  # One tensor for all, which the exporter would merge.
    examples = {"mul": x, "scale": 3, "layers": [x, x], "mask": None, "unused": x.numpy(), "relu": x}
    graph = qe.compile_torch(module_of(forward), examples).graph()
    assert list(graph.inputs) == ["relu", "unused", "layers_0", "layers_1", "mul"]
    a, _, c, d, e = given = [example(4, seed=seed) for seed in range(5)]
    outputs = graph.run(dict(zip(graph.inputs, given, strict=True)))
    assert list(outputs) == ["pair_low", "pair_high", "relu_out"]
    assert_close(np.stack(list(outputs.values())), torch.stack([a.relu() - c, d * 3 + e, a * 2]))


def test_tuples_and_dicts_are_flattened_and_what_is_no_tensor_is_named():
    model = module_of(lambda self, *parts: (parts[0] + parts[1], {"same": parts[1], "count": 2}))
    with pytest.warns(RuntimeWarning, match="also returns output_1_count"):
        graph = qe.compile_torch(model, (example(4), example(4))).graph()
    outputs = graph.run({"parts_0": np.ones(4), "parts_1": np.arange(4.0)})
    assert list(outputs) == ["output_0", "output_1_same"]
    assert_close(np.stack(list(outputs.values())), [[1, 2, 3, 4], [0, 1, 2, 3]])


def test_nodes_that_qnn_refuses_run_on_the_cpu_with_a_warning():
    model, x = module_of(lambda self, x: torch.sinh(x + 1) * 2), example(4)
    with pytest.warns(RuntimeWarning, match="CPU runs 1 of Model's nodes.*sinh") as caught:
        graph = qe.compile_torch(model, x).graph()
    assert [warning.filename for warning in caught] == [__file__]
    assert [part.device for part in graph.parts] == ["npu", "cpu", "npu"]
    assert_close(graph.run({"x": x})["output"], model(x))
    with pytest.raises(qe.QnnError, match="Sinh"):
        qe.compile_torch(model, x, cpu_fallback=False)


def test_mistakes_are_named_and_leave_the_module_alone():
    counter, x = module_of(lambda self, x: x + self.calls.add_(1)), example(4)
    counter.register_buffer("calls", torch.zeros(1))
    for model, examples, error, said in (
        (torch.relu, (x,), TypeError, "torch.nn.Module"),
        (counter, {"y": x}, TypeError, r"Model.forward\(x\)"),
        (counter, 3, TypeError, "a tuple, or a dict"),
        (counter, (3,), ValueError, "no tensor"),
        (module_of(lambda self, x: None), x, ValueError, "returns no tensor"),
        (counter, x, ValueError, r"changes its buffers \['calls'\]"),
    ):
        with pytest.raises(error, match=said):
            qe.compile_torch(model, examples)
    assert counter.training and counter.calls == 0 and torch.backends.mha.get_fastpath_enabled()


def test_without_torch_the_extra_is_named():
    def child():
        sys.modules["onnxscript"] = None
        import qnn_exec as qe

        print(raises(ImportError, qe.compile_torch, 0, 0))

    assert "[torch]" in run_child(child).stdout
