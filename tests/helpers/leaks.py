"""Whether repeating some work leaves the process as it was."""

import ctypes
import gc

import psutil

import sharedmem as sm

ALLOWED = {"rss": 3 << 20, "fds": 0, "mappings": 4, "buffers": 0}


class _Pages(ctypes.Structure):
    """Windows' MEMORY_BASIC_INFORMATION."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("start", "allocation", "first_access", "nbytes", "state", "kind")]


def _handles_and_views():
    """Counted one by one: under Wine, psutil sees no handle, and no view of a section."""
    kernel, flags, pages = ctypes.windll.kernel32, ctypes.c_ulong(), _Pages()
    handles = sum(bool(kernel.GetHandleInformation(number, ctypes.byref(flags))) for number in range(4, 8192, 4))
    views, is_mapped = set(), 0x40000
    while kernel.VirtualQuery(ctypes.c_size_t(pages.start + pages.nbytes), ctypes.byref(pages), ctypes.sizeof(pages)):
        if pages.kind & is_mapped:
            views.add(pages.allocation)
    return handles, len(views)


def _reading():
    gc.collect()
    sm.trim()
    process = psutil.Process()
    fds, mappings = _handles_and_views() if psutil.WINDOWS else (process.num_fds(), len(process.memory_maps(False)))
    return dict(zip(ALLOWED, (process.memory_info().rss, fds, mappings, sm.stats().live_buffers), strict=True))


def growth(work, cycles):
    """What grew beyond its allowance over these cycles, after half as many to warm up."""
    readings = []
    for count in (cycles // 2, cycles):
        for cycle in range(count):
            work(cycle)
        readings.append(_reading())
    changes = {name: readings[1][name] - readings[0][name] for name in ALLOWED}
    return {name: change for name, change in changes.items() if change > ALLOWED[name]}
