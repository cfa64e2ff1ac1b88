"""Whether repeating some work leaves the process as it was."""

import gc

import psutil

import sharedmem as sm

ALLOWED = {"rss": 3 << 20, "fds": 0, "mappings": 4, "buffers": 0}


def _reading():
    gc.collect()
    sm.trim()
    process = psutil.Process()
    fds = process.num_handles() if psutil.WINDOWS else process.num_fds()
    figures = process.memory_info().rss, fds, len(process.memory_maps(False)), sm.stats().live_buffers
    return dict(zip(ALLOWED, figures, strict=True))


def growth(work, cycles):
    """What grew beyond its allowance over these cycles, after half as many to warm up."""
    readings = []
    for count in (cycles // 2, cycles):
        for cycle in range(count):
            work(cycle)
        readings.append(_reading())
    changes = {name: readings[1][name] - readings[0][name] for name in ALLOWED}
    return {name: change for name, change in changes.items() if change > ALLOWED[name]}
