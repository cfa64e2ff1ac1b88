"""Exports a torch module to ONNX, with inputs and outputs named as in its `forward`. Imports torch."""

import contextlib
import copy
import dataclasses
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sharedmem.runtime import as_numpy

_EXPORTERS_LOGS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


def _map_leaves(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """Replace each leaf by `change(name, leaf)`. A name joins the keys, fields and positions that lead there."""

    def changed(key: Any, item: Any) -> Any:
        if name:
            return _map_leaves(item, f"{name}_{key}", change)
        return _map_leaves(item, key if isinstance(key, str) else f"output_{key}", change)

    if isinstance(value, Mapping):
        return {key: changed(key, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(changed, value._fields, value))
    if isinstance(value, tuple | list):
        items = [changed(position, item) for position, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, changed(field.name, getattr(value, field.name)))
        return clone
    return change(name or "output", value)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _bind_arguments(module: Any, examples: Any) -> inspect.BoundArguments:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"compile_torch takes a torch.nn.Module, not a {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("torch cannot export a TorchScript module: give the module that it was made from")
    if _is_array(examples):
        examples = (examples,)
    if not isinstance(examples, Mapping | tuple | list):
        raise TypeError(f"example_inputs is a tuple, or a dict by argument name, not a {type(examples).__name__}")
    signature = inspect.signature(module.forward)
    try:
        return signature.bind(**examples) if isinstance(examples, Mapping) else signature.bind(*examples)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise TypeError(f"example_inputs do not fit {type(module).__name__}.forward({names}): {error}") from None


class _FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns plain tensors, and notes their names. Other arguments keep their example's value."""

    def __init__(self, module: Any, examples: Any) -> None:
        super().__init__()
        self._call = _bind_arguments(module, examples)
        self.module = module

    def _map_arguments(self, change: Callable[[str, Any], Any]) -> inspect.BoundArguments:
        signature, arguments = self._call.signature, {}
        for name, value in self._call.arguments.items():
            is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            arguments[name] = _map_leaves(value, "" if is_keywords else name, change)
        return inspect.BoundArguments(signature, arguments)

    def examples(self) -> list[tuple[str, Any]]:
        """Copy the example tensors, by name. The exporter would take a tensor that is given twice for one input."""
        leaves: list[tuple[str, Any]] = []
        self._map_arguments(lambda name, leaf: leaves.append((name, leaf)))
        return [
            (name, torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf.detach().clone())
            for name, leaf in leaves
            if _is_array(leaf)
        ]

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        remaining = iter(tensors)
        call = self._map_arguments(lambda _, leaf: next(remaining) if _is_array(leaf) else leaf)
        leaves: list[tuple[str, Any]] = []
        _map_leaves(self.module(*call.args, **call.kwargs), "", lambda name, leaf: leaves.append((name, leaf)))
        self.note([(name, type(leaf).__name__, torch.is_tensor(leaf)) for name, leaf in leaves if leaf is not None])
        return tuple(leaf for _, leaf in leaves if torch.is_tensor(leaf))


@contextlib.contextmanager
def _set_up_for_export(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
            part.training = False
        # The fused kernels of transformer layers have no ONNX form.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for log in map(logging.getLogger, _EXPORTERS_LOGS):
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield


def _unique_names(names: list[str], taken: list[str], suffix: str) -> list[str]:
    chosen: list[str] = []
    for name in names:
        while name in chosen or name in taken:
            name += suffix
        chosen.append(name)
    return chosen


def _rename(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """Name the inputs and outputs. The exporter's own renaming can clash with inner names, such as `relu`."""
    wanted = {*inputs, *outputs}
    inner = [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]
    for value in inner:
        if value.name in wanted:
            value.name = f"{value.name}::inner"
    for value, name in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
        value.name = name


def _as_array(tensor: Any) -> Any:
    return as_numpy(tensor.detach().contiguous())


def run(module: Any, example_inputs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Run the module in eval mode, and return its inputs and outputs as arrays, named as `export` names them."""
    flat, results = _FlatModule(module, example_inputs), list[tuple[str, str, bool]]()
    flat.note, feed = results.extend, feed_of(module, example_inputs)
    with _set_up_for_export(module):
        tensors = flat(*(tensor for _, tensor in flat.examples()))
    names = _unique_names([name for name, _, is_tensor in results if is_tensor], list(feed), "_out")
    return feed, dict(zip(names, map(_as_array, tensors), strict=True))


def has_float_weights(module: Any) -> bool:
    """Whether it has a layer that multiplies by a matrix or a kernel of floats."""
    weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
    return any(weight.is_floating_point() and weight.ndim > 1 for weight in weights)


def feed_of(module: Any, example_inputs: Any) -> dict[str, Any]:
    """Return the example tensors as arrays, by the names that `export` gives the inputs."""
    examples = _FlatModule(module, example_inputs).examples()
    names = _unique_names([name for name, _ in examples], [], "_")
    return {name: _as_array(tensor) for name, (_, tensor) in zip(names, examples, strict=True)}


def export(module: Any, example_inputs: Any, path: Path, varying: str = "") -> list[str]:
    """Write the module, as it computes in eval mode. Returns the results left out for not being tensors.

    The first axis of the input that `varying` names stays dynamic.
    """
    flat, kind = _FlatModule(module, example_inputs), type(module).__name__
    examples, results = flat.examples(), []
    if not examples:
        raise ValueError("example_inputs hold no tensor")
    # torch.export restores a module's attributes afterwards, so the names leave through a function.
    flat.note = lambda found: results.extend(found)
    inputs = _unique_names([name for name, _ in examples], [], "_")
    with _set_up_for_export(module):
        axes = (tuple({0: torch.export.Dim.DYNAMIC} if name == varying else None for name in inputs),)
        tensors = tuple(tensor for _, tensor in examples)
        traced = torch.export.export(flat, tensors, dynamic_shapes=axes if varying else None, strict=False)
        outputs = _unique_names([name for name, _, is_tensor in results if is_tensor], inputs, "_out")
        if not outputs:
            raise ValueError(f"{kind}.forward returns no tensor")
        program = torch.onnx.export(traced, dynamo=True, verbose=False)
        if changed := program.exported_program.graph_signature.buffers_to_mutate.values():
            raise ValueError(
                f"{kind}.forward changes its buffers {[name.removeprefix('module.') for name in changed]}, which a "
                "compiled graph holds as constants: take and return them instead, and run with bind(state=...)"
            )
        _rename(program.model.graph, inputs, outputs)
        program.save(path, external_data=True)
    return [f"{name} (a {type_name})" for name, type_name, is_tensor in results if not is_tensor]
