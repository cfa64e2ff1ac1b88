"""A LiteRT .tflite file that was compiled ahead of time for Qualcomm: its ops are calls of context binaries."""

import dataclasses
import struct
from collections.abc import Sequence

from .._compiler.request import Request
from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model
from .._model.specs import TensorSpec
from .._storage.blob import Blob
from .._storage.kinds import Kind, starts_like_a_binary
from .containers import Call, CannotRun, declared_spec, graph_called, paired, plan_of_calls, reading, some_of, spans_of
from .flatbuffer import Table

_KIND = Kind.LITERT.value

# The fields that we read, table by table.
_MODEL_CODES, _MODEL_SUBGRAPHS, _MODEL_SIGNATURES = 1, 2, 7
_CODE_OLD_BUILTIN, _CODE_CUSTOM, _CODE_BUILTIN = 0, 1, 3
_SUBGRAPH_TENSORS, _SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS, _SUBGRAPH_OPS, _SUBGRAPH_NAME = range(5)
_OP_CODE, _OP_INPUTS, _OP_OUTPUTS, _OP_OPTIONS = 0, 1, 2, 5
_TENSOR_SHAPE, _TENSOR_TYPE, _TENSOR_NAME = 0, 1, 3
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _SIGNATURE_KEY, _SIGNATURE_SUBGRAPH = 0, 1, 2, 4
_ALIAS_NAME, _ALIAS_TENSOR = 0, 1

_DISPATCH, _UNNAMED_SIGNATURE = "DISPATCH_OP", "<placeholder signature>"
_TYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 6: "bool", 7: "int16", 9: "int8",
    10: "float64", 12: "uint64", 15: "uint32", 16: "uint16", 18: "bfloat16",
}  # fmt: skip
_COMMON_OPS = {
    0: "ADD", 2: "CONCATENATION", 3: "CONV_2D", 6: "DEQUANTIZE", 7: "EMBEDDING_LOOKUP", 9: "FULLY_CONNECTED", 18: "MUL",
    22: "RESHAPE", 25: "SOFTMAX", 36: "GATHER", 39: "TRANSPOSE", 48: "TOPK_V2", 53: "CAST", 107: "GATHER_ND",
    114: "QUANTIZE", 118: "IF", 119: "WHILE", 121: "NON_MAX_SUPPRESSION_V5", 126: "BATCH_MATMUL",
    151: "DYNAMIC_UPDATE_SLICE", 206: "STABLEHLO_COMPOSITE",
}  # fmt: skip
_RECOMPILE = (
    "Compile all of it for your SoC with LiteRT's ahead-of-time compiler for Qualcomm, "
    "or export its source to ONNX and use qe.compile_onnx"
)


@dataclasses.dataclass(frozen=True)
class _Dispatch:
    place: tuple[int, int]  # its binary's offset in the file, and size
    graph: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Signature:
    name: str
    tensors: dict[int, TensorSpec]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dispatches: list[_Dispatch]


def _op_name(code: Table) -> str:
    builtin = max(code.number(_CODE_OLD_BUILTIN, "b"), code.number(_CODE_BUILTIN, "i"))
    return code.text(_CODE_CUSTOM) or _COMMON_OPS.get(builtin, f"builtin op {builtin}")


def _read_dispatch(op: Table) -> _Dispatch:
    from flatbuffers import flexbuffers  # type: ignore[import-untyped]

    try:
        options = flexbuffers.GetRoot(op.data(_OP_OPTIONS)).AsMap
        place, graph = (options["bytecode_offset"].AsInt, options["bytecode_size"].AsInt), options["name"].AsString
    except (ValueError, LookupError, TypeError, ArithmeticError, AssertionError, struct.error):
        raise ValueError("an op does not say where its binary lies") from None
    return _Dispatch(place, graph, op.numbers(_OP_INPUTS, "i"), op.numbers(_OP_OUTPUTS, "i"))


def _read_tensor(tensor: Table, alias: str | None) -> TensorSpec:
    name, code = alias or tensor.text(_TENSOR_NAME), tensor.number(_TENSOR_TYPE, "b")
    if code not in _TYPES:
        raise CannotRun(f"has the tensor {name!r} of LiteRT's type {code}, which numpy cannot hold")
    return declared_spec(name, tensor.numbers(_TENSOR_SHAPE, "I"), _TYPES[code])


def _read_signature(model: Table, signature: Table | None, op_names: list[str]) -> _Signature:
    subgraph = model.item(_MODEL_SUBGRAPHS, signature.number(_SIGNATURE_SUBGRAPH, "I") if signature else 0)
    key = signature.text(_SIGNATURE_KEY) if signature else ""
    name = key if key not in ("", _UNNAMED_SIGNATURE) else subgraph.text(_SUBGRAPH_NAME) or "main"

    ops = subgraph.tables(_SUBGRAPH_OPS)
    codes = [op.number(_OP_CODE, "I") for op in ops]
    if not codes or max(codes) >= len(op_names):
        raise ValueError(f"{name!r} has no ops, or one of no known kind")
    if on_cpu := [op_names[code] for code in codes if op_names[code] != _DISPATCH]:
        raise CannotRun(
            f"is a {_KIND} whose {name!r} leaves ops to LiteRT's CPU kernels: {some_of(on_cpu)}. {_RECOMPILE}"
        )
    dispatches = [_read_dispatch(op) for op in ops]

    listed = [*signature.tables(_SIGNATURE_OUTPUTS), *signature.tables(_SIGNATURE_INPUTS)] if signature else []
    aliases = {alias.number(_ALIAS_TENSOR, "I"): alias.text(_ALIAS_NAME) for alias in listed}
    inputs, outputs = subgraph.numbers(_SUBGRAPH_INPUTS, "i"), subgraph.numbers(_SUBGRAPH_OUTPUTS, "i")
    used = {*inputs, *outputs, *(index for op in dispatches for index in (*op.inputs, *op.outputs))}
    tensors = {index: _read_tensor(subgraph.item(_SUBGRAPH_TENSORS, index), aliases.get(index)) for index in used}
    return _Signature(name, tensors, inputs, outputs, dispatches)


def _read(file: Blob) -> list[_Signature]:
    model = Table.root(file)
    op_names = [_op_name(code) for code in model.tables(_MODEL_CODES)]
    if _DISPATCH not in op_names:
        raise CannotRun(f"is a {_KIND} that has not been compiled for an NPU. {_RECOMPILE}")
    listed: Sequence[Table | None] = model.tables(_MODEL_SIGNATURES) or [None]
    signatures = [_read_signature(model, signature, op_names) for signature in listed]
    if len({signature.name for signature in signatures}) < len(signatures):
        raise ValueError("two of its signatures have one name")
    return signatures


def _plan(signature: _Signature, infos: Sequence[BinaryInfo], places: list[tuple[int, int]]) -> GraphPlan:
    calls = []
    for op in signature.dispatches:
        binary = places.index(op.place)
        graph = graph_called(op.graph, infos[binary], takes_any=not op.graph)
        # LiteRT passes tensors in the binary's order, leaving out those that were added for debugging.
        results = [port for port in graph.outputs if not port.spec.name.endswith("_dump")]
        calls.append(Call(binary, graph, paired(graph.inputs, op.inputs), paired(results, op.outputs)))
    return plan_of_calls(signature.name, signature.tensors, signature.inputs, signature.outputs, calls, {}, {})


def open_model(file: Blob, request: Request) -> Model:
    with reading(file, _KIND):
        signatures = _read(file)
        places = list(dict.fromkeys(op.place for signature in signatures for op in signature.dispatches))
        binaries = spans_of(file, places)
        if not all(map(starts_like_a_binary, binaries)):
            raise CannotRun(f"is a {_KIND} that was compiled for another maker's NPU, or is damaged. {_RECOMPILE}")

    def plans(infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
        with reading(file, _KIND):
            return [_plan(signature, infos, places) for signature in signatures]

    return Model(binaries, plans)
