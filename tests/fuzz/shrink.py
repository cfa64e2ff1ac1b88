"""Makes a chain that goes wrong as small as it can be while it still does."""

import dataclasses

import numpy as np
import onnx
from chains import Invalid, fits_the_npu
from runner import HUNG

_MOST_ATTEMPTS = 30


def _with_fewer_nodes(chain):
    """Yields the chain ending at each of its tensors, and starting from each."""
    made = [name for node in chain.nodes for name in node.output]
    for name in made:
        if chain.outputs != [name]:
            yield dataclasses.replace(chain, outputs=[name])
    for node in reversed(chain.nodes):
        if not set(node.output) & set(chain.outputs) and not set(node.input) <= {"", *chain.constants}:
            values = {name: chain.values[name] for name in node.output}
            halves = {n: v.astype(np.float16).astype(v.dtype) for n, v in values.items() if v.dtype.kind == "f"}
            nodes = [other for other in chain.nodes if other is not node]
            yield dataclasses.replace(chain, nodes=nodes, inputs=chain.inputs | values | halves)


def _with_fewer_attributes(chain):
    for position, node in enumerate(chain.nodes):
        for index in range(len(node.attribute)):
            plainer = onnx.NodeProto()
            plainer.CopyFrom(node)
            del plainer.attribute[index]
            yield dataclasses.replace(chain, nodes=[*chain.nodes[:position], plainer, *chain.nodes[position + 1 :]])


def _with_shorter_axes(chain):
    """Yields the chain with all axes of one length cut short together, so that its operands still fit each other."""

    def cut(tensors, old, new):
        return {n: v[(..., *(slice(new if each == old else None) for each in v.shape))] for n, v in tensors.items()}

    for old in sorted({extent for value in chain.inputs.values() for extent in value.shape if extent > 2})[::-1]:
        for new in sorted({2, (old + 1) // 2}):
            yield dataclasses.replace(
                chain, inputs=cut(chain.inputs, old, new), constants=cut(chain.constants, old, new)
            )


@np.errstate(over="ignore")
def _is_valid(chain):
    try:
        return bool(chain.inputs) and all(fits_the_npu(chain.values[name]) for name in (*chain.inputs, *chain.outputs))
    except Invalid:
        return False


def shrink(chain, verdict, judge, details=True):
    """Returns the smallest chain found for which `judge` gives a verdict of the same kind, and that verdict."""
    if verdict.kind == HUNG:  # Each attempt would take minutes.
        return chain, verdict
    for smaller in (_with_fewer_nodes, *(_with_fewer_attributes, _with_shorter_axes) * details):
        tried, candidates = set(), smaller(chain)
        while len(tried) < _MOST_ATTEMPTS and (candidate := next(candidates, None)):
            candidate = candidate.pruned()
            if _is_valid(candidate) and candidate.text() not in tried:
                tried.add(candidate.text())
                if (found := judge(candidate)).kind == verdict.kind:
                    chain, verdict, candidates = candidate, found, smaller(candidate)
    return chain, verdict
