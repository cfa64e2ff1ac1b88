"""`sharedmem.runtime` is narrow, and still has every name that release 0.2.0 gave it."""

import numpy as np
import pytest

import sharedmem as sm
from sharedmem import runtime

RELEASED = [
    *("PROVIDERS", "PROVIDER_HEAP_PATH", "CacheRoom", "Lease", "Pin", "ProviderUnavailable", "address_of", "as_numpy"),
    *("block_around", "cast_into", "columns", "compare_reports", "comparison_table", "described_tensors", "events"),
    *("fastrpc_libraries", "format_seconds", "format_size", "hold_torch_memory", "is_dma_buf", "is_torch_tensor"),
    *("layout", "lease_of", "on_retirement", "parse_size", "printable", "probe_provider", "read_report"),
    *("report_format_of", "resolve_dtype", "retired_regions", "try_dequantize", "try_quantize", "view_of"),
]
RELEASED_OF_EVENTS = [
    *("ADVICE", "BY_ADDRESS", "COPIED", "DTYPE", "LAYOUT", "Listener", "ORDINARY", "REGISTERED", "REQUESTED"),
    *("add_reasons", "copies_are_banned", "copy_error", "copying", "emit", "emit_run", "handed_over_from"),
    *("listeners", "now", "user_line", "wants_backend_events", "watchers"),
]


def test_every_released_name_imports():
    names = {}
    exec(f"from sharedmem.runtime import {', '.join(RELEASED)}", {}, names)
    assert len(names) == 34
    assert [name for name in RELEASED_OF_EVENTS if not hasattr(runtime.events, name)] == []
    with pytest.raises(ImportError, match="no_such_name"):
        from sharedmem.runtime import no_such_name  # noqa: F401


def test_the_names_that_moved_behave_as_they_did(tmp_path):
    assert runtime.columns([["a", "b"], ["ccc", "d"]]) == ["a    b", "ccc  d"]
    assert (runtime.format_seconds(0.002), runtime.format_size(2048)) == ("2.00 ms", "2.0 KiB")
    assert (runtime.parse_size("2K", "it"), runtime.printable("\n")) == (2048, "\\n")
    assert sm.stats().provider in runtime.PROVIDERS and runtime.PROVIDER_HEAP_PATH.startswith("/dev/dma_heap")
    assert not runtime.is_dma_buf(np.ones(1)) and isinstance(runtime.CacheRoom(1), runtime.ExtraCache)
    with pytest.raises(runtime.ProviderUnavailable):
        runtime.probe_provider("none such")
    sm.Profile().save(path := tmp_path / "p.json", runtime.report_format_of(path))
    report = runtime.read_report(path)
    assert "no line changed" in runtime.comparison_table(runtime.compare_reports(report, report), 1)


def test_the_released_calls_of_events_reach_a_profile_and_a_tracer():
    events, heard = runtime.events, []
    with sm.profile(qnn=True) as profile:
        assert events.listeners and events.watchers and events.wants_backend_events(None)
        events.emit(sm.Event("load", events.now(), 1, 2, *events.user_line()), heard.append)
        events.emit_run(events.now(), 1, "graph", "sim", (("x", 8, events.REGISTERED, ""),), heard.append)
        with events.copying("y", 4, events.DTYPE):
            pass
    assert [event.kind for event in heard] == ["load", "run", "tensor"]
    assert (profile.runs, profile.registered_bytes, profile.copied_bytes) == (1, 8, 4)
    assert not (events.listeners or events.watchers or events.copies_are_banned())


def test_the_modules_docstring_explains_each_name():
    assert [name for name in runtime.__all__ if f"`{name}`" not in runtime.__doc__] == []
