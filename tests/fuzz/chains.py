"""A chain of ONNX nodes with its inputs' values: as a model, as text, and as onnxruntime's CPU provider computes it."""

import dataclasses
import functools

import numpy as np
import onnx
import onnx.parser
import onnx.printer
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

LARGEST_HALF = 65504
QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_LONGEST_PRINTED = 16

onnxruntime.set_default_logger_severity(3)


class Invalid(Exception):
    """No chain to test: onnxruntime refuses it, or it has values that the NPU is not meant to hold."""


def _described(name, value):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _model(opset, nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(nodes, "chain", inputs, outputs, [numpy_helper.from_array(v, n) for n, v in constants])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@functools.lru_cache(256)
def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _local_response_norm(x, size, alpha=1e-4, beta=0.75, bias=1.0):
    """The CPU provider slides a float32 sum over the channels, in which a large square wipes out later small ones."""
    squares = np.pad(np.float64(x) ** 2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    return (x / (bias + alpha * sliding_window_view(squares, size, 1).mean(-1)) ** beta).astype(x.dtype)


def evaluate(node, opset, values):
    """Runs one node on the CPU provider, and returns its results by name."""
    feed = {name: np.asarray(values[name], order="C") for name in node.input if name}
    inputs = [_described(name, value) for name, value in feed.items()]
    model = _model(opset, [node], inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    try:
        results = _session(model.SerializeToString()).run(None, feed)
    except Exception as error:  # onnxruntime's exceptions have no common base.
        raise Invalid(str(error)) from None
    if node.op_type == "LRN":
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        results = [_local_response_norm(*feed.values(), **attributes)]
    return dict(zip(node.output, results, strict=True))


def fits_the_npu(value):
    """Whether half precision or 32 bits hold every element, with room for rounding."""
    limit = 0.9 * LARGEST_HALF if value.dtype.kind == "f" else 2**31 - 1
    return value.size > 0 and bool(np.all(np.abs(value.astype(np.float64)) <= limit))


@dataclasses.dataclass(frozen=True)
class Chain:
    opset: int
    nodes: list
    inputs: dict
    constants: dict
    outputs: list

    @classmethod
    def parse(cls, body, inputs, constants=None, outputs=("y",), opset=20):
        """Returns the chain of these nodes in `onnx.parser` text."""
        nodes = list(onnx.parser.parse_graph(f"chain () => () {{ {body} }}").node)
        for node in nodes:
            node.name = node.output[0]
        inputs, constants = ({n: np.asarray(v) for n, v in given.items()} for given in (inputs, constants or {}))
        return cls(opset, nodes, inputs, constants, list(outputs))

    @functools.cached_property
    def values(self):
        """Every tensor's right value."""
        values = self.inputs | self.constants
        for node in self.nodes:
            values |= evaluate(node, self.opset, values)
        return values

    @property
    def size(self):
        """The number of elements in its largest tensor."""
        return max(value.size for value in self.values.values())

    @property
    def rankings(self):
        """The indices that its TopK nodes give to later nodes."""
        read = {name for node in self.nodes for name in node.input}
        return [node.output[1] for node in self.nodes if node.op_type == "TopK" and node.output[1] in read]

    def pruned(self):
        """Returns the chain without what its outputs do not need."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed.update(node.input)
        inputs, constants = ({n: v for n, v in given.items() if n in needed} for given in (self.inputs, self.constants))
        return Chain(self.opset, nodes, inputs, constants, self.outputs)

    def text(self):
        """Returns `onnx.parser` text. A large constant appears as an input, and a comment says so."""
        large = {name: value for name, value in self.constants.items() if value.size > _LONGEST_PRINTED}
        small = {name: value for name, value in self.constants.items() if name not in large}
        shown = dataclasses.replace(self, inputs=self.inputs | large, constants=small)
        lines = onnx.printer.to_text(model_of([shown]).graph).splitlines()
        header = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        return "\n".join([header, *lines, *([f"# constants: {', '.join(large)}"] if large else [])])


def model_of(chains):
    """Returns one model that holds chains of one opset side by side. No two may share a name."""
    return _model(
        chains[0].opset,
        [node for chain in chains for node in chain.nodes],
        [_described(name, value) for chain in chains for name, value in chain.inputs.items()],
        [_described(name, chain.values[name]) for chain in chains for name in chain.outputs],
        [pair for chain in chains for pair in chain.constants.items()],
    )
