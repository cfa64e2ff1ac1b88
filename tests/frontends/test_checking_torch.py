"""A torch module is checked on its examples, and `verify` compares with torch itself."""

import numpy as np
import pytest
import torch

import qnn_exec as qe

pytestmark = [pytest.mark.usefixtures("warm"), pytest.mark.filterwarnings("error::RuntimeWarning")]

SMALL, LARGE = torch.full((2, 8), 3.0), torch.full((2, 8), 1000.0)


class GeometricMean(torch.nn.Module):
    def __init__(self, offset=1.0):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return -(x * (x + self.offset)).sqrt()


@pytest.mark.parametrize(("example", "samples"), [(LARGE, None), (SMALL, [{"x": LARGE}])])
def test_an_overflow_on_the_example_or_a_sample_moves_its_node(example, samples):
    with pytest.warns(RuntimeWarning, match=r"moved 2 nodes of GeometricMean .*\(Mul\).*65504") as caught:
        graph = qe.compile_torch(GeometricMean(), (example,), samples=samples, cache=False).graph()
    assert len(caught) == 1
    np.testing.assert_allclose(graph.run({"x": LARGE})["output"], GeometricMean()(LARGE), 0.01)


def test_an_unchecked_context_can_be_verified_against_its_module():
    context = qe.compile_torch(GeometricMean(), (LARGE,), check=False)
    assert [part.device for part in context.graph().parts] == ["npu"]
    assert qe.verify(context, (SMALL,), reference=GeometricMean()).ok
    assert not qe.verify(context, (SMALL,), reference=GeometricMean(2)).ok
    assert not qe.verify(context, {"x": LARGE}, reference=GeometricMean()).ok


def test_verify_takes_a_module_and_finds_its_node():
    report = qe.verify(GeometricMean(), (SMALL,))
    assert report.ok and report.reference == "GeometricMean in torch"
    report = qe.verify(GeometricMean(), (LARGE,))
    assert not report.ok and report.op == "Mul" and "65504" in report.hint
