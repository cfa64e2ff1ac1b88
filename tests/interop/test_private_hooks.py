"""Each private hook into torch, numpy, multiprocessing and CPython fails loudly on a version that lacks it."""

import shutil
import sys
import warnings
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from child import in_child
from support import raises, run

import sharedmem as sm
from sharedmem import runtime


def test_a_torch_without_the_swap_call_warns(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.UntypedStorage, "_swap_data_ptr_", property(), raising=False)
    with pytest.warns(RuntimeWarning, match="has no UntypedStorage._swap_data_ptr_"):
        assert runtime.view_of(torch.ones(3)).tolist() == [1, 1, 1]
    with warnings.catch_warnings(action="error"):
        assert sm.is_shared(runtime.view_of(sm.Tensor(3).torch()))


@pytest.mark.needs("torch allocator")
def test_a_torch_whose_storages_hide_their_address_is_refused(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(sm._core, "is_torch_hooked", lambda: False)
    monkeypatch.setattr("sharedmem._interop.torch_allocator._checked_allocator", lambda symbols: (0, 0))
    monkeypatch.setattr(torch.UntypedStorage, "_cdata", property(), raising=False)
    with pytest.raises(RuntimeError, match="have no _cdata"), sm.torch_allocator():
        pass


def assert_profile_cannot_watch(monkeypatch, what):
    monkeypatch.setattr("sharedmem._profiling.libraries._problems", {})
    with pytest.warns(RuntimeWarning, match=f"cannot watch {what}"), sm.profile(libraries=True) as profile:
        np.ones(100)
    assert f"not watched: {what}" in profile.table() and profile.temporaries[0].nbytes == 800


def test_a_numpy_whose_copyto_has_moved_warns(monkeypatch):
    monkeypatch.delitem(sys.modules, "numpy._core._multiarray_umath")
    assert_profile_cannot_watch(monkeypatch, "copies into existing numpy arrays")


@pytest.mark.needs("torch allocator")
@pytest.mark.parametrize(
    ("name", "what"), [("Generator", "the lines of torch's new tensors"), ("Tensor", "copies into existing torch")]
)
def test_a_torch_whose_types_differ_warns(monkeypatch, name, what):
    torch = pytest.importorskip("torch")
    with sm.torch_allocator():
        pass
    monkeypatch.setattr(torch, name, type(name, (type("Base", (), {}),), {}))
    assert_profile_cannot_watch(monkeypatch, what)


@pytest.mark.parametrize(
    "hook", ["resource_sharer._resource_sharer", "reduction.send_handle", "context.get_spawning_popen"]
)
def test_a_multiprocessing_that_differs_is_refused(monkeypatch, live, hook):
    buffer = sm.Buffer(1, shareable=True)
    monkeypatch.delattr(f"multiprocessing.{hook}")
    with pytest.raises(RuntimeError, match=f"internals differ.*{hook.partition('.')[2]}"):
        ForkingPickler.dumps(buffer)
    buffer.close()
    assert live() == 0


@in_child
def test_a_worker_whose_target_is_hidden_is_refused():
    # The main process has no `_target`, and here passes for a child.
    with mock.patch("multiprocessing.parent_process"):
        assert "'_target'" in raises(RuntimeError, ForkingPickler.dumps, sm.Buffer(1, shareable=True))


@pytest.mark.parametrize(
    ("symbols", "error"),
    [
        ([b"PyThreadState_GetUnchecked", b"_PyThreadState_UncheckedGet"], "ImportError: sharedmem needs"),
        pytest.param([b"PyThreadState_Next"], "RuntimeError: cannot hook", marks=pytest.mark.needs("torch allocator")),
    ],
)
def test_a_python_without_a_symbol_is_refused(tmp_path, symbols, error):
    """A copy of the extension asks for names that no Python has."""
    core = Path(sm._core.__file__)
    copy = shutil.copytree(core.parent, tmp_path / "sharedmem", ignore=shutil.ignore_patterns("_native")) / core.name
    for symbol in symbols:
        copy.write_bytes(copy.read_bytes().replace(symbol, symbol.upper()))
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import sharedmem; sharedmem._core.hook_torch(0, 0)"
    assert error in run(sys.executable, "-c", code, status=1).stderr
