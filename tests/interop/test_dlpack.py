import asyncio
import concurrent.futures
import ctypes
import gc
from pathlib import Path

import dlpack
import jax
import numpy as np
import pytest
import torch
import tvm_ffi
from child import in_child, run_child
from support import PROJECT, TESTS, address, compile_c, mapped_again, memfd

import sharedmem as sm

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
CONSUMERS = {
    "numpy": (np.from_dlpack, address),
    "torch": (torch.from_dlpack, torch.Tensor.data_ptr),
    "jax": (jax.dlpack.from_dlpack, lambda array: array.unsafe_buffer_pointer()),
    "tvm_ffi": (tvm_ffi.from_dlpack, lambda tensor: tensor.data_ptr()),
}

pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@pytest.fixture(scope="module")
def consumer(tmp_path_factory):
    """Building it is also the check of our layouts against the official header."""
    header = next(Path(tvm_ffi.__file__).parent.rglob("dlpack/dlpack.h"))
    folders = [f"-I{header.parent.parent}", f"-I{PROJECT / 'sharedmem/_native/python'}"]
    return compile_c(
        tmp_path_factory.mktemp("c") / "consumer.so", "-shared", "-fPIC", *folders, TESTS / "native/dlpack_consumer.c"
    )


def ask(consumer, function, capsule):
    return getattr(ctypes.CDLL(consumer), function)(ctypes.c_void_p(pointer_in(capsule, b"dltensor_versioned")))


def read_only_tensor():
    return sm.Buffer.from_fd(memfd(bytes(16)), readonly=True).tensor(4, "int32")


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
@pytest.mark.parametrize("peer", CONSUMERS)
def test_a_round_trip_keeps_address_dtype_and_values(peer, dtype):
    tensor = sm.Tensor((2, 3), dtype)
    tensor.numpy()[...] = np.arange(6).reshape(2, 3)
    take, address_of = CONSUMERS[peer]
    if (peer, dtype) == ("numpy", "bfloat16"):
        with pytest.raises((RuntimeError, BufferError), match="dtype"):
            take(tensor)
        return
    with jax.enable_x64():
        theirs = take(tensor)
        back = sm.asarray(theirs, copy=False)
    # tvm-ffi carries complex types, but has no names for them.
    assert (peer, dtype[:7]) == ("tvm_ffi", "complex") or str(theirs.dtype).removeprefix("torch.") == dtype
    assert address_of(theirs) == address(back) == tensor.address
    assert back.dtype == tensor.dtype and np.array_equal(back, tensor.numpy())


def test_a_round_trip_with_pydlpack():
    tensor = sm.Tensor((2, 3), "float32")
    described = dlpack.todict(tensor.__dlpack__())["dl_tensor"]
    assert (described["data"], described["shape"], described["byte_offset"]) == (tensor.address, (2, 3), 0)
    assert address(sm.asarray(dlpack.asdlpack(memoryview(tensor)), copy=False)) == tensor.address


def test_writes_through_numpy_and_torch_are_seen():
    tensor = sm.Tensor(2, torch.int32)
    np.from_dlpack(tensor)[0], tensor.torch()[1] = 5, 6
    assert tensor.numpy().tolist() == [5, 6]
    assert sm.locate(tensor.torch()[1:]).offset == tensor.buffer.offset + 4


def test_odd_sizes_in_an_arena_reach_jax_in_place():
    for tensor in sm.Arena({str(size): (size, "uint8") for size in (1, 3, 65)}).values():
        assert jax.dlpack.from_dlpack(tensor, copy=False).unsafe_buffer_pointer() == tensor.address


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalar_and_empty_shapes(shape):
    assert np.from_dlpack(sm.Tensor(shape)).shape == tuple(sm.Tensor(shape).torch().shape) == shape


@pytest.mark.needs("gcc")
def test_the_arguments(consumer):
    tensor = sm.Tensor((2, 3), "int8")
    tensor.numpy()[...] = 4
    assert tensor.__dlpack_device__() == (1, 0)
    for version, name in ((None, '"dltensor"'), ((0, 8), '"dltensor"'), ((1, 0), "versioned"), ((2, 0), "versioned")):
        assert name in repr(tensor.__dlpack__(max_version=version, dl_device=(1, 0), stream=None, copy=False))
    assert ask(consumer, "flags_of", tensor.__dlpack__(max_version=(1, 0))) == 0
    assert ask(consumer, "flags_of", tensor.__dlpack__(max_version=(1, 0), copy=True)) == 2
    assert ask(consumer, "first_stride_of", tensor.__dlpack__(max_version=(1, 0))) == 3
    duplicate = np.from_dlpack(tensor, copy=True)
    assert address(duplicate) != tensor.address and (duplicate == 4).all()
    for options, error in (
        ({"stream": 1}, ValueError),
        ({"dl_device": (16, 0)}, BufferError),
        ({"max_version": 1}, TypeError),
        ({"other": 1}, TypeError),
    ):
        with pytest.raises(error):
            tensor.__dlpack__(**options)
    for dtype in ("longdouble", ">i4", "datetime64[s]"):
        with pytest.raises(BufferError, match="no type"):
            sm.Tensor(1, dtype).__dlpack__()


@pytest.mark.needs("gcc")
def test_read_only_memory(consumer):
    tensor = read_only_tensor()
    assert ask(consumer, "flags_of", tensor.__dlpack__(max_version=(1, 0))) == 1
    assert not np.from_dlpack(tensor).flags.writeable and np.from_dlpack(tensor, copy=True).flags.writeable
    for export in (tensor.__dlpack__, tensor.torch):
        with pytest.raises(BufferError, match="read-only"):
            export()


@in_child
def test_torch_ignoring_the_read_only_flag_harms_nobody():
    fd = memfd(bytes(16))
    torch.from_dlpack(sm.Buffer.from_fd(fd, readonly=True).tensor(4, "int32")).fill_(7)
    assert mapped_again(fd, 0, 16) == bytes(16)


def test_consumed_and_unconsumed_capsules_release_once(live):
    tensor = sm.Tensor(4, "int32")
    holders = [tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0)), tensor.torch(), np.from_dlpack(tensor)]
    del tensor
    while holders:
        assert live() == 1
        holders.pop()
        gc.collect()
    assert live() == 0


@pytest.mark.needs("gcc")
def test_the_deleter_on_a_native_thread_and_after_exit(consumer):
    def child(consumer):
        # PyDLL keeps the GIL while the thread runs, so a deleter that wanted it would hang.
        library, api, used = ctypes.PyDLL(consumer), ctypes.pythonapi, b"used_dltensor_versioned"
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p

        def consume():
            tensor = sm.Tensor(8 << 20, "int8")
            tensor.numpy()[0] = 42
            capsule = ctypes.py_object(tensor.__dlpack__(max_version=(1, 0)))
            pointer = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
            api.PyCapsule_SetName(capsule, used)
            return ctypes.c_void_p(pointer)

        managed = consume()
        assert sm.stats().live_buffers == 1
        library.delete_on_a_thread(managed)
        assert sm.stats().live_buffers == 0
        library.delete_after_exit(consume())
        _never_consumed = sm.Tensor(3).__dlpack__()

    assert run_child(child, consumer, timeout=60).stdout == "read 42 after exit\n"


def test_awkward_torch_tensors():
    looked_at = torch.ones(2)
    assert not sm.is_shared(looked_at) and not sm.is_shared(torch.ones(2, device="meta"))
    assert len(looked_at.resize_(1000)) == 1000
    assert sm.asarray(torch.ones(2, requires_grad=True)).tolist() == [1, 1]
    assert sm.asarray(torch.arange(6).reshape(2, 3).T).tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(TypeError, match="move it to the CPU"):
        sm.asarray(torch.ones(2, device="meta"))
    with pytest.raises(TypeError, match="to_dense"):
        sm.asarray(torch.eye(2).to_sparse())


def test_the_numpy_allocator_is_local_to_its_thread_and_task():
    def makes_shared():
        return sm.is_shared(np.ones(3))

    async def task(inside):
        with sm.numpy_allocator() if inside else memoryview(b""):
            await asyncio.sleep(0)
            return makes_shared()

    async def both():
        return await asyncio.gather(task(True), task(False))

    assert asyncio.run(both()) == [True, False]
    with sm.numpy_allocator(), concurrent.futures.ThreadPoolExecutor() as threads:
        assert (makes_shared(), threads.submit(makes_shared).result()) == (True, False)


def test_torch_writes_nv12_planes_in_place_and_leaves_the_padding():
    height, width, pitch = 1080, 1920, 2048
    rows = sm.zeros((height * 3 // 2, pitch), "uint8")
    frame = sm.Buffer.from_address(rows.ctypes.data)
    frame.tensor((height, width), "uint8", strides=(pitch, 1)).torch().fill_(1)
    frame.tensor((height // 2, width // 2), "uint8", pitch * height + 1, (pitch, 2)).torch().fill_(2)
    assert (rows[:height, :width] == 1).all() and (rows[height:, 1:width:2] == 2).all()
    assert not rows[:, width:].any() and not rows[height:, ::2].any()
