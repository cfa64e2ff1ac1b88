"""Rules for nodes whose tensors the NPU cannot have, and for nodes that the other rules cannot look into."""

import onnx_ir as ir

from ..graphs import dtype_of, shape_of, subgraphs_of
from .rule import Rule, Site


def _has_unknown_shape(site: Site) -> bool:
    return any(shape_of(value) is None or dtype_of(value).hasobject for value in site.tensors)


def _has_empty_tensor(site: Site) -> bool:
    # An empty list of axes or scales is how a model leaves that input out.
    optional = site.inputs[1:] if site.node.op_type.startswith(("Reduce", "Resize", "Squeeze", "Reshape")) else []
    return any(0 in (shape_of(value) or ()) for value in site.tensors if value not in optional)


def _has_doubles(site: Site) -> bool:
    return any(dtype_of(value) == "float64" for value in site.tensors if not site.editor.is_constant(value))


def _without_empty_inputs(site: Site) -> ir.Value:
    return site.again(*(value for position, value in enumerate(site.inputs) if 0 not in site.shape(position)))


def _hides_nodes(site: Site) -> bool:
    """Whether it has subgraphs that the rules would have to see. The converter takes a plain If with its branches."""
    subgraphs = subgraphs_of(site.node)
    ops = {site.node.op_type, *(node.op_type for graph in subgraphs for node in graph)}
    return bool(subgraphs) and not ops <= {"If", "Constant", "Identity", "Add", "Sub", "Mul"}


# fmt: off
RULES = (
    Rule("unknown shape", "", "the NPU takes only tensors of numbers whose shapes are known ahead",
         _has_unknown_shape),
    Rule("empty Concat", "Concat", "QNN has no empty tensors",
         lambda site: any(0 in site.shape(position) for position in range(len(site.inputs))), _without_empty_inputs),
    Rule("empty tensor", "", "the converter can crash on an empty tensor",
         _has_empty_tensor),
    Rule("double", "", "the NPU has no doubles",
         _has_doubles),
    Rule("subgraph", "", "the nodes inside it cannot be checked",
         _hides_nodes),
)
# fmt: on
