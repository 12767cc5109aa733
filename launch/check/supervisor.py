"""Running the steps of `longtail check` in worker processes, so that a crash or a hang affects only one step."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil
import torch

from longtail.common.errors import UserError
from longtail.common.machine import usable_cores
from longtail.common.terminal import say, show
from longtail.common.text import counted
from longtail.data_prep.storage.staging import checked_manifest
from longtail.launch.check.results import CheckResults, Outcome, read_check, record
from longtail.launch.check.steps import STEPS, Place, chosen_steps, reason_to_skip
from longtail.launch.local import free_port, launcher_flags
from longtail.trainer.distributed.devices import use_cuda
from longtail.trainer.tracking.software import device_name, versions

WORKER = "longtail.launch.check.worker"
SECONDS_BETWEEN_LOOKS = 0.5
LOG_LINES_KEPT = 150
CPU_RANKS = 2


def run_check(file: Path, data: str | None, only: Sequence[str], deadline: float) -> None:
    """Run the steps that have not passed in `file`, or those named in `only`. Print the results and advice.

    Args:
        deadline: The `time.monotonic()` at which a step that is under way is abandoned.

    Raises:
        UserError: A step has failed, or a correctness step has not finished.
    """
    gpus, chosen = torch.cuda.device_count() if use_cuda() else 0, chosen_steps(only)
    results = _begin(file, _machine(gpus, data))
    if missing := [name for name in only if STEPS[name].place == "nodes" and name not in results.steps]:
        raise UserError(f"The step '{missing[0]}' needs a job's nodes. Run it with `longtail submit check`.")
    local = [name for name in chosen if STEPS[name].place != "nodes"]
    for name in local:
        if reason := reason_to_skip(name, gpus, is_named=name in only):
            results.steps.setdefault(name, Outcome(status="skipped", note=reason))
        elif only or name not in results.steps or results.steps[name].status == "skipped":
            results.steps[name] = Outcome()
    results.write(file)
    pending = [name for name in local if results.steps[name].status not in ("passed", "skipped")]
    # Run previously attempted steps last, so that a step that uses up the time limit cannot always block the others.
    pending.sort(key=lambda name: results.steps[name].status != "not run")
    for name, outcome in results.steps.items():
        if name not in pending:
            outcome.show(name)
    if not gpus:
        say("Without a GPU the timings use a miniature network. `longtail bench` times a real recipe.")
    with tempfile.TemporaryDirectory(prefix="longtail-check-") as folder:
        supervisor = _Supervisor(file, Path(folder), data, gpus, deadline)
        while pending and time.monotonic() < deadline:
            pending = pending[supervisor.run(_for_one_worker(pending, results)) :]
    _conclude(file, chosen)


def _for_one_worker(pending: list[str], results: CheckResults) -> list[str]:
    """Return the next step, plus the following steps that have not been tried and can run in the same worker."""
    first, *rest = pending

    def can_join(name: str) -> bool:
        return STEPS[name].place == STEPS[first].place and results.steps[name].status == "not run"

    return [first, *takewhile(can_join, rest)]


def _machine(gpus: int, data: str | None) -> dict[str, str]:
    """Describe the hardware, software and data that the results depend on."""
    described = {"device": device_name(torch.device("cuda" if gpus else "cpu")), "gpus": str(gpus)}
    described |= {"cores": str(usable_cores()), **versions()}
    return described | {"data": checked_manifest(data).splits["train"].fingerprint if data else "generated"}


def _begin(file: Path, machine: dict[str, str]) -> CheckResults:
    results = read_check(file)
    if changed := [f"{key} was {old}" for key, old in results.machine.items() if machine.get(key) != old]:
        raise UserError(f"{file} holds a check of another set-up: {', '.join(changed)}. Give another --out.")
    results.machine = machine
    return results


class _Supervisor:
    def __init__(self, file: Path, folder: Path, data: str | None, gpus: int, deadline: float) -> None:
        self._file, self._folder, self._data, self._gpus, self._deadline = file, folder, data, gpus, deadline

    def run(self, names: list[str]) -> int:
        """Run these steps in one worker, and return how many of them have finished, whether they passed or failed."""
        place = STEPS[names[0]].place
        # Mark the first step as started here, since the worker may die before it can do so.
        record(self._file, names[0], Outcome(status="unfinished"))
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            threads = {} if place == "one process" else {"OMP_NUM_THREADS": "1"}
            environment = threads | dict(os.environ) | {"TMPDIR": str(self._folder)}
            worker = subprocess.Popen(
                self._command(names, place), stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )
            with worker:
                try:
                    ended = self._follow(worker, names)
                    has_time_left = worker.poll() is not None
                finally:
                    _kill_with_children(worker)
            log.seek(0)
            output = "".join(log.readlines()[-LOG_LINES_KEPT:])
        if ended == len(names) or not has_time_left:
            return ended
        outcome = read_check(self._file).steps[names[ended]]
        if outcome.status != "unfinished":  # The worker ended after a step that failed, and did not begin this one.
            return ended
        outcome.status, outcome.note = "failed", f"{output}The process ended with status {worker.returncode}."
        record(self._file, names[ended], outcome)
        outcome.show(names[ended])
        return ended + 1

    def _command(self, names: list[str], place: Place) -> list[str]:
        program = ["-m", WORKER, str(self._file), str(self._folder), *names, "--supervised"]
        if self._data:
            program.append(f"--data={self._data}")
        if place == "one process":
            return [sys.executable, *program]
        flags = launcher_flags(self._gpus or CPU_RANKS, 1, 2 if place == "zero" else None)
        launcher = ["-m", "accelerate.commands.launch", *flags, f"--main_process_port={free_port()}"]
        return [sys.executable, *launcher, *program]

    def _follow(self, worker: subprocess.Popen, names: list[str]) -> int:
        """Print each step as it ends, until the worker exits or the time is up. Return how many have ended."""
        ended, is_over = 0, False
        while not is_over:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(SECONDS_BETWEEN_LOOKS)
            is_over = worker.poll() is not None or time.monotonic() >= self._deadline
            steps = read_check(self._file).steps
            while ended < len(names) and steps[names[ended]].status in ("passed", "failed"):
                steps[names[ended]].show(names[ended])
                ended += 1
        return ended


def _kill_with_children(worker: subprocess.Popen) -> None:
    """Kill a worker that is still running. A launcher's ranks are in other process groups, so each is killed too."""
    if worker.poll() is None:
        for process in [psutil.Process(worker.pid), *psutil.Process(worker.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _conclude(file: Path, chosen: Sequence[str]) -> None:
    steps = {name: outcome for name, outcome in read_check(file).steps.items() if name in chosen}
    failed = [name for name, outcome in steps.items() if outcome.status == "failed"]
    left = [name for name, outcome in steps.items() if outcome.status in ("not run", "unfinished")]
    on_nodes = [name for name in left if STEPS[name].place == "nodes"]
    advice = [f"{name} failed. {STEPS[name].remedy or 'Send us the file of results.'}" for name in failed]
    if on_nodes:
        first = on_nodes[0]
        advice.append(f"The job on all nodes ended before {first} did, and its log says why. {STEPS[first].remedy}")
    advice += [line for outcome in steps.values() for line in outcome.advice]
    if advice:
        show("\n".join(["\nWhat to change:", *(f"  {line}" for line in advice)]))
    if out_of_time := [name for name in left if name not in on_nodes]:
        show(f"\nThe time ran out before {', '.join(out_of_time)}. The same command continues.")
    show(f"\nThe results are in {file}. It holds no images and no class names.")
    if failed:
        raise UserError(f"{counted(len(failed), 'step')} failed: {', '.join(failed)}.")
    if unchecked := [name for name in left if STEPS[name].remedy]:
        raise UserError(f"Nothing has failed, but {counted(len(unchecked), 'check')} did not finish.")
    show("Every check that this machine can take has passed." if len(chosen) == len(STEPS) else "These have passed.")
