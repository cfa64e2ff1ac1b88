"""Walking and renaming ONNX nodes, whose subgraphs may read the tensors around them by name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested(nodes: Iterable[Any]) -> Iterator[Any]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def defined_in(graph: Any) -> set[str]:
    given = {value.name for value in (*graph.input, *graph.initializer)}
    return given | {name for node in graph.node for name in node.output if name}


def reads(node: Any) -> list[str]:
    """Its inputs, and what its subgraphs take from outside, each once."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = defined_in(graph)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def rename(node: Any, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for graph in subgraphs(node):
        own = defined_in(graph)
        outer = {old: new for old, new in names.items() if old not in own}
        for inner in graph.node:
            rename(inner, outer)
        for value in graph.output:
            value.name = outer.get(value.name, value.name)


def needed_for(nodes: Iterable[Any], outputs: Iterable[str]) -> list[Any]:
    """Of nodes in running order, those that the outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(list(nodes)):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def in_running_order(nodes: Iterable[Any], given: Iterable[str]) -> list[Any]:
    """Keeps the order where it can. ONNX asks for sorted nodes, but onnxruntime does not, so some tools do not."""
    known, ordered = set(given), []
    waiting: dict[str, list[Any]] = {}
    for first in nodes:
        ready = [first]
        while ready:
            node = ready.pop()
            if missing := next((name for name in reads(node) if name not in known), None):
                waiting.setdefault(missing, []).append(node)
                continue
            ordered.append(node)
            known.update(node.output)
            ready += [other for name in node.output for other in waiting.pop(name, ())]
    for name, (node, *_) in waiting.items():
        raise ValueError(f"node {name_nodes([node])} reads {name!r}, which nothing makes before it")
    return ordered


def first_result(node: Any) -> str:
    """An optional result that is left out has an empty name."""
    return next(filter(None, node.output), "")


def label(node: Any) -> str:
    return str(node.name or f"{first_result(node)} ({node.op_type})")


def name_nodes(nodes: Iterable[Any]) -> str:
    return ", ".join(f"{node.name or first_result(node)!r} ({node.op_type})" for node in nodes)


def listed(labels: Sequence[str], most: int = 8) -> str:
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if len(labels) > most else "")
