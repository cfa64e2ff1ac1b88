"""Runs only in the VM of `make test-vm`, where nothing is faked."""

import ctypes
import fcntl
import os
import struct

import numpy as np
import psutil
import pytest
from graphs import adder
from support import MIB

import qnn_exec as qe
import sharedmem as sm

DMA_HEAP_IOCTL_ALLOC = 0xC0184800


def is_dma_buf(fd):
    return os.readlink(f"/proc/self/fd/{fd}").startswith("/dmabuf")


def camera_frame(nbytes, access):
    heap = os.open("/dev/dma_heap/system", os.O_RDONLY)
    request = bytearray(struct.pack("QIIQ", nbytes, 0, access, 0))
    fcntl.ioctl(heap, DMA_HEAP_IOCTL_ALLOC, request)
    os.close(heap)
    return struct.unpack("QIIQ", request)[1]


def test_the_default_is_libcdsprpc_and_it_knows_our_regions(manager):
    buffer, library = sm.Buffer(1000), ctypes.CDLL("libcdsprpc.so.1")
    assert sm.stats().provider == "rpcmem" and is_dma_buf(buffer.fd)
    assert library.rpcmem_to_fd(ctypes.c_void_p(manager.get_unaligned_addr(buffer.address))) == buffer.fd


@pytest.mark.parametrize("provider", ["dma_heap", "rpcmem"])
def test_regions_are_dma_bufs_and_go_back(provider, live):
    sm.configure(provider=provider)
    fds = psutil.Process().num_fds()
    for _ in range(20):
        assert is_dma_buf(sm.Buffer(MIB, shareable=True).fd)
    assert psutil.Process().num_fds() == fds
    # The heap itself would answer this with SIGKILL.
    with pytest.raises(MemoryError, match="over the limit"):
        sm.empty(psutil.virtual_memory().available + MIB, "uint8")


@pytest.mark.parametrize("access", [os.O_RDWR, os.O_RDONLY])
def test_adopting_a_foreign_dma_buf(access):
    frame = sm.Buffer.from_fd(camera_frame(8192, access))
    assert (frame.nbytes, frame.readonly) == (8192, access == os.O_RDONLY)
    with frame.cpu_access():
        assert not any(bytes(frame))


def test_cpu_access_reaches_the_kernel():
    frame = sm.Buffer.from_fd(camera_frame(4096, os.O_RDWR))
    # Only a real ioctl can notice that the fd is no longer a dma-buf.
    os.dup2(os.memfd_create("not a dma-buf"), frame.fd)
    with pytest.raises(OSError, match="ioctl"), frame.cpu_access():
        pass


def test_a_graph_runs_through_sim_on_rpcmem():
    x = sm.asarray(np.arange(64), "float32")
    assert sm.stats().provider == "rpcmem" and is_dma_buf(sm.locate(x).fd)
    with qe.compile([adder()], backend="sim") as context, sm.profile() as profile:
        y = context.graph().run({"a": x, "b": x})["y"]
    np.testing.assert_allclose(y, 2 * x, rtol=1e-2)
    assert (profile.registered_bytes, profile.copies) == (3 * 256, [])
