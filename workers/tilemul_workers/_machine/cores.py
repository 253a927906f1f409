"""How much of the machine this process may use: affinity, `ulimit`, and the limits of its control groups."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_ULIMITS = resource.RLIMIT_AS, resource.RLIMIT_DATA


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores that this process may run on, or its CPU quota rounded down if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _folders(cgroups, membership, "cpu"):
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cores = min(cores, math.floor(quota / period))
    return max(1, cores)


def usable_memory_bytes(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += {resource.getrlimit(kind)[0] for kind in _ULIMITS} - {resource.RLIM_INFINITY}
    for folder in _folders(cgroups, membership, "memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)


def _folders(cgroups: Path, membership: Path, controller: str) -> Iterator[Path]:
    """Lists this process's control groups and their ancestors, whose limits all apply, in v1 and v2."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = cgroups / controller if controllers else cgroups
                group = Path(name.lstrip("/"))
                yield from (root / path for path in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files; none where a file is missing or says `max`."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []
