"""Small graphs and probes that several tests share."""

import functools

import numpy as np

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._qnn import abi, libraries


def adder(name="main", shape=(64,), dtype="float32"):
    """y = a + b"""
    builder = qe.GraphBuilder(name)
    operands = [builder.input(operand, shape, dtype) for operand in "ab"]
    builder.output(builder.op("ElementWiseAdd", operands, shape, name="y"))
    return builder


def doubler(name="main", count=1, shape=(64,), dtype="float32"):
    """y0 = x0 + x0, and so on"""
    builder = qe.GraphBuilder(name)
    for index in range(count):
        x = builder.input(f"x{index}", shape, dtype)
        builder.output(builder.op("ElementWiseAdd", [x, x], shape, name=f"y{index}"))
    return builder


def luma_reader(shape):
    """y = luma, as floats"""
    builder = qe.GraphBuilder()
    builder.output(builder.op("Cast", [builder.input("luma", shape, "uint8")], shape, "float32", name="y"))
    return builder


def projector(name, weights, rows=1):
    """y = x @ weights. Given a shape instead of weights, it leaves them to named data."""
    builder = qe.GraphBuilder(name)
    w = (
        builder.constant("w", shape=weights, dtype="float32")
        if isinstance(weights, tuple)
        else builder.constant("w", weights)
    )
    builder.output(
        builder.op("MatMul", [builder.input("x", (rows, w.shape[0]), "float32"), w], (rows, w.shape[1]), name="y")
    )
    return builder


def noise(*shape, seed=0):
    return sm.asarray(np.random.default_rng(seed).uniform(-1, 1, shape), "float32")


def assert_close(actual, expected, tolerance=1e-2):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@functools.cache
def sim_library():
    return libraries.load(libraries.find_backend("sim"))


_callbacks = []  # For good: a context may be collected long after its test.


def wrapped_api(api, **wrappers):
    """A copy of a backend's table of functions, in which each wrapper is called with the real function first."""
    copy = abi.ffi.new("backend_interface *", api[0])
    for name, wrapper in wrappers.items():
        real = getattr(api, name)
        _callbacks.append(abi.ffi.callback(abi.ffi.typeof(real), functools.partial(wrapper, real), error=1100))
        setattr(copy, name, _callbacks[-1])
    _callbacks.append(copy)
    return copy


class SimCounts:
    """sim's own counters, as differences from when this was made."""

    def __init__(self):
        self._before = self._read()

    def _read(self):
        counters = abi.ffi.new("sim_counters *")
        sim_library().qnn_sim_read_counters(counters)
        return counters

    def __getattr__(self, name):
        return getattr(self._read(), name) - getattr(self._before, name)
