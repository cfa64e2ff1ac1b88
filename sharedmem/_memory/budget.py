"""How much memory the pool may take."""

from collections.abc import Iterator
from pathlib import Path

# The files that hold a cgroup's limit and usage, and the entry of memory.stat that it can reclaim.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def _headroom_of(group: Path, limit_file: str, usage_file: str, reclaimable: str) -> Iterator[int]:
    try:
        limit = int((group / limit_file).read_text())
        usage = int((group / usage_file).read_text())
        figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        yield max(0, limit - usage + int(figures.get(reclaimable, 0)))
    except (OSError, ValueError):
        return  # No such controller here, or a limit of "max".


def cgroup_headrooms(root: Path = Path("/")) -> Iterator[int]:
    """What is left under each memory limit of this process's cgroup and its ancestors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            yield from _headroom_of(mount / group, *(_CGROUP_V1 if controllers else _CGROUP_V2))


def default_limit(reserved: int) -> int:
    """What the pool holds, plus four fifths of what the system and the cgroup can still give."""
    import psutil

    return reserved + min([psutil.virtual_memory().available, *cgroup_headrooms()]) * 4 // 5
