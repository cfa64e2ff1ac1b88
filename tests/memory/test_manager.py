import concurrent.futures

import numpy as np
import pytest
from support import address, mapped_again

import sharedmem as sm
from sharedmem import runtime


def test_there_is_one_manager(manager):
    assert sm.SharedBuffer() is sm.SharedBuffer.instance() is manager


def test_the_pool_by_address(manager, live):
    start = manager.alloc_mem(1000, 4096)
    assert start % 4096 == 0 and manager.is_allocated(start) and not manager.is_allocated(start + 256)
    assert 1000 <= manager.get_allocated_size(start) < 1000 + 256
    memoryview(sm.Buffer.from_address(start))[:5] = b"hello"
    fd, offset = manager.mem_to_fd(start), start - manager.get_unaligned_addr(start)
    assert mapped_again(fd, offset, 5) == b"hello"
    assert manager.mem_to_fd(start + 999) == fd
    manager.free_mem(start)
    assert not manager.is_allocated(start) and live() == 0


def test_unknown_addresses_are_errors(manager):
    freed = manager.alloc_mem(64)
    manager.free_mem(freed)
    with sm.numpy_allocator():
        temporary = address(np.empty(3))
    for unknown in (0, 1, freed, temporary, address(np.ones(3)), 2**62):
        assert not manager.is_allocated(unknown)
        assert manager.get_custom_mem_base(unknown) is None
        for method in (manager.free_mem, manager.mem_to_fd, manager.get_allocated_size, manager.get_unaligned_addr):
            with pytest.raises(ValueError, match=hex(unknown)):
                method(unknown)


def test_free_mem_cannot_free_what_it_does_not_hold(manager, live):
    with sm.numpy_allocator():
        by_numpy = np.ones(10)
    array, raw = sm.empty(10), manager.alloc_mem(1024)
    for start in (address(array), address(by_numpy), raw + 256):
        with pytest.raises(ValueError, match="alloc_mem"):
            manager.free_mem(start)
    view = sm.Buffer.from_address(raw + 24)
    manager.free_mem(raw)
    with pytest.raises(ValueError, match="freed already"):
        manager.free_mem(raw)
    assert (live(), len(view), manager.is_allocated(raw)) == (3, 1000, False)
    view.close()
    assert live() == 2


def test_freeing_a_block_forgets_its_tensors(manager):
    block = manager.alloc_mem(4096)
    info = sm.CustomMemTensorInfo(block, block + 512, 512, 32, [2, 4], "float32")
    manager.add_custom_mem_tensor_addr(block + 256, block)
    manager.add_custom_mem_tensor_info(info)
    assert manager.get_custom_mem_base(block + 256) == manager.get_custom_mem_base(block + 512) == block
    assert info in manager.custom_mem_tensor_infos()
    manager.free_mem(block)
    assert manager.alloc_mem(4096) == block
    assert manager.get_custom_mem_base(block + 256) is None
    assert info not in manager.custom_mem_tensor_infos()
    manager.free_mem(block)


def test_descriptions_are_checked(manager):
    buffer = sm.Buffer(1024)
    block = buffer.address
    with pytest.raises(ValueError, match="inside the block"):
        manager.add_custom_mem_tensor_addr(block + 1024, block)
    with pytest.raises(ValueError, match="inside the block"):
        manager.add_custom_mem_tensor_info(sm.CustomMemTensorInfo(block, block + 1000, 1000, 32, (8,), "float32"))
    with pytest.raises(ValueError, match="pos is 0"):
        sm.CustomMemTensorInfo(block, block + 8, 0, 32, (8,), "float32")
    with pytest.raises(ValueError, match="takes 32"):
        sm.CustomMemTensorInfo(block, block, 0, 16, (8,), "float32")


def test_an_arenas_tensors_are_listed(manager):
    before = manager.custom_mem_tensor_infos()
    arena = sm.Arena({"k": ((2, 2), "float16"), "v": (3, "int8")})
    added = manager.custom_mem_tensor_infos() - before
    assert {(info.pos, info.tensor_bytes, info.shape) for info in added} == {(0, 8, (2, 2)), (256, 3, (3,))}
    assert manager.get_custom_mem_base(arena["v"].address) == arena.buffer.address
    del arena
    assert not added & manager.custom_mem_tensor_infos()


def test_every_method_from_many_threads(manager, live):
    def work(size):
        for _ in range(50):
            block = manager.alloc_mem(size)
            info = sm.CustomMemTensorInfo(block, block + 8, 8, 8, (8,), "uint8")
            manager.add_custom_mem_tensor_info(info)
            assert manager.get_custom_mem_base(block + 8) == block and info in manager.custom_mem_tensor_infos()
            manager.add_custom_mem_tensor_addr(block + 16, block)
            assert manager.get_custom_mem_base(block + 16) == block
            assert manager.is_allocated(block) and manager.get_allocated_size(block) >= size
            place = (manager.mem_to_fd(block), block - manager.get_unaligned_addr(block))
            assert place == sm.locate(sm.Buffer.from_address(block))[:2]
            manager.free_mem(block)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(100, 8100, 1000)))
    assert live() == 0


def test_a_runtime_hears_of_each_live_description_once(manager):
    def describe():
        block = manager.alloc_mem(8)
        manager.add_custom_mem_tensor_info(info := sm.CustomMemTensorInfo(block, block, 0, 8, (8,), "uint8"))
        return info

    start, _ = runtime.described_tensors(0)
    first, dead, second = describe(), describe(), describe()
    manager.free_mem(dead.custom_mem)
    cursor, infos = runtime.described_tensors(start)
    assert infos == [first, second] and runtime.described_tensors(cursor) == (cursor, [])
    for _ in range(500):
        manager.free_mem(describe().custom_mem)
        manager.add_custom_mem_tensor_info(first)
    assert runtime.described_tensors(cursor)[1] == [first] and len(manager._described) < 100
    for info in (first, second):
        manager.free_mem(info.custom_mem)
