"""How much more memory this process can take."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """The least of what the machine has free, and of what a container, a scheduler and `ulimit` allow."""
    room = [_bytes_in("/proc/meminfo", "MemAvailable")]
    room += [limit - _bytes_in("/proc/self/status", "RssAnon") for limit in _cgroup_limits()]
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room.append(limit - _bytes_in("/proc/self/status", used))
    return max(min(room), 0)


def _bytes_in(table: str, name: str) -> int:
    rows = (line.split() for line in Path(table).read_text(errors="replace").splitlines())
    return next((int(row[1]) * 1024 for row in rows if row[0] == f"{name}:"), 0)


def _cgroup_limits() -> Iterator[int]:
    """Of this process's groups and of those above them, in either version of cgroups."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for each in (group, *group.parents):
                for file in (_CGROUPS / each / "memory.max", _CGROUPS / "memory" / each / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # there is none, or it says "max"
                        yield int(file.read_text())
