"""Switching the watch on numpy, OpenCV and torch (_native/python/libraries.c), and knowing what it misses."""

import importlib.machinery
import math
import os
import sys
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from .. import _core, _fork
from .._interop import torch_allocator
from . import events

NOT_WATCHED = "the arrays and copies of numpy, torch and OpenCV; sm.profile(libraries=True) watches them"
NEVER_WATCHED = "copies inside QNN, the NPU's traffic beyond its compiler's estimate, and other processes"
NO_ARRAYS = (
    "memory that is no numpy array or torch tensor: bytes, PIL images, other libraries, and OpenCV's own scratch "
    "space; sm.profile(native=True) watches it"
)
NOT_MALLOC = "what C libraries map for themselves, and their allocations under 4 KiB"
WRITES = "writes through out=, dst=, in-place operators, put or a memoryview, and numpy arrays that grow by resizing"
_BASIC_INDICES = (int, np.integer, slice, type(None), type(Ellipsis))

_guard = _fork.LockOwner()
_wanted_by: list[object] = []
_problems: dict[str, None] = {}
_fork.in_child(_core.forget_other_threads)


def _cannot_watch(what: str) -> None:
    """Name it in every report from now on, and warn once, since `Profile.temporaries` cannot say so."""
    if what not in _problems:
        _problems[what] = None
        warnings.warn(f"sharedmem's profiler cannot watch {what}", RuntimeWarning, stacklevel=1)


def _family(base: type) -> tuple[type, ...]:
    children: list[type] = base.__subclasses__()
    return base, *(member for child in children for member in _family(child))


def _view_key(array: Any) -> tuple[Any, ...]:
    if isinstance(array, np.ndarray):
        return _core.address_of(array), array.shape, array.strides
    return array.data_ptr(), array.shape, array.stride()


def _bytes_copied(target: Any, key: Any, source: Any) -> int:
    """Return the bytes copied by `target[key] = source`, which has just succeeded."""
    # This library reports its own copies.
    if (caller := sys._getframe().f_back) and caller.f_code.co_filename.startswith(events.OUR_FOLDERS):
        return 0
    if isinstance(target, np.ndarray):
        target, kind = np.asarray(target), np.ndarray
    else:
        torch = sys.modules["torch"]
        # Subclasses stand in for tensors while a model is traced, and have no memory.
        if type(target) not in (torch.Tensor, torch.nn.Parameter) or not target.is_cpu or torch.jit.is_tracing():
            return 0
        kind = torch.Tensor
    keys = key if isinstance(key, tuple) else (key,)
    try:
        # One value is a fill, not a copy.
        count = len(source) if isinstance(source, list | tuple) else math.prod(getattr(source, "shape", ()))
        if count <= 1:
            return 0
        if not all(isinstance(index, _BASIC_INDICES) for index in keys):
            return int(count * target.itemsize)
        view = target[keys if Ellipsis in keys else (*keys, ...)]
        # `x[a:b] += y` ends by assigning a view to itself, which copies nothing.
        return 0 if isinstance(source, kind) and _view_key(source) == _view_key(view) else int(view.nbytes)
    except (RuntimeError, TypeError):
        return 0  # Sparse, nested, or otherwise without plain strides.


class _TorchImports:
    """A finder on `sys.meta_path` that watches a torch imported inside the profile. It never imports torch itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        finders = [finder for finder in sys.meta_path if finder is not self] if name == "torch" else ()
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = spec and spec.loader
        if isinstance(loader, importlib.machinery.SourceFileLoader):

            def execute_and_watch(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                loader.exec_module(module)
                _watch_torch()

            vars(loader)["exec_module"] = execute_and_watch
        elif spec:
            _cannot_watch("torch, which an unusual loader imported inside the profile; import it first")
        return spec


_torch_imports = _TorchImports()


def _watch_torch() -> None:
    if not _wanted_by or (torch := sys.modules.get("torch")) is None:
        return
    # Not under the lock: this may wait for another thread's import of torch, which ends by coming here.
    try:
        torch_allocator.install()
    except NotImplementedError as error:
        _problems[f"torch's new tensors ({error})"] = None  # A known limit of this system, so no warning.
    except RuntimeError as error:
        _cannot_watch(f"torch's new tensors ({str(error).partition('. Nothing')[0]})")
    with _guard._lock:
        if not _wanted_by:
            return
        sees_lines, sees_copies = _core.watch_torch(_family(torch.Tensor.__base__), torch.Generator)
    if not sees_lines:
        _cannot_watch("the lines of torch's new tensors among threads, which this release of torch does not allow")
    if not sees_copies:
        _cannot_watch("copies into existing torch tensors, which this release of torch does not allow")


def installed_folders() -> tuple[str, ...]:
    """Return the prefixes of the files of the standard library, of installed packages and of their commands."""
    packages = [folder for folder in sys.path if str(folder).endswith(("site-packages", "dist-packages"))]
    installed = (*packages, os.path.dirname(os.__file__), os.path.dirname(sys.executable or os.__file__))
    return tuple(os.path.join(folder, "") for folder in installed)


def _watch_numpy() -> None:
    _core.set_installed_prefixes((*events.NOT_THE_USERS, *installed_folders()))
    multiarray = sys.modules.get("numpy._core._multiarray_umath")
    sees_arrays, sees_copies = _core.watch_numpy(_bytes_copied, _family(np.ndarray), multiarray)
    if not sees_arrays:
        _cannot_watch("numpy's and OpenCV's new arrays, which this release of numpy does not allow")
    if not sees_copies:
        _cannot_watch("copies into existing numpy arrays, which this release of numpy does not allow")


def set_watching(profile: object, is_watching: bool) -> None:
    """Start or stop watching for this profile. This is safe to repeat after an interrupt."""
    with _guard._lock:
        events.set_member(_wanted_by, profile, is_watching)
        if not _wanted_by:
            _core.stop_watching()
        elif is_watching:
            _watch_numpy()
        if (awaits_torch := bool(_wanted_by) and "torch" not in sys.modules) != (_torch_imports in sys.meta_path):
            # A new list, because another thread may be going through the old one.
            others = [finder for finder in sys.meta_path if finder is not _torch_imports]
            sys.meta_path = [_torch_imports, *others] if awaits_torch else others
    if is_watching:
        _watch_torch()


def unseen(were_watched: bool, with_native: bool) -> list[str]:
    of_libraries = (*_problems, WRITES) if were_watched else (NOT_WATCHED,)
    return [*of_libraries, *([NOT_MALLOC] if with_native else [NO_ARRAYS] * were_watched), NEVER_WATCHED]
