"""Gets a model ready for the converter: shapes fixed, constants folded, and the table of faults applied."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from ..._model import onnx_nodes
from ..._model.onnx_files import inputs_of
from . import faults, padding, ranges
from .graph import Graph
from .site import Site
from .windows import Pool

# onnxruntime's CPU provider only has these as functions, but QNN has them whole, and for quantized tensors too.
_KEPT_WHOLE = {"GroupNormalization", "HardSwish", "ReduceLogSumExp"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """The source model's node that a node stands for."""

    label: str
    mention: str


@dataclasses.dataclass
class Prepared:
    """Every node of `graph` has a name of its own, by which the mappings know it."""

    graph: Graph
    origins: dict[str, Origin] = dataclasses.field(default_factory=dict)
    # The nodes to keep from the NPU, and why.
    held_back: dict[str, str] = dataclasses.field(default_factory=dict)
    # The rows of the table that were applied.
    applied: set[str] = dataclasses.field(default_factory=set)
    warnings: list[str] = dataclasses.field(default_factory=list)

    def take(self, node: Any, origin: Origin) -> None:
        """Adds a node of the source, or what it folds or expands into."""
        graph = self.graph
        if node.domain == "ai.onnx":
            node.domain = ""
        if (branch := _chosen_branch(graph, node)) is not None:
            self._take_body(branch, node, {}, origin)
            return
        for position, name in enumerate(node.input):
            if name in graph.inputs and 0 in (shape := graph.shape(name) or ()):  # It can have only one value.
                node.input[position] = graph.constant(name, np.empty(shape), graph.dtype(name))
        if node.op_type == "Range":
            node.input[:] = [self._as_scalar(name, origin) for name in node.input]
        if (node.op_type, node.domain) == ("Conv", ""):
            padding.merge_into_convolution(Site(graph, node))
        graph.infer(node)
        _count_windows(Site(graph, node))
        if graph.fold(node):
            return
        if (body := _function_body(graph, node)) is None:
            self.append(node, origin)
        else:
            names = dict(zip((value.name for value in body.input), onnx_nodes.reads(node), strict=True))
            self._take_body(body, node, names, origin)

    def _as_scalar(self, name: str, origin: Origin) -> str:
        """onnxruntime lets a Range read a list of one number only for as long as it does not know that shape."""
        if self.graph.shape(name) == ():
            return name
        scalar = self.graph.new_name(f"{name}/scalar")
        self.take(onnx.helper.make_node("Reshape", [name, self.graph.constant(scalar, [])], [scalar]), origin)
        return scalar

    def append(self, node: Any, origin: Origin) -> None:
        while not node.name or node.name in self.origins:
            node.name = self.graph.new_name(origin.label)
        self.origins[node.name] = origin
        self.graph.append(node)

    def apply_table(self) -> None:
        graph = self.graph
        graph.findings = {analysis: analysis(graph) for analysis in ranges.ANALYSES}
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            self._check(node, self.origins.pop(node.name), frozenset())
        graph.nodes = onnx_nodes.needed_for(graph.nodes, graph.outputs)

    def _check(self, node: Any, origin: Origin, mended: frozenset[faults.Fault]) -> None:
        graph, site = self.graph, Site(self.graph, node)
        if fault := None if graph.is_constant(node) else faults.find(site, mended):
            self.applied.add(fault.name)
            if fault.rewrite and len([name for name in node.output if name]) == 1:
                fault.rewrite(site)
        # A rewrite may have no form for this node, or only one that the model's opset lacks.
        if fault and site.replacement and all(map(graph.can_have, site.replacement)):
            site.replacement[-1].output[0] = site.output
            graph.declare([site.output])
            self.warnings += [f"{origin.mention} {site.assumption}"] if site.assumption else []
            for step in site.replacement:
                graph.infer(step)
                if not graph.fold(step):
                    self._check(step, origin, mended | {fault})
            return
        self.append(node, origin)
        if fault:
            self.held_back[node.name] = fault.reason

    def _take_body(self, body: Any, node: Any, names: dict[str, str], origin: Origin) -> None:
        """Puts a function's or a branch's nodes in the place of `node`."""
        body = onnx.GraphProto.FromString(body.SerializeToString())
        results = list(zip((value.name for value in body.output), filter(None, node.output), strict=True))
        made = {name for inner in body.node for name in inner.output}
        names |= {inner: outer for inner, outer in results if inner in made}
        for name in sorted(onnx_nodes.defined_in(body) - set(names)):
            names[name] = self.graph.new_name(f"{results[0][1]}/{name.lstrip('_#')}")
        for tensor in body.initializer:
            tensor.name = names[tensor.name]
            self.graph.add_weight(tensor)
        for inner in body.node:
            inner.name = ""
            onnx_nodes.rename(inner, names)
        copies = [(names.get(inner, inner), outer) for inner, outer in results if names.get(inner) != outer]
        for inner in (*body.node, *(onnx.helper.make_node("Identity", [old], [new]) for old, new in copies)):
            self.take(inner, origin)


def _chosen_branch(graph: Graph, node: Any) -> Any:
    if node.op_type != "If" or (condition := graph.value(node.input[0])) is None:
        return None
    name = "then_branch" if condition.item() else "else_branch"
    return next(attribute.g for attribute in node.attribute if attribute.name == name)


def _count_windows(site: Site) -> None:
    """Before opset 22, ONNX's inference counts a pool's window that starts in the padding. No runtime does."""
    rounds_up = site.node.op_type.endswith("Pool") and site.attributes.get("ceil_mode")
    if rounds_up and site.shape() and not (pool := Pool(site)).is_dilated:
        code = site.graph.types[site.output].tensor_type.elem_type
        site.graph.types[site.output] = onnx.helper.make_tensor_type_proto(code, [*site.shape()[:2], *pool.counts])


def _function_body(graph: Graph, node: Any) -> Any:
    """What onnxruntime would expand this node into, out of the table's sight, for want of a kernel."""
    schema = graph.schema(node)
    if not schema or not (schema.has_function or schema.has_context_dependent_function):
        return None
    if node.op_type in _KEPT_WHOLE or onnx_nodes.subgraphs(node):
        return None
    body = graph.resolved(node, with_values=False)
    return None if body is None or any(inner.op_type == node.op_type for inner in body.node) else body


def _fix_dimensions(graph: Any, sizes: Mapping[str, int]) -> None:
    for value in (*graph.value_info, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]


def prepare(model: Any, shapes: Mapping[str, Sequence[int]], folder: Path) -> Prepared:
    """`shapes` has every input that is a tensor. `folder` holds the model's external data."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    inputs, sizes = inputs_of(model.graph), dict[str, int]()
    for value in (value for value in inputs if value.name in shapes):
        declared = value.type.tensor_type
        sizes |= {dim.dim_param: size for dim, size in zip(declared.shape.dim, shapes[value.name], strict=False)}
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(declared.elem_type, shapes[value.name]))
    _fix_dimensions(model.graph, {name: size for name, size in sizes.items() if name})

    graph = Graph(model, folder)
    for value in inputs:
        graph.add_input(value.name, value.type)
    for tensor in model.graph.initializer:
        graph.add_weight(tensor)
    for sparse in model.graph.sparse_initializer:
        model.graph.node.append(onnx.helper.make_node("Constant", [], [sparse.values.name], sparse_value=sparse))
    prepared = Prepared(graph)
    for node in onnx_nodes.needed_for(onnx_nodes.in_running_order(model.graph.node, graph.types), graph.outputs):
        prepared.take(node, Origin(onnx_nodes.label(node), onnx_nodes.name_nodes([node])))
    if missing := [name for name in graph.outputs if name not in graph.types]:
        raise ValueError(f"no node makes the outputs {missing}")
    graph.nodes = onnx_nodes.needed_for(graph.nodes, graph.outputs)
    prepared.apply_table()
    return prepared
