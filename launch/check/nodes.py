"""The steps of `submit check` that need all of a job's nodes. Each is collective: it runs on all ranks."""

import os
import shutil
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from longtail.common.errors import UserError
from longtail.common.files import locked, write_atomically
from longtail.common.machine import usable_memory
from longtail.common.terminal import explain
from longtail.data_prep.storage.staging import SCRATCH_VARIABLE
from longtail.launch.check.results import CheckFailed
from longtail.launch.check.workbench import Workbench
from longtail.trainer.distributed.gathering import gather_rows
from longtail.trainer.distributed.launchers import cores_per_rank
from longtail.trainer.tracking.software import device_name, versions

REPEATS = 10
SLOW_ALL_REDUCE_SECONDS = 0.03  # Longer than a training step of the iNaturalist job with 64 images per GPU.
SLOW_DISK_BYTES_PER_SECOND = 50e6
SECONDS_TO_APPEAR = 70  # NFS may remember for a minute that a file did not exist.


def software(bench: Workbench) -> None:
    group = bench.group
    hosts, installed, devices = zip(*group.gather((_host(), versions(), device_name(group.device))), strict=True)
    bench.note("ranks", group.size)
    bench.note("hosts", ", ".join(dict.fromkeys(hosts)))
    bench.note("devices", ", ".join(dict.fromkeys(devices)))
    bench.note("fewest CPUs for a rank", min(group.gather(cores_per_rank())))
    bench.note("least memory on a node, GB", min(group.gather(usable_memory())) / 1e9)
    if len(set(devices)) > 1:
        bench.advise("The nodes have different devices, and the slowest sets the pace. Choose one with --gpu-type.")
    for host, own in zip(hosts, installed, strict=True):
        if different := [f"{name} {own.get(name)}" for name, first in installed[0].items() if own.get(name) != first]:
            raise CheckFailed(f"{host} has {', '.join(different)}, unlike {hosts[0]}.")


def shared_folder(bench: Workbench) -> None:
    group, file = bench.group, bench.new_folder() / "checkpoint"
    rate = group.on_main(lambda: _write_speed(file, bench.scale.file_bytes))
    bench.note("writing a checkpoint, MB/s", rate / 1e6)
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not file.exists() and time.monotonic() < deadline:
        time.sleep(1)
    is_whole = file.exists() and len(file.read_bytes()) == bench.scale.file_bytes
    if blind := _hosts_where(bench, not is_whole):
        raise CheckFailed(f"A file that rank 0 wrote in {bench.folder} cannot be read on {blind}.")
    if rate < SLOW_DISK_BYTES_PER_SECOND:
        bench.advise("The run's folder is slow to write. Choose a faster file system, or raise checkpoint_minutes.")

    with ExitStack() as held:
        group.on_main(lambda: held.enter_context(locked(file, "")))
        unguarded = _hosts_where(bench, not group.is_main and _can_lock(file))
    if unguarded:
        bench.advise(f"Locks in this folder do not hold on {unguarded}. Take care never to submit one run twice.")


def scratch_disks(bench: Workbench) -> None:
    if SCRATCH_VARIABLE not in os.environ:
        bench.advise(
            "TMPDIR is not a local disk, so a job reads its set over the network. If the nodes have a disk, name it "
            "with --setup 'export TMPDIR=FOLDER'."
        )
        return
    measured: tuple[float, float] | str | None = None
    if os.environ.get("LOCAL_RANK", "0") == "0":
        try:
            with tempfile.TemporaryDirectory(dir=Path(os.environ[SCRATCH_VARIABLE]).parent) as folder:
                measured = shutil.disk_usage(folder).free, _write_speed(Path(folder, "set"), bench.scale.file_bytes)
        except OSError as error:
            measured = f"On {_host()}: {explain(error)}"
    nodes = [each for each in bench.group.gather(measured) if each]
    if errors := [each for each in nodes if isinstance(each, str)]:
        raise CheckFailed("\n".join(errors))
    room, rate = np.min(nodes, axis=0)
    bench.note("least free space, GB", room / 1e9)
    bench.note("slowest writing, MB/s", rate / 1e6)


def collectives(bench: Workbench) -> None:
    group, ranks = bench.group, bench.group.size
    # The pattern differs by position and by rank, and its sums are small enough to be exact in float32.
    pattern = torch.arange(bench.scale.file_bytes // 4, device=group.device).remainder(251).float()
    summed = group.sum_on_device(pattern + group.rank)
    is_right = torch.equal(summed, ranks * pattern + sum(range(ranks)))
    if ranks > 1:
        gathered = gather_rows(torch.full([1], group.rank, device=group.device))
        is_right &= gathered.tolist() == list(range(ranks))
    if wrong := _hosts_where(bench, not is_right):
        raise CheckFailed(f"An all-reduce or an all-gather gave wrong values on {wrong}.")

    def seconds_for(tensor: torch.Tensor) -> float:
        started = time.perf_counter()
        for _ in range(REPEATS):
            group.sum_on_device(tensor)[0].item()
        return max(group.gather(time.perf_counter() - started)) / REPEATS

    seconds = seconds_for(pattern)
    bench.note(f"all-reduce of {bench.scale.file_bytes / 1e6:.0f} MB, ms", 1000 * seconds)
    bench.note("all-reduce of one number, ms", 1000 * seconds_for(pattern[:1]))
    if group.device.type == "cuda" and seconds > SLOW_ALL_REDUCE_SECONDS:
        bench.advise(
            "Exchanging the gradients takes longer than a step. Use fewer nodes, or see with --setup "
            "'export NCCL_DEBUG=INFO' whether NCCL has found the fast network."
        )


def _host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _hosts_where(bench: Workbench, holds: bool) -> str:
    return ", ".join(dict.fromkeys(filter(None, bench.group.gather(_host() if holds else ""))))


def _write_speed(file: Path, size: int) -> float:
    """Write random bytes through to the disk, as a checkpoint is written, and return the bytes per second."""
    content, started = np.random.default_rng().bytes(size), time.perf_counter()
    write_atomically(file, content)
    return size / (time.perf_counter() - started)


def _can_lock(file: Path) -> bool:
    try:
        with locked(file, ""):
            return True
    except UserError:
        return False
