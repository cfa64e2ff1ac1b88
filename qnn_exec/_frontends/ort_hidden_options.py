"""Reads what a `SessionOptions` has no getter for: free dimension overrides and added initializers.

They are found out from how a copy of the options behaves. Nothing public copies options, except a session that has
started, and with `ep.context_enable`, `session.disable_cpu_ep_fallback` or external initializers a probe cannot start.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._log import listed
from .ort_interface import Dimension

_FATAL_LEVEL = 4
# An input, dimension and initializer that no model has. It shows that onnxruntime still behaves as we expect.
CONTROL = "qnn_exec::control"


def _unstarted_session(options: Any, probe: bytes) -> Any:
    """The one private hook. Unlike the public class, this one starts no provider and writes no file."""
    from onnxruntime.capi import _pybind_state

    is_profiling, options.enable_profiling = options.enable_profiling, False
    try:
        return _pybind_state.InferenceSession(options, probe, False, False)
    finally:
        options.enable_profiling = is_profiling


def _overridden_shapes(copy: Any, probe: bytes) -> dict[str, list[Dimension]] | None:
    copy.optimized_model_filepath, copy.log_severity_level = "", _FATAL_LEVEL
    copy.add_free_dimension_override_by_name(CONTROL, 1)
    session = _unstarted_session(copy, probe)
    # Other options may fail on a model with no nodes. The control shows whether the overrides were applied by then.
    with contextlib.suppress(Exception):
        session.initialize_session([], [], set())
    shapes = {value.name: value.shape for value in session.inputs_meta}
    return shapes if shapes.pop(CONTROL) == [1] else None


def _has_initializer(add: Callable[[str], object], name: str) -> bool:
    """onnxruntime refuses to add one name twice."""
    with contextlib.suppress(RuntimeError):
        add(name)
        return False
    return True


def _added_initializers(copy: Any, names: Iterable[str]) -> list[str]:
    import onnxruntime

    value = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(1, np.float32))
    ways = (
        lambda name: copy.add_initializer(name, value),
        lambda name: copy.add_external_initializers([name], [value]),
    )
    if any(_has_initializer(add, CONTROL) or not _has_initializer(add, CONTROL) for add in ways):
        raise RuntimeError("it does not accept an initializer once and refuse it the second time")
    return [name for name in dict.fromkeys(names) if any(_has_initializer(add, name) for add in ways)]


def read(options: Any, probe: bytes, initializers: Iterable[str]) -> tuple[dict[str, list[Dimension]], list[str]]:
    """The shapes of the probe's inputs under these options, and a description of each option that will be ignored."""
    import onnxruntime

    unreadable = f"they cannot be read from onnxruntime {onnxruntime.__version__}"
    try:
        copy = _unstarted_session(options, probe).session_options
        shapes, added = _overridden_shapes(copy, probe), _added_initializers(copy, initializers)
    except Exception as error:  # onnxruntime's exceptions have no common base class.
        return {}, [f"any added initializers and free dimension overrides ({unreadable}: {error})"]
    ignored = [f"added initializers (the model's own are used for {listed(added)})"] if added else []
    if shapes is None:
        ignored.append(f"any free dimension overrides ({unreadable} beside the other options)")
    return shapes or {}, ignored
