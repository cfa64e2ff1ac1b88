"""A chain while it is drawn: random shapes and values, and nodes that are computed as they are added."""

import math
import random

import numpy as np
import onnx.defs
from chains import Invalid, evaluate, fits_the_npu
from onnx import helper

# The compiler's time grows with a tensor's rows, far more than with their length.
_MOST_ROWS, _MOST_ELEMENTS = 200, 5000
_EXTENTS = (1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 16, 32, 33, 48, 64, 100)
_LONG_EXTENTS = (257, 768, 1025, 2500, 4099)
_VOCABULARY = 70001


def require(condition):
    if not condition:
        raise Invalid


class Draft(random.Random):
    """`stored` is the type that a quantized chain keeps its floats in, and otherwise None."""

    def start(self, prefix, opset, stored):
        self.prefix, self.opset, self.stored = prefix, opset, stored
        self.numbers = np.random.default_rng(self.getrandbits(64))
        self.nodes, self.inputs, self.constants, self.values = [], {}, {}, {}
        # The tensors along the chain, and each dequantized one's scale and zero point.
        self.results, self.quantization = [], {}

    def chance(self, probability):
        return self.random() < probability

    def maybe(self, value, probability=0.5):
        """Returns the value or None, which leaves an attribute or an input out."""
        return value if self.chance(probability) else None

    def flag(self):
        return self.choice((None, 0, 1))

    def extent(self):
        return self.choice(_EXTENTS)

    def shape(self, rank):
        shape = [self.extent() for _ in range(rank)]
        if rank and self.chance(0.03):
            shape[self.randrange(rank)] = self.choice(_LONG_EXTENTS)
        while math.prod(shape) > _MOST_ELEMENTS or math.prod(shape[:-1]) > _MOST_ROWS:
            axis = self.choices(range(rank), shape)[0]
            shape[axis] = (shape[axis] + 1) // 2
        return (*[1] * (rank - 1), _VOCABULARY) if 0 < rank < 4 and self.chance(0.003) else tuple(shape)

    def axis(self, rank):
        require(rank > 0)
        return self.randrange(-rank * (self.opset >= 11), rank)

    def axes(self, rank):
        require(rank > 0)
        return [
            axis - rank * self.chance(0.3 * (self.opset >= 11))
            for axis in self.sample(range(rank), self.randint(1, min(rank, 3)))
        ]

    def broadcasting_with(self, shape):
        if self.chance(0.3):
            return shape
        other = [self.choice((1, extent if extent > 1 else self.choice((1, 1, 3)))) for extent in shape]
        return (2, *other) if len(shape) < 6 and self.chance(0.08) else tuple(other[self.randint(0, len(shape)) :])

    def array(self, shape, dtype, scale=None):
        """Returns random values. Half precision holds the floats exactly, so they need no allowance."""
        kind = np.dtype(dtype).kind
        if kind == "b":
            return np.asarray(self.numbers.random(shape) < self.choice((0.1, 0.5, 0.5, 0.9)))
        if kind in "iu":
            limits, reach = np.iinfo(dtype), scale or self.choice((3, 10, 10, 300, 300, 5000, 100_000, 20_000_000))
            return np.asarray(self.numbers.integers(max(limits.min, -reach), min(limits.max, reach) + 1, shape), dtype)
        values = self.numbers.standard_normal(shape) * (scale or self.choice((0.05, 1, 1, 1, 1, 3, 3, 10, 100, 2000)))
        if scale is None:
            values = self.choice((values, values, values, np.abs(values), values + 3, np.round(values * 2) / 2))
        return np.asarray(np.asarray(values).astype(np.float16), dtype)

    def _name(self, letter):
        return f"{letter}{len(self.values)}{self.prefix}"

    def _given(self, place, letter, value):
        name = self._name(letter)
        place[name] = self.values[name] = np.asarray(value)
        return name

    def constant(self, value, dtype=None):
        return self._given(self.constants, "c", np.asarray(value, dtype))

    def input(self, value):
        return self._quantized(self._given(self.inputs, "x", value))

    def operand(self, value, constant=0.5, channels=None):
        """Adds a constant or an input. A quantized constant may have a scale for each index of the axis `channels`."""
        value = np.asarray(value)
        if not self.chance(constant):
            return self.input(value)
        if self.stored is None or value.dtype != np.float32:
            return self.constant(value)
        if channels is None or self.opset < 13 or self.chance(0.5):
            scale, zero = self._range_of(value, self.choice((self.stored, self.stored, np.uint8)))
            channels = None
        else:
            others = tuple(axis for axis in range(value.ndim) if axis != channels)
            scale = np.float32(np.maximum(np.abs(value).max(others, keepdims=True), 1e-3) / 127)
            zero = np.zeros(scale.shape, np.int8)
        limits = np.iinfo(zero.dtype)
        steps = np.clip(np.rint(value / scale) + zero, limits.min, limits.max).astype(zero.dtype)
        parameters = (self.constant(each if channels is None else each.ravel()) for each in (scale, zero))
        return self._dequantized(self.constant(steps), *parameters, axis=channels)

    def bias(self, value, x, weights):
        """Adds a layer's bias, which quantizers keep in 32 bits at the product of the other two scales."""
        if x not in self.quantization or weights not in self.quantization:
            return self.operand(value, 0.9)
        scale = self.values[self.quantization[x][0]] * self.values[self.quantization[weights][0]]
        require(np.all(np.abs(value / scale) < 2**30))
        steps, zero = self.constant(np.rint(value / scale), np.int32), self.constant(np.zeros_like(scale, np.int32))
        return self._dequantized(steps, self.constant(scale), zero, axis=0 if scale.ndim else None)

    def partner(self, x):
        """Returns a second operand for x: an earlier tensor, as in a residual connection, or a new one."""
        value = self.values[x]
        alike = [n for n in self.results if (self.values[n].dtype, self.values[n].shape) == (value.dtype, value.shape)]
        if alike and self.chance(0.25):
            return self.choice(alike)
        other = self.array(self.broadcasting_with(value.shape), value.dtype)
        return self.operand(other, channels=self.maybe(self.randrange(other.ndim), 0.2) if other.ndim else None)

    def _range_of(self, value, stored):
        limits, low, high = np.iinfo(stored), min(float(value.min()), 0), max(float(value.max()), 1e-2)
        if stored == np.int16 or (stored == np.int8 and self.chance(0.5)):
            return np.float32(max(high, -low) / limits.max), stored(0)
        scale = (high - low) / (limits.max - limits.min)
        return np.float32(scale), stored(limits.min + round(-low / scale))

    def _dequantized(self, steps, scale, zero, axis=None):
        (name,) = self.add("DequantizeLinear", [steps, scale, zero], {"axis": axis})
        self.quantization[name] = (scale, zero)
        return name

    def _quantized(self, name, like=None):
        value = self.values[name]
        if self.stored is None or value.dtype != np.float32:
            return name
        calibrated = value * self.choice((1, 1, 1, 0.7))  # A model meets larger values than it was calibrated on.
        parameters = self.quantization.get(like) or tuple(map(self.constant, self._range_of(calibrated, self.stored)))
        return self._dequantized(*self.add("QuantizeLinear", [name, *parameters], {}), *parameters)

    def add(self, op, inputs, attributes, count=1):
        """Adds just this node, and returns its results' names."""
        outputs = [self._name("yzwv"[index]) for index in range(count)]
        node = helper.make_node(op, inputs, outputs, outputs[0], **attributes)
        self.values |= evaluate(node, self.opset, self.values)
        self.nodes.append(node)
        return outputs

    def node(self, op, *inputs, count=1, moves=False, **named):
        """Adds a node, quantizes its results in a quantized chain, and returns one of them.

        Each of `named` becomes an attribute or an input, whichever the opset has. A node that only `moves` values
        mostly keeps its input's quantization.
        """
        require(onnx.defs.has(op, self.opset))
        schema, attributes = onnx.defs.get_schema(op, self.opset), {}
        inputs, formal = [name or "" for name in inputs], [each.name for each in schema.inputs]
        for name, value in named.items():
            if value is not None and name in schema.attributes:
                attributes[name] = value
            elif value is not None and name in formal:
                inputs += [""] * (formal.index(name) + 1 - len(inputs))
                inputs[formal.index(name)] = self.constant(value)
        while not inputs[-1]:
            inputs.pop()
        outputs = self.add(op, inputs, attributes, count)
        for value in map(self.values.get, outputs):
            require(fits_the_npu(value) and value.ndim <= 6 and math.prod(value.shape[:-1]) <= 4 * _MOST_ROWS)
            require(value.size <= max(2 * _MOST_ELEMENTS, self.values[self.results[0]].size))
        return self._quantized(self.choice(outputs), inputs[0] if moves and self.chance(0.85) else None)
