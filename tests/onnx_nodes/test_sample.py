"""A seeded sample of ONNX's node cases. survey.py runs them all."""

import collections
import random

import numpy as np
import pytest
from node_cases import GOOD, ON_NPU, Case, all_cases, judge, with_weights
from onnx_models import parsed


@pytest.mark.parametrize("form", [lambda case: case, with_weights], ids=["as given", "with weights"])
def test_a_sample_is_right_and_much_of_it_on_the_npu(form):
    cases = filter(None, map(form, random.Random(0).sample(all_cases(), 300)))
    verdicts = {case.name: judge(case) for case in cases}
    assert {name: verdict for name, verdict in verdicts.items() if verdict not in GOOD} == {}
    assert collections.Counter(verdicts.values())[ON_NPU] > 0.38 * len(verdicts)


def test_a_wrong_result_is_noticed():
    model, x = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }"), np.float32([1, 2])
    assert judge(Case("right", model.SerializeToString(), {"x": x}, {"y": -x})) == ON_NPU
    assert judge(Case("wrong", model.SerializeToString(), {"x": x}, {"y": -x * 1.05})) == "wrong"
