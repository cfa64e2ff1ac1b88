"""Reads the methods of an ExecuTorch .pte file, as far as they are calls of its QNN delegate."""

import dataclasses
import json
from typing import Any

from .._model.specs import TensorSpec
from .._storage.blob import Blob
from .._storage.kinds import Kind
from .containers import CannotRun, declared_spec, some_of
from .flatbuffer import Table

KIND = Kind.EXECUTORCH.value

# The fields that we read, table by table. A union takes two: its kind, then its table.
_PROGRAM_METHODS, _PROGRAM_BUFFERS, _PROGRAM_INLINE, _PROGRAM_SEGMENTS, _PROGRAM_CONSTANTS, _PROGRAM_STATE = range(1, 7)
_METHOD_NAME, _METHOD_TREES, _METHOD_VALUES, _METHOD_INPUTS, _METHOD_OUTPUTS = range(5)
_METHOD_CHAINS, _METHOD_KERNELS, _METHOD_DELEGATES = range(5, 8)
_TENSOR_TYPE, _TENSOR_SHAPE, _TENSOR_ORDER, _TENSOR_DATA, _TENSOR_MEMORY, _TENSOR_EXTRA = 0, 2, 3, 5, 6, 9
_EXTRA_STATE_SEGMENT, _EXTRA_NAME, _EXTRA_IS_EXTERNAL = range(3)
_DELEGATE_NAME, _DELEGATE_DATA, _DELEGATE_SETTINGS = range(3)
_CHAIN_INSTRUCTIONS, _SETTINGS_IS_FROM_BINARY, _SETTINGS_SAVER_FOLDER = 2, 8, 10

_KERNEL_CALL, _DELEGATE_CALL, _FREE_CALL = 1, 2, 5
_TENSOR_VALUE, _STRING_VALUE = 5, 6
_NUMBER_VALUES = {2: "q", 3: "?", 4: "d"}
_TYPES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64", 11: "bool",
    12: "int8", 13: "uint8", 14: "int32", 15: "bfloat16", 22: "uint16", 27: "uint16", 28: "uint32", 29: "uint64",
}  # fmt: skip
_QNN_DELEGATE, _COPY_KERNEL = "QnnBackend", "aten::copy_"
_RELOWER = (
    "Lower all of the model with ExecuTorch's Qualcomm backend, or give the torch module to qe.compile_torch, "
    "which can leave nodes to the CPU"
)


@dataclasses.dataclass(frozen=True)
class DelegateCall:
    place: tuple[int, int]  # its data's offset in the file, and size
    arguments: tuple[int, ...]  # inputs, then outputs
    # Made by Qualcomm's own tools, so that its ports' names say nothing.
    is_from_binary: bool


@dataclasses.dataclass
class Method:
    """One method of the file. Its tensors go by number, and have names only where the file gives them."""

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    calls: list[DelegateCall] = dataclasses.field(default_factory=list)
    state: dict[int, int] = dataclasses.field(default_factory=dict)
    tensors: dict[int, TensorSpec] = dataclasses.field(default_factory=dict)
    data: dict[int, Blob] = dataclasses.field(default_factory=dict)


def _dict_keys(tree: str, *path: int) -> list[str]:
    """Return the keys of a flat dict in torch's JSON for nested arguments or results, or none."""
    try:
        node = json.loads(tree)[1]
        for step in path:
            node = node["children_spec"][step]
        is_flat = node["type"].endswith(("dict", "Dict")) and not any(child["type"] for child in node["children_spec"])
        return [str(key) for key in json.loads(node["context"])] if is_flat else []
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def _entry(numbers: tuple[int, ...], index: int) -> int:
    if index >= len(numbers):
        raise ValueError(f"it refers to entry {index} of a list of {len(numbers)}")
    return numbers[index]


def _is_from_binary(settings: Table) -> bool:
    """Read the flag from the delegate's settings, which have no version. Up to 1.0, its field comes one later.

    Later releases always write a string where those have a flag. A flag is absent or 1, and a string's offset is even.
    """
    is_old = not settings.has(_SETTINGS_SAVER_FOLDER) or settings.number(_SETTINGS_SAVER_FOLDER, "B") == 1
    return bool(settings.number(_SETTINGS_IS_FROM_BINARY + is_old, "B"))


class ProgramReader:
    """Reads a file's `methods`, and as `facts` the values of those that only return a number or a string."""

    def __init__(self, file: Blob) -> None:
        self._file, self._program = file, Table.root(file)
        self._segments_start = int.from_bytes(file.read(24, 8), "little") if file.read(8, 2) == b"eh" else 0
        self.methods: list[Method] = []
        self.facts: dict[str, Any] = {}
        for method in self._program.tables(_PROGRAM_METHODS):
            chains = method.tables(_METHOD_CHAINS)
            if any(chain.count(_CHAIN_INSTRUCTIONS) for chain in chains):
                self.methods.append(self._read_method(method, chains))
            else:
                self._read_fact(method)
        if not self.methods:
            raise CannotRun(f"is an {KIND} with no method that computes anything")
        if len({method.name for method in self.methods}) < len(self.methods):
            raise ValueError("two of its methods have one name")
        self._refuse_shared_state()

    def _read_fact(self, method: Table) -> None:
        for index in method.numbers(_METHOD_OUTPUTS, "i")[:1]:
            value = method.item(_METHOD_VALUES, index)
            if (kind := value.number(0, "B")) == _STRING_VALUE:
                self.facts[method.text(_METHOD_NAME)] = value.table(1).text(0)
            elif kind in _NUMBER_VALUES:
                self.facts[method.text(_METHOD_NAME)] = value.table(1).scalar(0, _NUMBER_VALUES[kind])

    def _refuse_shared_state(self) -> None:
        for owner in self.methods:
            names = {owner.tensors[index].name for index in owner.state} - {""}
            for other in self.methods if names else ():
                if other is not owner and (shared := names & {spec.name for spec in other.tensors.values()}):
                    raise CannotRun(
                        f"may share the buffers {some_of(sorted(shared))} between its methods {owner.name!r} and "
                        f"{other.name!r}: make them inputs and outputs, and join them with bind(state=...)"
                    )

    def _read_method(self, table: Table, chains: list[Table]) -> Method:
        method = Method(
            table.text(_METHOD_NAME), table.numbers(_METHOD_INPUTS, "i"), table.numbers(_METHOD_OUTPUTS, "i")
        )
        kernels = [kernel.text(0) for kernel in table.tables(_METHOD_KERNELS)]
        delegates = [delegate.text(_DELEGATE_NAME) for delegate in table.tables(_METHOD_DELEGATES)]
        if foreign := [name for name in delegates if name != _QNN_DELEGATE]:
            raise CannotRun(f"is an {KIND} for {some_of(foreign)}, not for QNN. {_RELOWER}")
        refusal = CannotRun(
            f"is an {KIND} whose method {method.name!r} needs ExecuTorch's CPU kernels: "
            f"{some_of(kernels) or 'its control flow'}. {_RELOWER}"
        )
        if set(kernels) - {_COPY_KERNEL}:
            raise refusal

        for instruction in (step for chain in chains for step in chain.tables(_CHAIN_INSTRUCTIONS)):
            kind, call = instruction.number(0, "B"), instruction.table(1)
            if kind == _DELEGATE_CALL and not method.state:
                delegate = table.item(_METHOD_DELEGATES, call.number(0, "i"))
                method.calls.append(self._read_call(delegate, call.numbers(1, "i")))
            elif kind == _KERNEL_CALL and kernels:
                # A method that keeps its buffers outside the delegate ends by copying their new values in.
                arguments = call.numbers(1, "i")
                method.state[_entry(arguments, 0)] = _entry(arguments, 1)
            elif kind != _FREE_CALL:
                raise refusal
        touched = [*method.state, *method.state.values()]
        if not method.calls or len(set(touched)) < len(touched) or set(touched) & {*method.inputs, *method.outputs}:
            raise refusal

        passed = (index for call in method.calls for index in call.arguments)
        for index in dict.fromkeys([*method.inputs, *method.outputs, *touched, *passed]):
            self._read_tensor(method, index, table.item(_METHOD_VALUES, index))
        trees = table.table(_METHOD_TREES)
        for indexes, keys in (
            (method.outputs, _dict_keys(trees.text(1))),
            (method.inputs, _dict_keys(trees.text(0), 1)),
        ):
            # Keyword arguments come last.
            for index, key in zip(reversed(indexes), reversed(keys), strict=False):
                method.tensors[index] = dataclasses.replace(method.tensors[index], name=key)
        return method

    def _segment(self, index: int) -> tuple[int, int]:
        segment = self._program.item(_PROGRAM_SEGMENTS, index)
        return self._segments_start + segment.number(0, "Q"), segment.number(1, "Q")

    def _read_call(self, delegate: Table, arguments: tuple[int, ...]) -> DelegateCall:
        reference = delegate.table(_DELEGATE_DATA)
        is_segment, index = reference.number(0, "b"), reference.number(1, "I")
        place = self._segment(index) if is_segment else self._program.item(_PROGRAM_INLINE, index).vector(0)
        settings = [row.nested(1) for row in delegate.tables(_DELEGATE_SETTINGS) if row.text(0) == "qnn_compile_spec"]
        return DelegateCall(place, arguments, any(map(_is_from_binary, settings)))

    def _read_tensor(self, method: Method, index: int, value: Table) -> None:
        where = f"is an {KIND} whose method {method.name!r} passes"
        if value.number(0, "B") != _TENSOR_VALUE:
            raise CannotRun(f"{where} a value that is not a tensor: export it with tensors only")
        tensor = value.table(1)
        extra, code, order = tensor.table(_TENSOR_EXTRA), tensor.number(_TENSOR_TYPE, "b"), tensor.data(_TENSOR_ORDER)
        if code not in _TYPES:
            raise CannotRun(f"{where} a tensor of torch's type {code}, which numpy cannot hold")
        if list(order) != sorted(order):
            raise CannotRun(f"{where} a tensor whose axes are stored in the order {list(order)}: make it contiguous")
        if extra.number(_EXTRA_IS_EXTERNAL, "b"):
            raise CannotRun(f"{where} a tensor that lies in a .ptd file: export it without external constants")
        spec = declared_spec(extra.text(_EXTRA_NAME), tensor.numbers(_TENSOR_SHAPE, "I"), _TYPES[code])
        method.tensors[index] = spec
        if position := tensor.number(_TENSOR_DATA, "I"):
            method.data[index] = self._file.span(self._data_start(tensor, position), spec.nbytes)

    def _data_start(self, tensor: Table, position: int) -> int:
        if tensor.has(_TENSOR_MEMORY):
            segment = tensor.table(_TENSOR_EXTRA).number(_EXTRA_STATE_SEGMENT, "Q")
            listing = self._program.item(_PROGRAM_STATE, segment)
        elif self._program.count(_PROGRAM_BUFFERS):
            return self._program.item(_PROGRAM_BUFFERS, position).vector(0)[0]
        else:
            listing = self._program.table(_PROGRAM_CONSTANTS)
        return self._segment(listing.number(0, "I"))[0] + _entry(listing.numbers(1, "Q"), position)
