"""The resources that this machine allows a process, and the features of its processor."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def cache_folder() -> Path:
    """Return the folder for cached sets and features. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longtail"


@cache
def has_native_bf16() -> bool:
    """Return whether the processor has bfloat16 instructions, as x86 does from Zen 4 and Sapphire Rapids on."""
    return _has_any_flag("avx512_bf16", "amx_bf16")


def has_vnni() -> bool:
    """Whether it adds up products of bytes in 32 bits. Older x86 does so in 16, which can overflow."""
    return _has_any_flag("avx512_vnni", "avx_vnni")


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
    return min([cores, *(math.ceil(quota) for quota in _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """Yield the CPU quota, in cores, of each control group that limits this process."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, files = CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's quota binds too, and in a container the process's own group may be mounted as the root.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError):
                quota, period = " ".join((mount / group / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
