"""Writes small .tflite files, laid out as LiteRT's ahead-of-time compiler lays them out."""

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

DISPATCH = "DISPATCH_OP"
TYPES = {"float32": 0, "int32": 2, "uint8": 3, "string": 5}
BINARIES_START = 4096


def _table(builder, fields):
    """From {field: value}, where a value is an int, text, bytes, a numpy array or a list of such dicts."""
    offsets = {}
    for field, value in fields.items():
        if isinstance(value, str):
            offsets[field] = builder.CreateString(value)
        elif isinstance(value, bytes):
            offsets[field] = builder.CreateByteVector(value)
        elif isinstance(value, np.ndarray):
            offsets[field] = builder.CreateNumpyVector(value)
        elif isinstance(value, list):
            items = [_table(builder, item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            offsets[field] = builder.EndVector()
    builder.StartObject(max(fields) + 1)
    for field, value in fields.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            builder.PrependInt32Slot(field, value, 0)
    return builder.EndObject()


def tflite(binary, tensors, inputs, outputs, ops, key="serving_default", aliases=None):
    """`tensors` are (name, shape, type). `ops` are (a graph's name or a builtin's number, inputs, outputs)."""
    kinds = list(dict.fromkeys(DISPATCH if isinstance(op[0], str) else op[0] for op in ops))

    def op(what, reads, writes):
        fields = {1: np.int32(reads), 2: np.int32(writes)}
        if not isinstance(what, str):
            return {0: kinds.index(what), **fields}
        options = {"bytecode_offset": BINARIES_START, "bytecode_size": len(binary), "name": what}
        return {0: kinds.index(DISPATCH), **fields, 5: bytes(flexbuffers.Dumps(options))}

    def named(indexes):
        return [{0: (aliases or {}).get(index, tensors[index][0]), 1: index} for index in indexes]

    subgraph = {
        0: [{0: np.int32(shape), 1: TYPES[kind], 3: name} for name, shape, kind in tensors],
        1: np.int32(inputs),
        2: np.int32(outputs),
        3: [op(*row) for row in ops],
    }
    model = {0: 3, 1: [{1: kind, 3: 32} if kind == DISPATCH else {3: kind} for kind in kinds], 2: [subgraph]}
    if key:
        model[7] = [{0: named(inputs), 1: named(outputs), 2: key}]
    builder = flatbuffers.Builder()
    builder.Finish(_table(builder, model), b"TFL3")
    return bytes(builder.Output()).ljust(BINARIES_START, b"\0") + binary
