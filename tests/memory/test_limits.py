import os

import numpy as np
import psutil
import pytest
from child import in_child, run_child
from support import MIB, raises

import sharedmem as sm
from sharedmem._os import system


def test_past_the_limit_the_pool_trims_retries_and_gives_figures():
    def child():
        sm.empty(20 << 20, "uint8")
        assert sm.stats().cached_bytes == 20 << 20
        _kept = sm.empty(25 << 20, "uint8")
        assert sm.stats().reserved_bytes == 25 << 20
        print(raises(MemoryError, sm.empty, 10 << 20, "uint8"))
        _small = [sm.empty(1 << 20, "uint8") for _ in range(4)]
        assert sm.stats().reserved_bytes <= sm.stats().limit == 32 << 20
        with sm.numpy_allocator():
            raises(MemoryError, np.ones, 10 << 20)
        sm.configure(limit="auto")
        sm.empty(10 << 20, "uint8")

    message = run_child(child, env={"SHAREDMEM_LIMIT": "32 MiB"}).stdout
    assert all(figure in message for figure in ("10485760 bytes", "limit of 33554432", "25.0 MiB in 1 buffers"))


@in_child
def test_a_tiny_limit_still_serves_tiny_arrays():
    sm.configure(limit=8192)
    assert len([sm.empty(8) for _ in range(20)]) == 20


@pytest.mark.parametrize("limit", ["lots", "-1", -1, "1,5G"])
def test_a_bad_limit_changes_nothing(limit):
    before = sm.stats().limit
    with pytest.raises(ValueError, match="limit"):
        sm.configure(limit=limit)
    assert sm.stats().limit == before


def test_the_default_limit_follows_free_memory(monkeypatch, live):
    reading = psutil.virtual_memory()
    assert sm.stats().limit < reading.total
    monkeypatch.setattr(system, "available_memory", lambda: 50 * MIB)
    with pytest.raises(MemoryError, match="over the limit"):
        sm.empty(48 * MIB, "uint8")
    monkeypatch.undo()
    assert sm.empty(48 * MIB, "uint8").nbytes


@pytest.mark.parametrize("line", ["MemAvailable:    7000 kB", "MemAvailable:       0 kB", ""])
@pytest.mark.needs("proc")
def test_free_memory_is_the_kernels_figure_or_else_psutils(monkeypatch, line):
    reading = psutil.virtual_memory()
    assert system.available_memory() == pytest.approx(reading.available, rel=0.5)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: reading._replace(available=5))
    monkeypatch.setattr(system, "_read", lambda path: f"MemFree:    9 kB\n{line}\n")
    assert system.available_memory() == (7000 * 1024 if "7" in line else 5)


@pytest.mark.parametrize(
    ("membership", "mount", "unlimited"), [("0::/a/b", "", "max"), ("4:memory:/a/b\n3:cpu:/", "memory", str(2**63))]
)
@pytest.mark.needs("proc")
def test_the_tightest_cgroup_counts(tmp_path, membership, mount, unlimited):
    files = system._CGROUP_V1 if mount else system._CGROUP_V2
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    for group, limit in (("a", "1000"), ("a/b", unlimited)):
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        for name, text in ((files[0], limit), (files[1], "700"), ("memory.stat", f"anon 5\n{files[2]} 100")):
            (folder / name).write_text(text + "\n")
    assert min(system.headrooms(tmp_path)) == 400


@pytest.mark.needs("rlimits")
@in_child(env={"SHAREDMEM_PROVIDER": "memfd"})
def test_memory_that_cannot_be_backed_fails_at_allocation():
    import resource

    backed = sm.Buffer(8 << 20)
    assert os.fstat(backed.fd).st_blocks * 512 >= 8 << 20
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    assert "memfd refused" in raises(MemoryError, sm.empty, 8 << 20, "uint8")
    sm.empty(1000)[:] = 1


@pytest.mark.needs("rlimits")
@in_child
def test_running_out_of_fds():
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
    held = []
    message = raises(MemoryError, lambda: [held.append(sm.Buffer(1, shareable=True)) for _ in range(50)])
    assert "out of file descriptors" in message and "ulimit" in message
    assert "open files" in raises(MemoryError, sm.Buffer.from_fd, held[0].fd)
    held.clear()
    sm.Buffer(1, shareable=True)
