"""Numbers and layouts for the tests of the conversion kernels."""

import threading

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [*map(np.dtype, ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]), BFLOAT16]

_LIMITS = [sign * 2.0**bits + step for bits in (7, 8, 15, 16, 31) for sign in (1, -1) for step in (-1, -0.5, 0, 0.5)]
_EDGES = [0.0, -0.0, 0.5, 1.5, 2.5, -0.5, -1.5, 65504, 65519.99, 65520, 2.0**32, 2.0**63, -(2.0**63), 2.0**64, 3e38]
_EDGES += [1e300, -1e300, 3e-8, 6e-5, 1e-40, 1e-310, np.inf, -np.inf, *_LIMITS]


def is_integer(dtype):
    return dtype.kind in "iu"


def samples(random, dtype, count, with_nan=True):
    """Edge cases, ordinary numbers and random bit patterns, shuffled."""
    if dtype.kind == "b":
        return random.integers(2, size=count).astype(bool)
    patterns = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    with np.errstate(all="ignore"):
        if is_integer(dtype):
            limits = np.iinfo(dtype)
            chosen = np.array([limits.min, limits.max, limits.max - 1, *range(20)], dtype)
            patterns = patterns >> random.integers(8 * dtype.itemsize, size=count).astype(dtype)
        else:
            chosen = np.array([np.nan, *_EDGES, *random.normal(0, 100, 40)]).astype(dtype)
        values = random.permutation(np.concatenate([chosen, patterns])[:count])
        if not with_nan:
            values[values != values] = 1
    return values


def laid_out(random, shape, dtype, may_repeat=False):
    """Zeros with shuffled axes, gaps, reversals, odd addresses or swapped bytes, and the memory behind them."""
    if dtype != BFLOAT16 and random.random() < 0.1:
        dtype = dtype.newbyteorder()
    strides, extent, offset = [0] * len(shape), dtype.itemsize, int(random.choice([0, 0, 1, 3]))
    for axis in random.permutation(len(shape)) if random.random() < 0.6 else reversed(range(len(shape))):
        if may_repeat and random.random() < 0.1:
            continue
        stride = int(random.choice([extent] * 5 + [2 * extent, extent + 1, extent + dtype.itemsize]))
        extent = stride * shape[axis]
        if random.random() < 0.2:
            offset, stride = offset + extent - stride, -stride
        strides[axis] = stride
    memory = np.zeros(extent + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, offset, strides), memory


def assert_same(actual, expected, case=None):
    """Bit for bit, except that any NaN equals any other."""
    actual = actual.astype(actual.dtype.newbyteorder("="))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (actual.view(bits) != expected.view(bits)) & ((actual == actual) | (expected == expected))
    assert not differs.any(), (case, actual[differs][:5], expected[differs][:5])


def is_seen_halfway(out, write):
    """Whether this thread can run while another is inside `write(number)`, which fills the vector `out` with it."""
    done = threading.Event()

    def keep_writing():
        for number in range(1, 2000):
            if not done.is_set():
                write(number)

    worker, was_seen = threading.Thread(target=keep_writing), False
    ends = memoryview(out)[:: out.size - 1]
    worker.start()
    while worker.is_alive() and not was_seen:
        first, last = ends.tolist()  # One call, which holds the GIL throughout.
        was_seen = first != last
    done.set()
    worker.join()
    return was_seen
