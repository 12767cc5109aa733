from types import SimpleNamespace

import pytest

from longtail.common import machine

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000\n", "pod/box/cpu.max": "800000 100000\n"}, 3),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f", V1 | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        ("4:cpu:/\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(membership, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "file", "text", "is_limited"),
    [
        ("0::/job/step", "job/memory.max", "4096\n", True),
        ("0::/job/step", "job/memory.max", "max\n", False),
        ("9:memory:/job", "memory/job/memory.limit_in_bytes", "4096\n", True),
        ("9:memory:/job", "memory/job/memory.limit_in_bytes", "9223372036854771712\n", False),
    ],
)
def test_a_jobs_limit_bounds_the_memory(membership, file, text, is_limited, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(text)
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**9))
    assert machine.usable_memory() == (4096 if is_limited else 10**9)
