"""Checking a run or a comparison, then training it on this machine: in this process, or through Accelerate."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from longtail.common.errors import UserError, require_extra, suggest
from longtail.common.machine import usable_cores
from longtail.common.terminal import say
from longtail.data_prep.storage.staging import checked_manifest
from longtail.launch.side_by_side import STOPPED_STATUS, side_by_side
from longtail.trainer.checkpoint.identity import identity
from longtail.trainer.checkpoint.results_file import RESULTS
from longtail.trainer.checkpoint.run_dir import check_owner
from longtail.trainer.compare.study import Study
from longtail.trainer.config.settings.user_code import OBJECT_PREFIX, short_name
from longtail.trainer.distributed.stopping import STOP, StopRequests
from longtail.trainer.job import Job, run_job
from longtail.trainer.report.pages import REPORT

if TYPE_CHECKING:
    from longtail.trainer.compare.folder import PlannedRun, Table
    from longtail.trainer.config.recipe.resolve import Recipe

TRAINER = "longtail.trainer"
COMPARER = "longtail.launch.compare_worker"
CONFIGURATIONS = Path(__file__).parent / "accelerate"
LAUNCHER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# After a signal, the launcher kills the processes that have not ended within this time. Its default is 30 s.
SHUTDOWN_VARIABLE, SECONDS_TO_SAVE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 600
Processes = int | str | None


def process_count(processes: Processes) -> int:
    if str(processes).isdecimal() and (count := int(str(processes))):
        return count
    if processes not in ("all", None):
        raise UserError(f"--processes takes a number from 1, or all, not '{processes}'.")
    import torch

    gpus = torch.cuda.device_count()
    if processes is None and gpus > 1:
        say(f"Using 1 of {gpus} GPUs. To use them all, add --processes all.")
    return max(1, gpus) if processes else 1


def train_here(job: Job, out: Path, processes: int, zero: int | None, stop: StopRequests) -> bool:
    """Returns whether the run is finished."""
    if processes == 1 and not zero:
        return run_job(job, out, stop) is not None
    recipe, manifest = job.checked(processes, zero)
    _check_launchable(recipe)
    check_owner(out, identity(recipe, manifest))
    if stop.signal:  # it came during the checks, and the launcher would not hear of it
        return False
    if launch(TRAINER, [*job.arguments(), f"--out={out}", "--quiet"], processes, zero):
        raise UserError("The run did not finish. The same command continues it.")
    return not (out / STOP).exists() and (out / RESULTS).exists()


def compare_here(
    study: Study,
    data: Sequence[str],
    cache: Path | None,
    out: Path,
    processes: int,
    zero: int | None,
    stop: StopRequests,
) -> "Table | None":
    """Returns the table, with any runs that failed, or None if the comparison was stopped."""
    from longtail.trainer.compare.folder import RELAUNCH, table_of
    from longtail.trainer.compare.runs import train_study

    is_launched = processes > 1 or bool(zero)
    study, runs = _begin_study(study, data, cache, out, processes, is_launched)
    if not is_launched:
        return train_study(out, data, cache, stop)
    while not stop.signal and launch(COMPARER, [*study_arguments(out, data, cache), "--quiet"], processes, zero):
        if not (out / RELAUNCH).exists():
            raise UserError("The comparison did not finish. The same command continues it.")
        (out / RELAUNCH).unlink()
    return table_of(study, runs) if (out / REPORT).exists() else None


def compare_side_by_side(
    study: Study, data: Sequence[str], cache: Path | None, out: Path, workers: int, stop: StopRequests
) -> "Table | None":
    """As `compare_here`, with so many runs at a time. This process is one of the workers."""
    workers = min(workers, len(study.variants) * study.seeds * len(data))
    with side_by_side(workers, COMPARER, study_arguments(out, data, cache)) as others:  # they load torch meanwhile
        from longtail.trainer.compare.folder import holding, write_tables
        from longtail.trainer.compare.runs import train_beside_others, train_study

        study, runs = _begin_study(study, data, cache, out, 1, is_launched=True)
        others.begin()
        if not (is_finished := train_beside_others(out, data, cache, stop, others.claims)):
            others.stop()
        statuses = others.wait(stop)
    if not is_finished or stop.signal or STOPPED_STATUS in statuses:
        return None
    if any(statuses):
        say("A worker ended before its run did, so this process finishes what is left.")
        return train_study(out, data, cache, stop)
    with holding(out):
        return write_tables(study, runs, out)


def _begin_study(
    study: Study, data: Sequence[str], cache: Path | None, out: Path, processes: int, is_launched: bool
) -> "tuple[Study, list[PlannedRun]]":
    from longtail.trainer.compare.folder import begin_study, check_study, with_sets

    study = with_sets(study, data, out)
    runs = check_study(study, [checked_manifest(location, cache) for location in data], out, processes)
    for run in runs:
        if is_launched and run.recipe:
            _check_launchable(run.recipe)
    begin_study(study, runs, out)
    return study, runs


def study_arguments(out: Path, data: Sequence[str], cache: Path | None) -> list[str]:
    return [str(out.absolute()), *(f"--data={location}" for location in data), *([f"--cache={cache}"] if cache else [])]


def _check_launchable(recipe: "Recipe") -> None:
    if name := next((name for name in recipe.checksums if name.startswith(OBJECT_PREFIX)), None):
        name = short_name(name)
        raise UserError(f"Other processes cannot see {name}. Put it in a file, and name it as 'FILE.py:{name}'.")


def configuration(name: str) -> Path:
    known = {file.stem: file for file in CONFIGURATIONS.glob("*.yaml")}
    if name not in known:
        raise UserError(f"There is no Accelerate configuration '{name}'. {suggest(name, known)}")
    return known[name].absolute()


def launcher_flags(processes: int, machines: int, zero: int | None) -> list[str]:
    """Always with a file of ours, so that the user's default Accelerate configuration has no say."""
    if zero:
        require_extra("deepspeed", "deepspeed")
    name = f"deepspeed-zero{zero}" if zero else "multi-node" if machines > 1 else "multi-gpu"
    return [f"--config_file={configuration(name)}", f"--num_machines={machines}", f"--num_processes={processes}"]


def launch(module: str, arguments: Sequence[str], processes: int, zero: int | None = None) -> int:
    """Returns the exit status. The launcher runs in this process, so that signals reach it."""
    import torch
    from accelerate.commands.launch import launch_command, launch_command_parser
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if 0 < (gpus := torch.cuda.device_count()) < processes:
        raise UserError(f"--processes {processes} needs as many GPUs, and there are {gpus}.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    flags = [*launcher_flags(processes, 1, zero), f"--main_process_port={port}"]
    try:
        with _process_restored():
            os.environ.setdefault("OMP_NUM_THREADS", str(1 if gpus else max(1, usable_cores() // processes)))
            os.environ.setdefault(SHUTDOWN_VARIABLE, str(SECONDS_TO_SAVE))
            launch_command(launch_command_parser().parse_args([*flags, "-m", module, *arguments]))
    except SystemExit as end:  # the launcher's answer to a signal, once the processes have saved
        if end.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
    except ChildFailedError as error:  # a process that failed by itself has said why
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                say(f"error: Process {rank} was ended by {failure.signal_name()}. The same command continues the run.")
        return 1
    return 0


@contextmanager
def _process_restored() -> Iterator[None]:
    """The launcher sets variables and signal handlers, which must not outlast it in a notebook."""
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in LAUNCHER_SIGNALS}
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for number, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
