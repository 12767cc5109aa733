"""Running a command as several local processes, each with its own `--part I/N`, like a SLURM array on one machine."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.common.work_shard import WorkShard
from longtail.trainer.distributed.stopping import PARENT_VARIABLE, SECONDS_BETWEEN_LOOKS, StopRequests


def run_workers(
    module: str, arguments: Sequence[str], count: int, stop: StopRequests | None = None, within: WorkShard | None = None
) -> list[int]:
    """Run `python -m MODULE ARGUMENTS --part=I/N` in `count` processes, and return their exit statuses.

    Each worker sees one GPU and gets an equal share of the CPU cores. The workers are independent, so the failure of
    one does not end the others. An exception in this process, such as KeyboardInterrupt, kills them all.

    Args:
        stop: A stop request is passed on to the workers as SIGTERM.
        within: The `--part` that this command itself was given, if any. The workers then subdivide that part.
    """
    first, total = (within.number * count, within.count * count) if within else (0, count)
    with ExitStack() as stack:
        workers = []
        for number, environment in enumerate(_worker_environments(count)):
            command = [sys.executable, "-m", module, *arguments, f"--part={WorkShard(first + number, total)}"]
            with _pinned_to_cores(number, count):  # The worker inherits this CPU affinity.
                worker = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(worker.kill)
            workers.append(worker)
        while running := [worker for worker in workers if worker.poll() is None]:
            if stop and stop.pending(look_for_files=True):
                for worker in running:
                    worker.terminate()
                break
            with suppress(subprocess.TimeoutExpired):
                running[0].wait(SECONDS_BETWEEN_LOOKS)
        return [worker.wait() for worker in workers]


def _worker_environments(count: int) -> list[dict[str, str]]:
    import torch

    gpus, cores = torch.cuda.device_count(), usable_cores()
    if count > (gpus or cores):
        say(f"{count} workers share {gpus or cores} {'GPU' if gpus else 'core'}(s).")
    common = {"OMP_NUM_THREADS": str(max(1, cores // count)), **os.environ, PARENT_VARIABLE: str(os.getpid())}
    if not gpus:
        return [common] * count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return [common | {"CUDA_VISIBLE_DEVICES": visible[number % gpus]} for number in range(count)]


@contextmanager
def _pinned_to_cores(number: int, count: int) -> Iterator[None]:
    """Limit this thread to the cores of worker `number`, out of `count` workers."""
    if not hasattr(os, "sched_setaffinity"):  # macOS has no CPU affinity.
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, np.array_split(cores, count)[number].tolist() or [cores[number % len(cores)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
