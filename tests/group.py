"""Real training processes, forked from one that has imported torch so that they start quickly, and their faults."""

import multiprocessing
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from longtail.common.errors import UserError
from longtail.launch.signals import as_member
from longtail.trainer.data import generated
from longtail.trainer.distributed import stopping
from longtail.trainer.engine import session
from longtail.trainer.engine import step as update
from longtail.trainer.evaluation.evaluator import Evaluator
from longtail.trainer.job import run_job
from longtail.trainer.workflow import write_results as finishing
from longtail.trainer.workflow.stage_runner import StageRunner

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "timm", "torch._dynamo", "longtail.trainer.report.charts"])
FLOAT64 = {"LONGTAIL_TEST_FLOAT64": "1"}  # an environment in which rounding is too small to tip a ReLU
PLACES = {
    "step": (update.Updater, "update"),
    "evaluation": (Evaluator, "predictions"),
    "generation": (generated.GeneratedImages, "write"),
    "start": (session.Session, "stop_if_asked"),
}


@dataclass(frozen=True)
class Fault:
    """`what` (kill, term or stop-file) happens to `rank` just before the `count`-th `place` of `stage`."""

    what: str
    stage: str
    place: str = "step"
    count: int = 1
    rank: int = 0

    def install(self, out):
        seen, current = Counter(), [None]
        owner, name = PLACES[self.place]
        original, run_stage = getattr(owner, name), StageRunner.run

        def noting_stage(this, stage):
            current[0] = stage.name
            run_stage(this, stage)

        def faulty(*arguments, **options):
            seen[current[0]] += 1
            if current[0] == self.stage and seen[self.stage] == self.count:
                if self.what == "stop-file":
                    (out / "STOP").touch()
                else:
                    os.kill(os.getpid(), signal.SIGKILL if self.what == "kill" else signal.SIGTERM)
            return original(*arguments, **options)

        stopping.SECONDS_BETWEEN_LOOKS = 0
        StageRunner.run = noting_stage
        setattr(owner, name, faulty)


@dataclass
class Outcome:
    statuses: list[int]
    log: str


def place_in_group(rank, size, port):
    """The environment that a launcher gives to one process."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    return {name: str(value) for name, value in place.items()} | {"MASTER_ADDR": "127.0.0.1"}


def _member(rank, size, port, runs, fault, environment, log):
    with Path(log).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    if FLOAT64.keys() <= environment.keys():
        torch.set_default_dtype(torch.float64)
    if size > 1:
        os.environ.update(place_in_group(rank, size, port))
    finishing.write_report = lambda *arguments: None  # it takes longer than these runs
    if fault and fault.rank == rank:
        fault.install(runs[0][1])
    try:
        with as_member() as stop:
            for job, out in runs:
                found = run_job(job, out, stop)
                assert found is None or found["world_size"] == size
    except (UserError, OSError) as error:
        sys.exit(str(error))


def free_port():
    """Below the range that the kernel hands out, where no other connection takes it while the processes start."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(9_000)))
            return probe.getsockname()[1]


def start_group(runs, size, log, fault=None, environment=None):
    cache = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", "")}
    arguments = (size, free_port(), runs, fault, cache | (environment or {}), str(log))
    members = [CONTEXT.Process(target=_member, args=(rank, *arguments)) for rank in range(size)]
    for member in members:
        member.start()
    return members


def run_group(runs, size=1, fault=None, environment=None):
    """Train each (job, folder) on `size` processes."""
    with tempfile.NamedTemporaryFile("r") as log:
        members = start_group(runs, size, log.name, fault, environment)
        deadline = time.monotonic() + 400
        for member in members:
            member.join(max(0, deadline - time.monotonic()))
        statuses = [member.exitcode for member in members]
        for member in members:
            member.kill()
        return Outcome(statuses, log.read())


def finish(runs, size=1, environment=None):
    outcome = run_group(runs, size, environment=environment)
    assert outcome.statuses == [0] * size, outcome.log
    return outcome.log
