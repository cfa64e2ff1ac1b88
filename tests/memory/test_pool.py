import dataclasses

import numpy as np
import pytest
from support import MIB, address, mapped_again

import sharedmem as sm


def test_arrays_are_plain_numpy():
    array = sm.empty((2, 3), "float32")
    assert type(array) is np.ndarray
    assert (array.shape, array.dtype, array.flags.c_contiguous, array.flags.writeable) == (
        (2, 3),
        "float32",
        True,
        True,
    )
    assert sm.empty(5).dtype == np.float64
    assert sm.empty(shape=[], dtype=np.int8).shape == ()
    assert sm.zeros((0, 3), "uint8").shape == (0, 3)


def test_the_fd_holds_the_array():
    array = sm.empty(1000, "uint16")
    array[:] = np.arange(1000)
    place = sm.locate(array)
    assert mapped_again(place.fd, place.offset, place.nbytes) == array.tobytes()


def test_many_small_buffers_share_one_fd(live):
    arrays = [sm.empty(100, "uint8") for _ in range(1000)]
    assert len({sm.locate(array).fd for array in arrays}) == 1
    assert all(address(array) % 256 == 0 for array in arrays)
    assert live() == 1000
    del arrays
    assert live() == 0


def test_a_large_buffer_has_a_region_of_its_own(live):
    small, large = sm.empty(8), sm.empty(8 * MIB, "uint8")
    assert sm.locate(large)[1:] == (0, 8 * MIB, 8 * MIB)
    assert sm.locate(large).fd != sm.locate(small).fd


@pytest.mark.parametrize("alignment", [1, 64, 512, 4096, 1 << 16, 1 << 21, 1 << 24])
@pytest.mark.parametrize("nbytes", [1, 5000, 5 * MIB])
def test_any_power_of_two_aligns(nbytes, alignment):
    buffer = sm.Buffer(nbytes, alignment)
    assert buffer.address % alignment == 0
    assert buffer.offset + nbytes <= sm.locate(buffer).region_nbytes


@pytest.mark.parametrize("nbytes", [1000, 6 * MIB])
def test_zeros_on_a_reused_block(nbytes):
    dirty = sm.empty(nbytes, "uint8")
    dirty[:] = 255
    place = address(dirty)
    del dirty
    clean = sm.zeros(nbytes, "uint8")
    assert address(clean) == place
    assert not clean.any()


def test_counters_and_trim(live):
    before = sm.stats()
    array = sm.empty(8 * MIB, "uint8")
    during = sm.stats()
    assert during.in_use_bytes - before.in_use_bytes == during.reserved_bytes - before.reserved_bytes == 8 * MIB
    assert during.regions == before.regions + 1
    del array
    assert sm.stats().peak_bytes >= during.in_use_bytes
    assert sm.stats().cached_bytes == 8 * MIB
    assert sm.trim() == 8 * MIB
    assert dataclasses.replace(sm.stats(), peak_bytes=before.peak_bytes, limit=before.limit) == before


def test_freed_regions_go_back_past_the_cache(live):
    arrays = [sm.empty(40 * MIB, "uint8") for _ in range(6)]
    del arrays
    assert 0 < sm.stats().cached_bytes <= 192 * MIB


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1,), ValueError, "negative"),
        (((2, -3),), ValueError, "negative"),
        ((2**70,), ValueError, "too large"),
        (((2**40, 2**40),), ValueError, "overflows"),
        (((0, 2**62, 2**62),), ValueError, "overflows"),
        (((1,) * 65,), ValueError, "dimensions"),
        ((2**50, "uint8"), MemoryError, "over the limit"),
        ((2**63 - 1, "uint8"), MemoryError, "over the limit"),
        ((1.5,), TypeError, "integer"),
        (("12",), TypeError, "integer"),
        ((None,), TypeError, "integer"),
        ((3, object), TypeError, "Python objects"),
        ((3, "T"), TypeError, "Python objects"),
        ((3, "U"), TypeError, "fixed size"),
        ((3, [("a", "O")]), TypeError, "Python objects"),
        ((3, "float31"), TypeError, "float31"),
    ],
)
@pytest.mark.parametrize("make", [sm.empty, sm.zeros, sm.Tensor])
def test_bad_shapes_and_dtypes(make, arguments, error, message):
    before = sm.stats().live_buffers
    with pytest.raises(error, match=message):
        make(*arguments)
    assert sm.stats().live_buffers <= before


@pytest.mark.parametrize("alignment", [0, -256, 3, 257, 2**31, 2**64])
def test_bad_alignments(alignment, manager):
    for make in (
        sm.Buffer,
        manager.alloc_mem,
        lambda n, a: sm.empty(n, alignment=a),
        lambda n, a: sm.Arena({}, alignment=a),
    ):
        with pytest.raises(ValueError, match="alignment"):
            make(16, alignment)


def test_numpy_allocator_shares_what_numpy_makes(tmp_path, live):
    np.save(tmp_path / "a.npy", np.arange(1000))
    with sm.numpy_allocator():
        made = [np.ones(10) * 2, np.zeros(5000), np.load(tmp_path / "a.npy"), np.fromiter(iter(range(999)), int)]
        grown = np.arange(4)
    grown.resize(100_000, refcheck=False)
    assert all(map(sm.is_shared, [*made, grown]))
    assert not sm.is_shared(np.ones(10))
    assert [array.sum() for array in (*made, grown)] == [20, 0, 499500, 498501, 6]
    del made, grown
    assert live() == 0


@pytest.mark.parametrize("debug", [False, True])
def test_growing_an_array_by_steps_copies_a_linear_amount(debug, live, recwarn):
    sm.configure(debug=debug)
    try:
        with sm.numpy_allocator():
            array = np.zeros(1, "int32")
        copied = 0
        for size in [*range(100, 600_000, 300), *range(600_000, 0, -3000)]:
            before, place = array.size, address(array)
            array.resize(size, refcheck=False)
            array[before:] = np.arange(before, size)
            copied += min(before, size) * (address(array) != place)
            assert sm.Buffer.from_address(address(array)).nbytes >= array.nbytes
        assert (array == np.arange(array.size)).all() and sm.is_shared(array)
        assert copied < 5 * 600_000 and sm.SharedBuffer().get_allocated_size(address(array)) <= 2 * array.nbytes
        del array
        assert live() == 0 and not recwarn
    finally:
        sm.configure(debug=False)


def test_the_blocks_also_work_as_decorators():
    @sm.numpy_allocator()
    @sm.no_copies()
    @sm.Buffer(1).cpu_access()
    def nested(depth):
        with pytest.raises(sm.CopyError):
            sm.asarray([1])
        return sm.is_shared(np.ones(3)) and (not depth or nested(depth - 1))

    assert nested(2) and nested(0) and not sm.is_shared(np.ones(3)) and sm.asarray([1])
    with (block := sm.no_copies()), pytest.raises(RuntimeError, match="in use already"), block:
        pass
    assert sm.asarray([1])
