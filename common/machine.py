"""The CPU cores and memory that this process may use, and the features of the processor."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def cache_folder() -> Path:
    """Return the folder for cached sets and features. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longtail"


@cache
def has_native_bf16() -> bool:
    """Return whether the CPU has bfloat16 instructions, as Zen 4, Sapphire Rapids and later x86 CPUs do."""
    return _has_any_flag("avx512_bf16", "amx_bf16")


def _has_any_flag(*flags: str) -> bool:
    return CPU_INFO.exists() and not set(flags).isdisjoint(CPU_INFO.read_text().split())


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks of up to 1 GiB. Otherwise every CPU training step causes new page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            mallopt(setting, 1 << 30)


def usable_cores() -> int:
    """Return the number of cores that this process may use, given its affinity and its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _cgroup_values("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """Return the bytes of memory that are available now, or the limit of this job or container if that is lower."""
    limits = _cgroup_values("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def _cgroup_values(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in the named cgroup files, once for each cgroup of this process that sets a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = CGROUPS, v2_files
        elif controller in controllers.split(","):
            mount, files = CGROUPS / controller, v1_files
        else:
            continue
        # The limits of parent cgroups apply too. Inside a container, the process's own cgroup may be mounted as the
        # root.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError):
                values = " ".join((mount / group / name).read_text() for name in files).split()
                if values[0] not in ("max", "-1"):
                    yield [int(value) for value in values]
