"""The cores and memory that this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def cores(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> tuple[float, str]:
    """How many cores, and what holds them to that, if it is not the machine."""
    limits = [(float(os.cpu_count() or 1), "")]
    if hasattr(os, "sched_getaffinity"):
        limits.append((len(os.sched_getaffinity(0)), "CPU affinity"))
    for folder in _groups("cpu", membership, mount):
        quota = _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            limits.append((quota[0] / quota[1], "a cgroup quota"))
    return min(limits, key=lambda limit: limit[0])


def spare_memory(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> int:
    """The bytes that this process can still take."""
    held = psutil.Process().memory_info().rss
    caps = [
        cap - held
        for folder in _groups("memory", membership, mount)
        for cap in _numbers(folder, "memory.max", "memory.limit_in_bytes")
    ]
    return int(min([psutil.virtual_memory().available, *caps]))


def _groups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = PurePosixPath(name.lstrip("/"))
            root = mount / controller if controllers else mount
            yield from (root / ancestor for ancestor in (path, *path.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """No limit is written as "max" or -1, and so gives no number."""
    files = [folder / name for name in names if os.access(folder / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
