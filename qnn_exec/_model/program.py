"""Graphs that are ready to compile, here or later on the device."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from sharedmem.runtime import as_numpy

from .._storage.atomic import PathLike
from .._storage.blob import Blob
from .._storage.tensor_file import TensorFile
from . import program_file
from .builder import Definition, GraphBuilder, Value, with_data


class Program:
    """One or more graphs that are tied to no backend or SoC, so that `load` can compile them later on any device.

    Args:
        graphs: A builder, a program, a program file's path or bytes, or an iterable of those, which are merged. Each
            file is verified first. Two graphs of one name are a `ValueError`.
    """

    def __init__(self, graphs: "GraphBuilder | Program | str | os.PathLike[str] | bytes | Iterable[Any]") -> None:
        self._graphs: dict[str, Definition] = {}
        for graph in definitions_in(graphs):
            if graph.name in self._graphs:
                raise ValueError(f"two graphs are named {graph.name!r}: give each GraphBuilder its own name")
            if not graph.outputs:
                raise ValueError(f"graph {graph.name!r} has no output: call builder.output(value)")
            self._graphs[graph.name] = graph
        if not self._graphs:
            raise ValueError("a program needs at least one graph")

    @property
    def graph_names(self) -> list[str]:
        """The names of the graphs, in order."""
        return list(self._graphs)

    @property
    def signature(self) -> str:
        """The SHA-256 of the graphs and the constants that they contain."""
        return program_file.sign(program_file.describe(list(self._graphs.values())))

    def save(self, path: PathLike) -> None:
        """Write the program file, atomically."""
        program_file.write(list(self._graphs.values()), path)

    def __repr__(self) -> str:
        return f"<Program {self.graph_names}>"

    def _only(self, names: list[str]) -> Self:
        return type(self)([self._graphs[name] for name in names])

    @property
    def _results(self) -> set[str]:
        return {value.name for graph in self._graphs.values() for value in graph.values if value._is_computed}

    def _dumping(self, dump: bool | str | Iterable[str]) -> Self:
        """Return the program with these intermediate tensors, or all of them, as further outputs."""
        if dump is False:
            return self
        computed = self._results
        wanted = computed if dump is True else {dump} if isinstance(dump, str) else set(dump)
        if unknown := wanted - computed:
            raise ValueError(f"cannot dump {sorted(unknown)}: the ops' results are {sorted(computed)}")
        graphs = []
        for graph in self._graphs.values():
            added = [value._index for value in graph.values if value._is_computed and value.name in wanted]
            graphs.append(dataclasses.replace(graph, outputs=tuple(dict.fromkeys([*graph.outputs, *added]))))
        return type(self)(graphs)


GraphSource = GraphBuilder | Program | PathLike | bytes | bytearray | memoryview


def definitions_in(source: Any) -> Iterator[Definition]:
    if isinstance(source, GraphBuilder):
        yield source._definition()
    elif isinstance(source, Program):
        yield from source._graphs.values()
    elif isinstance(source, Definition):
        yield source
    elif isinstance(source, Blob | str | os.PathLike | bytes | bytearray | memoryview):
        yield from program_file.read(Blob.of(source))
    elif isinstance(source, Iterable):
        for item in source:
            yield from definitions_in(item)
    else:
        raise TypeError(f"expected a GraphBuilder, a Program or a program file, not a {type(source).__name__}")


def _opened(named_data: Mapping[str, Any] | PathLike | None) -> Mapping[str, Any]:
    if named_data is None or isinstance(named_data, Mapping):
        return {} if named_data is None else named_data
    try:
        return TensorFile(Blob.open(named_data))
    except ValueError as error:
        raise ValueError(f"named_data {os.fspath(named_data)} is not a whole safetensors file: {error}") from None


def with_named_data(graphs: Iterable[Definition], named_data: Mapping[str, Any] | PathLike | None) -> list[Definition]:
    """Return the graphs with every named constant filled in."""
    arrays = _opened(named_data)
    filled: dict[Any, Value] = {}

    def fill(value: Value) -> Value:
        if not value._key:
            return value
        if value._key not in arrays:
            raise ValueError(
                f"constant {value.name!r} needs key {value._key!r}: pass it in InitContext(named_data=...)"
            )
        # Graphs that share a weight share one copy of it.
        form = (value._key, value.shape, value.dtype, value.spec.quantization)
        if form not in filled:
            filled[form] = with_data(value, as_numpy(arrays[value._key]))
        return dataclasses.replace(filled[form], spec=value.spec, _index=value._index)

    return [dataclasses.replace(graph, values=tuple(map(fill, graph.values))) for graph in graphs]
